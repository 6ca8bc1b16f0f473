"""Lightning's checkpoints of a module that shards itself.

They are written as one file of whole tensors, like any other's. The folders that
``ModelParallelStrategy`` writes are read too.
"""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from lightning_utilities import apply_to_collection
from torch import nn
from torch.distributed.checkpoint import state_dict as named
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from paft.integrations import whole

_FOLDER = "paft folder"
_LARGE = {"state_dict", "optimizer_states"}


def is_sharded(module: nn.Module) -> bool:
    return any(isinstance(each, DTensor) for each in module.parameters())


def gathered(checkpoint: Any, *, keeps: bool) -> Any:
    return apply_to_collection(checkpoint, DTensor, whole.gathered, keeps=keeps, allow_frozen=True)


def is_folder(path: Any) -> bool:
    return Path(path, "meta.pt").is_file()


def read(path: Path, weights_only: bool | None) -> dict[str, Any]:
    """Mapped, so that the ranks of a host share one copy of a file."""
    file = path / "meta.pt" if path.is_dir() else path
    checkpoint: dict[str, Any] = torch.load(file, "cpu", weights_only=weights_only, mmap=True)
    # Callbacks keep their tensors, such as the best score, and last.ckpt is written again.
    checkpoint |= copy.deepcopy({k: v for k, v in checkpoint.items() if k not in _LARGE})
    return checkpoint if file == path else checkpoint | {_FOLDER: path, "optimizer_states": []}


def load_module(module: nn.Module, checkpoint: Mapping[str, Any], strict: bool) -> None:
    if folder := checkpoint.get(_FOLDER):
        state = {"state_dict": named.get_model_state_dict(module)}
        dcp.load(state, checkpoint_id=folder)  # type: ignore[attr-defined]
        named.set_model_state_dict(module, state["state_dict"])
    else:
        own, saved = module.state_dict(), checkpoint["state_dict"]
        parts = {key: whole.part_of(each, own.get(key)) for key, each in saved.items()}
        module.load_state_dict(parts, strict=strict)


def load_optimizer(module: nn.Module, optimizer: Optimizer, checkpoint: Mapping[str, Any]) -> None:
    if folder := checkpoint.get(_FOLDER):
        state = {"optimizer_0": named.get_optimizer_state_dict(module, optimizer)}
        dcp.load(state, checkpoint_id=folder)  # type: ignore[attr-defined]
        named.set_optimizer_state_dict(module, optimizer, state["optimizer_0"])
    else:
        whole.load_optimizer(optimizer, checkpoint["optimizer_states"][0])
