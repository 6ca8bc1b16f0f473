"""Keep PyTorch training running through failures, and end with the same weights."""

import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from paft import checkpoint
    from paft.training.data.batches import Batches
    from paft.training.data.shuffled import Shuffled
    from paft.training.data.stream import Stream
    from paft.training.diloco import DiLoCo
    from paft.training.errors import JobError
    from paft.training.evaluation import Evaluation
    from paft.training.job import Job
    from paft.training.step import Step

__all__ = [
    "Batches",
    "DiLoCo",
    "Evaluation",
    "Job",
    "JobError",
    "Shuffled",
    "Step",
    "Stream",
    "checkpoint",
]

# Lazy, so that the command and the checkpoint writer start without importing torch.
_HOMES = {
    "Batches": "data.batches",
    "DiLoCo": "diloco",
    "Evaluation": "evaluation",
    "Job": "job",
    "JobError": "errors",
    "Shuffled": "data.shuffled",
    "Step": "step",
    "Stream": "data.stream",
}


def __getattr__(name: str) -> object:
    if name == "checkpoint":
        return import_module("paft.checkpoint")
    if name in _HOMES:
        return getattr(import_module(f"paft.training.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'paft' has no attribute {name!r}")


import_module("paft.system.streams").occupy()

# A script starts pools and loaders before it first names `paft.Job`.
if sys.argv[:1] != ["-m"]:
    import_module("paft.system.children").shield()

# This must come before the script's init_process_group(), and nothing else of paft's does.
# While `python -m paft` starts, argv[0] is "-m": those processes make no group.
if os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0" and sys.argv[:1] != ["-m"]:
    import_module("paft.compat.rendezvous").keep_apart()
