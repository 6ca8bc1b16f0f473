"""What torch does not publish about tensors and meshes."""

import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_CUDA_GRAPHS = "torch._inductor.cudagraph_trees"

add_to_each, copy_each = torch._foreach_add_, torch._foreach_copy_


def versions(tensors: Iterable[Tensor]) -> list[int]:
    """Each rises with every write in place."""
    return [tensor._version for tensor in tensors]


def is_dtensor(tensor: object) -> bool:
    return hasattr(tensor, "_local_tensor")


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, or a plain tensor itself, outside autograd."""
    part: Tensor = getattr(tensor, "_local_tensor", tensor)
    if type(part).__name__ == "AsyncCollectiveTensor":
        part = part.wait()  # type: ignore[attr-defined]
    return part.detach()


def dtensor_like(other: Any, part: Tensor) -> Any:
    """With this rank's part as given."""
    return type(other)(part, other._spec, requires_grad=False)


def storage_id(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def has_storage_alone(tensor: Tensor) -> bool:
    """Whether it fills a storage that nothing else can reach.

    A storage that cannot be resized has borrowed its memory, as from a CUDA graph, whose next
    replay writes there. The first replays of a compiled model give storages that do not show it.
    """
    storage = tensor.untyped_storage()
    if storage.nbytes() != tensor.nbytes:
        return False
    if not storage.resizable() or (tensor.is_cuda and _CUDA_GRAPHS in sys.modules):
        return False
    return torch._C._storage_Use_Count(storage._cdata) == 2  # `tensor` and `storage` count


class Seal:
    """Tells whether a gradient may have changed, in constant time and with no GPU synchronisation.

    `_version` misses writes through `.data` or numpy. So the storage is also marked copy-on-write:
    the first request for a writable pointer clears the mark, and copies nothing, as no clone is
    left. Only a write through a pointer that was obtained before the seal goes unseen.
    """

    __slots__ = ("_grad", "_values", "_version")

    def __init__(self, grad: Tensor, values: Tensor) -> None:
        self._grad, self._version = grad, grad._version
        self._values = values if values.numel() else None
        if self._values is not None:
            torch._lazy_clone(values)

    def holds(self, grad: Tensor | None, values: Tensor | None) -> bool:
        if grad is not self._grad or values is None or self._grad._version != self._version:
            return False
        return self._values is None or (
            torch._C._is_cow_tensor(values)  # type: ignore[attr-defined]
            and torch._C._is_alias_of(values, self._values)  # type: ignore[attr-defined]
            and values.stride() == self._values.stride()
        )
