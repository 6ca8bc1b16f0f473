"""Preloaded by ``paft chaos``: writes down a digest of each batch, and of each key of each state.

It also makes the job exact, so that any difference is a finding, and keeps its checkpoints away
from the script's real ones.
"""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from paft.training import fingerprints
from paft.training.job import Job
from paft.training.state import digests
from paft.training.step import Step

_FOLDER = Path(os.environ["PAFT_CHAOS_DIR"])
_make, _steps, _batches = Job.__init__, Job.steps, Step.__iter__


def _witness(kind: str, step: int, found: Mapping[str, object]) -> None:
    line = msgspec.json.encode([kind, step, os.environ["RANK"], found]) + b"\n"
    with (_FOLDER / "witness.jsonl").open("ab", buffering=0) as file:
        file.write(line)


def make(job: Job, *arguments: Any, **settings: Any) -> None:
    settings |= {"exact": True, "on_failure": "redistribute"}
    if settings.get("checkpoint_dir") is not None:
        settings["checkpoint_dir"] = _FOLDER / "checkpoints"
    _make(job, *arguments, **settings)


def steps(job: Job, n: int) -> Iterator[Step]:
    for step in _steps(job, n):
        yield step
        weights, rest, attributes = digests.by_key(job._state)
        _witness("weights", step.number, weights)
        _witness("other values", step.number, rest)
        if job.is_lead_replica:  # whose evaluations may leave traces that others lack
            _witness("attributes", step.number, attributes)


def batches(step: Step) -> Iterator[Any]:
    for batch in _batches(step):
        _witness("samples", step.number, {"": fingerprints.of_value(batch)})
        yield batch


Job.__init__ = make  # type: ignore[method-assign,assignment]
Job.steps = steps  # type: ignore[method-assign,assignment]
Step.__iter__ = batches  # type: ignore[method-assign]
