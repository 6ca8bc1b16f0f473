"""Preloaded by ``paft chaos``: writes down a digest of each batch, and of each key of each state.

It also makes each job exact, so that any difference is a finding, and keeps its checkpoints away
from the script's real ones.
"""

import functools
import itertools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from paft.training import fingerprints
from paft.training.connection.environment import Environment
from paft.training.inner_loop import Batch, InnerLoop
from paft.training.job import Job
from paft.training.state import digests
from paft.training.stepper import Stepper

_FOLDER = Path(os.environ["PAFT_CHAOS_DIR"])
_find, _make, _join = Environment.__init__, Job.__init__, Job._join
_next_batch, _end_step = InnerLoop.next_batch, Stepper.end_step
_numbers = itertools.count()
_joined: list[Job] = []


def _witness(kind: str, step: int, found: Mapping[str, object]) -> None:
    line = msgspec.json.encode([kind, len(_joined), step, os.environ["RANK"], found]) + b"\n"
    with (_FOLDER / "witness.jsonl").open("ab", buffering=0) as file:
        file.write(line)


def find(environment: Environment) -> None:
    """A global batch that follows from the replicas must be the same in both runs."""
    _find(environment)
    environment.replicas = int(os.environ["PAFT_CHAOS_REPLICAS"])


@functools.wraps(_make)
def make(job: Job, *arguments: Any, **settings: Any) -> None:
    settings |= {"exact": True, "on_failure": "redistribute"}
    if settings.get("checkpoint_dir") is not None:
        settings["checkpoint_dir"] = _FOLDER / f"checkpoints-{next(_numbers)}"
    _make(job, *arguments, **settings)


def join(job: Job, steps: int) -> Stepper:
    _joined.append(job)
    return _join(job, steps)


def next_batch(loop: InnerLoop) -> Batch | None:
    if batch := _next_batch(loop):
        _witness("samples", loop.number, {"": fingerprints.of_value(batch.value)})
    return batch


def end_step(stepper: Stepper) -> None:
    assert stepper.loop
    job, step = _joined[-1], stepper.loop.number
    _end_step(stepper)
    weights, rest, attributes = digests.by_key(job._state)
    _witness("weights", step, weights)
    _witness("other values", step, rest)
    if job.is_lead_replica:  # whose evaluations may leave traces that others lack
        _witness("attributes", step, attributes)


Environment.__init__ = find  # type: ignore[method-assign,assignment]
Job.__init__ = make  # type: ignore[method-assign,assignment]
Job._join = join  # type: ignore[method-assign,assignment]
InnerLoop.next_batch = next_batch  # type: ignore[method-assign,assignment]
Stepper.end_step = end_step  # type: ignore[method-assign,assignment]
