"""A trainer's own checkpoints hold whole tensors, though its ranks hold shards."""

from collections.abc import Mapping
from typing import Any, cast

from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor
from torch.optim import Optimizer


def gathered(value: Any, *, keeps: bool) -> Any:
    """Every rank calls this. The one that ``keeps`` gets the whole tensor, in host memory."""
    if not isinstance(value, DTensor):
        return value
    whole = cast(DTensor, value.to(value.device_mesh.device_type)).full_tensor()
    return whole.cpu() if keeps else None


def part_of(whole: Any, like: object) -> Any:
    """This rank's, with no memory in common with a mapped file, which may be written again."""
    if not isinstance(whole, Tensor) or isinstance(whole, DTensor):
        return whole
    if isinstance(like, DTensor) and (whole.shape == like.shape or whole.ndim):
        mesh = like.device_mesh
        placements = like.placements if whole.shape == like.shape else [Replicate()] * mesh.ndim
        whole = distribute_tensor(whole, mesh, placements, src_data_rank=None)
    return whole.clone()


def load_optimizer(optimizer: Optimizer, saved: Mapping[str, Any]) -> None:
    keys, parameters = (
        [each for group in groups for each in group["params"]]
        for groups in (saved["param_groups"], optimizer.param_groups)
    )
    parts = {
        key: {name: part_of(each, parameter) for name, each in saved["state"][key].items()}
        for key, parameter in zip(keys, parameters, strict=False)
        if key in saved["state"]
    }
    optimizer.load_state_dict({**saved, "state": parts})
