"""Preloaded by scripts/chaos: writes down each batch and each step's weights as hashes.

It also makes the job exact, so that any difference is a finding, and keeps its checkpoints away
from the script's real ones.
"""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from xxhash import xxh3_64

from paft.collectives.packing import local
from paft.training.job import Job
from paft.training.step import Step

_FOLDER = Path(os.environ["PAFT_CHAOS_DIR"])
_make, _steps, _batches = Job.__init__, Job.steps, Step.__iter__


def _witness(kind: str, step: int, value: object) -> None:
    whole = xxh3_64()
    for leaf in tree_leaves(value):
        if isinstance(leaf, torch.Tensor):
            leaf = local(leaf).detach().to_dense().cpu().flatten().contiguous().view(torch.uint8)
            whole.update(leaf.numpy().data)
        elif isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
            whole.update(leaf.tobytes())
        elif isinstance(leaf, str | bytes | int | float | np.generic):
            whole.update(repr(leaf).encode())
    with (_FOLDER / "witness.jsonl").open("a") as file:
        file.write(json.dumps([kind, step, os.environ["RANK"], whole.hexdigest()]) + "\n")


def make(job: Job, *arguments: Any, **settings: Any) -> None:
    settings |= {"exact": True, "on_failure": "redistribute"}
    if settings.get("checkpoint_dir") is not None:
        settings["checkpoint_dir"] = _FOLDER / "checkpoints"
    _make(job, *arguments, **settings)


def steps(job: Job, n: int) -> Iterator[Step]:
    for step in _steps(job, n):
        yield step
        _witness("weights", step.number, [job._trainee.parameters, job._trainee.buffers.live()])


def batches(step: Step) -> Iterator[Any]:
    for batch in _batches(step):
        _witness("samples", step.number, batch)
        yield batch


Job.__init__ = make  # type: ignore[method-assign,assignment]
Job.steps = steps  # type: ignore[method-assign,assignment]
Step.__iter__ = batches  # type: ignore[method-assign]
