"""Lightning's checkpoints of a module that shards itself.

They are written as one file of whole tensors, like any other's. The folders that
``ModelParallelStrategy`` writes are read too.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.distributed.checkpoint import state_dict as named
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer

_FOLDER = "paft folder"


def is_sharded(module: nn.Module) -> bool:
    return any(isinstance(each, DTensor) for each in module.parameters())


def gathered(checkpoint: Any, *, keeps: bool) -> Any:
    """Every rank calls this. The one that ``keeps`` gets the tensors, in host memory."""

    def gather(tensor: DTensor) -> Tensor | None:
        whole = tensor.full_tensor()
        return whole.cpu() if keeps else None

    return apply_to_collection(checkpoint, DTensor, gather, allow_frozen=True)


def is_folder(path: Any) -> bool:
    return Path(path, "meta.pt").is_file()


def read(path: Path, weights_only: bool | None) -> dict[str, Any]:
    """Mapped, so that the ranks of a host share one copy of a file."""
    file = path / "meta.pt" if path.is_dir() else path
    checkpoint: dict[str, Any] = torch.load(file, "cpu", weights_only=weights_only, mmap=True)
    return checkpoint if file == path else checkpoint | {_FOLDER: path, "optimizer_states": []}


def load_module(module: nn.Module, checkpoint: Mapping[str, Any], strict: bool) -> None:
    if folder := checkpoint.get(_FOLDER):
        state = {"state_dict": named.get_model_state_dict(module)}
        dcp.load(state, checkpoint_id=folder)  # type: ignore[attr-defined]
        named.set_model_state_dict(module, state["state_dict"])
    else:
        own = module.state_dict()
        parts = {key: _part(each, own.get(key)) for key, each in checkpoint["state_dict"].items()}
        module.load_state_dict(parts, strict=strict)


def load_optimizer(module: nn.Module, optimizer: Optimizer, checkpoint: Mapping[str, Any]) -> None:
    if folder := checkpoint.get(_FOLDER):
        state = {"optimizer_0": named.get_optimizer_state_dict(module, optimizer)}
        dcp.load(state, checkpoint_id=folder)  # type: ignore[attr-defined]
        named.set_optimizer_state_dict(module, optimizer, state["optimizer_0"])
        return
    saved = checkpoint["optimizer_states"][0]
    keys, parameters = (
        [each for group in groups for each in group["params"]]
        for groups in (saved["param_groups"], optimizer.param_groups)
    )
    parts = {
        key: {name: _part(each, parameter) for name, each in saved["state"][key].items()}
        for key, parameter in zip(keys, parameters, strict=False)
        if key in saved["state"]
    }
    optimizer.load_state_dict({**saved, "state": parts})


def _part(whole: Any, like: object) -> Any:
    """This rank's, with no memory in common with the file, which may be written again."""
    if not isinstance(whole, Tensor):
        return whole
    if isinstance(like, DTensor) and whole.shape == like.shape:
        whole = distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)
    return whole.clone()
