"""Reading, taking and setting one parameter's `.grad`, be it a plain tensor or a DTensor.

The rest of the reduction sees only *values*: this rank's part, with complex numbers as real pairs.
"""

from typing import Any

import torch
from torch import Tensor

from paft.compat.tensors import dtensor_like, has_storage_alone, is_dtensor, local


class Gradient:
    def __init__(self, parameter: Tensor, *, sharded: bool) -> None:
        self.parameter: Any = parameter
        self._distributed = is_dtensor(parameter)
        # Inner DDP rewrites a plain parameter's gradient after the hooks have fired.
        self.final_in_hook = self._distributed or not sharded
        part = local(parameter)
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
        part = self._real(local(grad))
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
        self.parameter.grad = dtensor_like(self.parameter, grad) if self._distributed else grad

    def _real(self, tensor: Tensor) -> Tensor:
        return torch.view_as_real(tensor.resolve_conj()) if self._complex else tensor

    def _is_unshared(self, values: Tensor) -> bool:
        whole = values.untyped_storage().nbytes() == self.nbytes
        return self.final_in_hook and whole and has_storage_alone(values)
