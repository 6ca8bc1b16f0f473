"""Weights a microbatch before the ranks of a replica average its gradient.

Their weights may differ, so scaling ``.grad`` afterwards would be wrong. The loss is not paft's to
see, so for the length of the batch ``torch.autograd.backward`` scales it. ``Tensor.backward`` and
pipeline schedules both call that function.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


@contextmanager
def scaled_losses(weight: Callable[[], float]) -> Iterator[None]:
    original = torch.autograd.backward

    def backward(
        tensors: Tensor | Sequence[Tensor], grad_tensors: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        given = grad_tensors if isinstance(grad_tensors, Sequence) else [grad_tensors]
        # With gradients given it is no loss, but a later part of a pass that was scaled already.
        if all(gradient is None for gradient in given):
            losses = [tensors] if isinstance(tensors, Tensor) else tensors
            tensors, grad_tensors = [loss * weight() for loss in losses], None
        original(tensors, grad_tensors, *args, **kwargs)

    torch.autograd.backward = backward  # type: ignore[assignment]
    try:
        yield
    finally:
        torch.autograd.backward = original
