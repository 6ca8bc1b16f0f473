"""Weights a microbatch before the ranks of a replica average its gradient.

Their weights may differ, so scaling ``.grad`` afterwards would be wrong. The loss is not paft's to
see, so for the length of the batch ``torch.autograd.backward`` scales it. ``Tensor.backward`` and
pipeline schedules both call that function.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class Scaling:
    def __init__(self) -> None:
        self.weight = 1.0
        self.reached = False  # a backward pass has come this way
        self._original = torch.autograd.backward
        torch.autograd.backward = self._backward  # type: ignore[assignment]

    def close(self) -> None:
        torch.autograd.backward = self._original

    def _backward(
        self, tensors: Tensor | Sequence[Tensor], grad_tensors: Any = None, *args: Any, **named: Any
    ) -> None:
        self.reached = True
        roots = [tensors] if isinstance(tensors, Tensor) else tensors
        given = grad_tensors if isinstance(grad_tensors, Sequence) else [grad_tensors]
        # Anything else goes on with a pass that was scaled already: that of a later stage, or the
        # one around a reentrant checkpoint.
        is_loss = all(gradient is None for gradient in given) or (
            all(root.ndim == 0 for root in roots) and torch._C._current_graph_task_id() < 0
        )
        scaled = [root * self.weight for root in roots] if is_loss else tensors
        self._original(scaled, grad_tensors, *args, **named)
