"""Asynchronous delta checkpoints, for a plain loop, DDP or FSDP2. See docs/checkpoints.md."""

from importlib import import_module
from typing import TYPE_CHECKING

from .errors import CheckpointError

if TYPE_CHECKING:
    from .checkpointer import Checkpointer, load
    from .state.values import PerRank

__all__ = ["CheckpointError", "Checkpointer", "PerRank", "load"]

# Lazy, so that the writer process and the commands start without importing torch.
_HOMES = {"Checkpointer": "checkpointer", "load": "checkpointer", "PerRank": "state.values"}


def __getattr__(name: str) -> object:
    if name in _HOMES:
        return getattr(import_module(f".{_HOMES[name]}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
