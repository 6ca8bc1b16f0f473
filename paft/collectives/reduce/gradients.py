"""Reading, taking and setting one parameter's `.grad`, be it a plain tensor or a DTensor.

The rest of the reduction sees only *values*: this rank's part, with complex numbers as real pairs.
"""

from typing import Any

import torch
from torch import Tensor

from paft.collectives import packing


class Gradient:
    def __init__(self, parameter: Tensor, *, sharded: bool) -> None:
        self.parameter: Any = parameter
        self._distributed = hasattr(parameter, "_local_tensor")
        # Inner DDP rewrites a plain parameter's gradient after the hooks have fired.
        self.final_in_hook = self._distributed or not sharded
        part = packing.local(parameter)
        dtype = self.parameter.grad_dtype or part.dtype
        self._complex = dtype.is_complex
        layout = self._real(torch.empty_like(part, dtype=dtype, device="meta"))
        self.shape, self.strides, self.dtype = layout.shape, layout.stride(), layout.dtype
        self.numel, self.nbytes, self.device = layout.numel(), layout.nbytes, part.device

    def is_ready(self, grad: Tensor) -> bool:
        """Whether its values can be read as they are, with no collective inside the replica."""
        if self._distributed:
            return bool(grad.placements == self.parameter.placements)  # type: ignore[attr-defined]
        return grad.layout is torch.strided

    def values(self, grad: Tensor) -> Tensor:
        if not self._distributed:
            return self._real(grad.detach())
        if not self.is_ready(grad):
            grad = grad.detach().redistribute(placements=self.parameter.placements)  # type: ignore[attr-defined]
        part = self._real(packing.local(grad))
        return part if self.numel else part.reshape(self.shape)  # empty shards vary in shape

    def read(self) -> Tensor | None:
        grad = self.parameter.grad
        if grad is None:
            return None
        if grad.layout is not torch.strided:
            raise ValueError(
                f"a parameter of shape {tuple(grad.shape)} has a sparse gradient, which paft "
                "cannot reduce; build its Embedding or EmbeddingBag with sparse=False."
            )
        return self.values(grad)

    def keep(self, values: Tensor) -> Tensor:
        """Values that are ours to change: these if nothing else can reach them, else a copy."""
        if values.stride() == self.strides and (self._distributed or self._is_unshared(values)):
            return values
        return self.empty().copy_(values)

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)

    def assign(self, values: Tensor) -> None:
        # A new tensor object, so that `grad.data = ...` cannot redirect one that is reused.
        grad = torch.view_as_complex(values) if self._complex else values.detach()
        if self._distributed:
            grad = type(self.parameter)(grad, self.parameter._spec, requires_grad=False)
        self.parameter.grad = grad

    def _real(self, tensor: Tensor) -> Tensor:
        return torch.view_as_real(tensor.resolve_conj()) if self._complex else tensor

    def _is_unshared(self, values: Tensor) -> bool:
        storage = values.untyped_storage()
        users = torch._C._storage_Use_Count(storage._cdata)  # `values` and `storage` count
        return self.final_in_hook and users == 2 and storage.nbytes() == self.nbytes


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
