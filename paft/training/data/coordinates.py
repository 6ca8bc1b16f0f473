"""Where a rank stands inside its replica: whose samples and random numbers it shares."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from paft.compat.versions import root_mesh

_PIPELINE_NAMES = ("pp", "pipe", "stage")
_TENSOR_NAMES = ("tp", "tensor", "cp", "context")  # their ranks compute one pass together


@dataclass(frozen=True)
class Coordinates:
    data_rank: int
    data_ranks: int
    stage: int = 0


def of_batches(
    mesh: DeviceMesh | None, parameters: Iterable[Tensor], rank: int, size: int
) -> Coordinates:
    if mesh is None:
        if of_model(parameters, rank, size).data_ranks < size:
            warnings.warn(
                "the model's mesh has a tensor, context or pipeline dimension, whose ranks need "
                "the same samples, but Batches gives every rank its own; pass it mesh=mesh['dp']",
                stacklevel=5,
            )
        return Coordinates(rank, size)
    members = mesh.mesh.flatten().tolist()
    if rank not in members:
        raise ValueError(
            f"rank {rank} is not in the mesh given to Batches, which has ranks {members}; give "
            "each rank its own slice of a mesh over the whole replica, such as mesh['dp']"
        )
    stage, _ = _along(root_mesh(mesh), lambda name: name.startswith(_PIPELINE_NAMES))
    return Coordinates(members.index(rank), len(members), stage)


def of_model(parameters: Iterable[Tensor], rank: int, size: int) -> Coordinates:
    """Without ``Batches`` there is no data mesh, so go by the names in the model's mesh."""
    mesh = next((p.device_mesh for p in parameters if hasattr(p, "device_mesh")), None)
    if mesh is None or not (root := root_mesh(mesh)).mesh_dim_names:
        return Coordinates(rank, size)
    data = _along(root, lambda name: not name.startswith(_PIPELINE_NAMES + _TENSOR_NAMES))
    return Coordinates(*data, _along(root, lambda name: name.startswith(_PIPELINE_NAMES))[0])


def _along(mesh: DeviceMesh, wanted: Callable[[str], bool]) -> tuple[int, int]:
    """This rank's place and the number of places, over the dimensions with wanted names."""
    place, places = 0, 1
    for dim, name in enumerate(mesh.mesh_dim_names or ()):
        if wanted(name.lower()):
            place = place * mesh.size(dim) + mesh.get_local_rank(dim)
            places *= mesh.size(dim)
    return place, places
