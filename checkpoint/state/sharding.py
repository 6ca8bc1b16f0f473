"""All that this package knows about DTensor, which is slow to import and so is imported late."""

import sys
from collections.abc import Sequence
from typing import Any

import torch

from .. import private
from .layout import TensorInfo

_OFFSETS: dict[object, tuple[int, ...]] = {}


def is_sharded(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def is_partial(tensor: Any) -> bool:
    return is_sharded(tensor) and any(placement.is_partial() for placement in tensor.placements)


def local(tensor: Any) -> torch.Tensor:
    """This rank's part of a tensor, as a plain tensor that shares its memory."""
    return (private.local_part(tensor) if is_sharded(tensor) else tensor).detach()


def split(tensor: Any) -> tuple[int | None, ...] | None:
    """The dimension that each axis of a DTensor's mesh splits. None for a plain tensor."""
    if not is_sharded(tensor):
        return None
    return tuple(getattr(placement, "dim", None) for placement in tensor.placements)


def offset(tensor: Any) -> tuple[int, ...]:
    """Where this rank's part starts. torch lists every index to find that, so it is remembered."""
    if not is_sharded(tensor):
        return (0,) * len(tensor.shape)
    mesh = tensor.device_mesh
    key = tensor.shape, tensor.placements, mesh.shape, tuple(mesh.get_coordinate() or ())
    if key not in _OFFSETS:
        _OFFSETS[key] = private.local_offset(tensor)
    return _OFFSETS[key]


def empty_among(info: TensorInfo, neighbours: Sequence[Any]) -> torch.Tensor | None:
    """Make a DTensor that has no live counterpart, on the mesh of one of its neighbours."""
    from torch.distributed.tensor import Replicate, Shard, empty

    dtype = getattr(torch, info.dtype)
    for neighbour in neighbours:
        if neighbour.shape == info.shape and split(neighbour) == info.split:
            return torch.empty_like(neighbour, dtype=dtype)
    placements = [Replicate() if dim is None else Shard(dim) for dim in info.split or ()]
    for neighbour in neighbours:
        if neighbour.device_mesh.ndim == len(placements):
            mesh = neighbour.device_mesh
            return empty(info.shape, dtype=dtype, device_mesh=mesh, placements=placements)
    return None
