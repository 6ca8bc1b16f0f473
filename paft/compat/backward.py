"""Weights a microbatch before the ranks of a replica average its gradient.

Their weights may differ, so scaling ``.grad`` afterwards would be wrong. The loss is not paft's to
see, so for the length of the batch ``torch.autograd.backward`` scales each of its roots. It leaves
out those that go on with a pass that has the weight already: the one around a reentrant checkpoint,
that of a later stage, or one that ended at a detached tensor.
"""

import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from paft.compat import collectives
from paft.compat.tensors import local

_BYPASSED = (
    "whose gradient did not come from backward(); use that, or a pipeline schedule that does not "
    "split the backward pass, such as 1F1B"
)
_UNCLEAR = (
    "as it cannot tell whether the gradient in outputs.backward(gradient) has the weight already. "
    "To go on with an earlier pass, give the very .grad or received tensor. For a new loss, write "
    "(outputs * gradient).sum().backward()"
)
_TWICE = (
    "as one of its losses is a product with a .grad that has the weight already; to go on with "
    "the earlier pass, write outputs.backward(gradient)"
)
_PRODUCTS = ("MulBackward", "DivBackward", "DotBackward")
_NEAR = 4  # operations before a loss


class Scaling:
    """Of one batch."""

    def __init__(self) -> None:
        self.problem = ""  # why the gradient may not have its weight just once
        self._weight, self._calling = 1.0, False
        self._losses = 0  # that a pipeline's last stage has had scaled
        self._received: set[StorageWeakRef] = set()
        self._graphs: list[Any] = []  # of earlier passes, searched only when another follows
        self._cuts: set[Tensor] = set()  # where those have left a gradient for the script
        self._original, self._undo = torch.autograd.backward, ExitStack()
        self._undo.enter_context(collectives.listening(self._hear))

    def weigh(self, weight: float) -> None:
        self._weight, self.problem = weight, _BYPASSED
        self._undo.callback(setattr, torch.autograd, "backward", self._original)
        torch.autograd.backward = self._backward

    def close(self) -> None:
        self._undo.close()

    def _hear(self, collective: collectives.Collective) -> None:
        if collective.name.startswith("recv") and not collective.in_backward:
            self._received |= _memory([collective.tensor])

    def _backward(self, tensors: Any, grad_tensors: Any = None, *args: Any, **named: Any) -> None:
        nested = torch._C._current_graph_task_id() >= 0
        if self._calling and not nested:  # `__torch_function__` has sent the same call back
            self._original(tensors, grad_tensors, *args, **named)
            return
        roots = _listed(tensors)
        given = [None] * len(roots) if grad_tensors is None else _listed(grad_tensors)
        stage = _scheduled_stage()
        self._cuts.update(_leaves(self._graphs))
        self._graphs = []
        if self._has_every_loss(stage) and self.problem == _BYPASSED:
            self.problem = ""
        for at, (root, gradient) in enumerate(zip(roots, given, strict=True)):
            if gradient is None:
                if self._cuts and self._multiplies_a_gradient(root.grad_fn):
                    self.problem = _TWICE
                for node in () if self._weight else _products(root.grad_fn):
                    node.register_hook(_without_nans)  # a mean over no tokens divides by 0
                with torch.enable_grad():
                    roots[at] = root * self._weight
            elif not (nested or stage or self._goes_on(root, gradient)):
                given[at] = gradient * self._weight
        calling, self._calling = self._calling, True
        try:
            self._original(roots, given, *args, **named)
        finally:
            self._calling = calling
        if not (nested or stage):
            self._graphs = [root.grad_fn for root in roots]
            self._cuts.update(filter(_is_cut, _listed(named.get("inputs"))))

    def _has_every_loss(self, stage: Any) -> bool:
        """A schedule may split the backward passes of only some stages, or some microbatches."""
        if not stage or stage.stage_index_to_group_rank[stage.num_stages - 1] != stage.group_rank:
            return True
        self._losses += stage.is_last
        return bool(self._losses == stage.chunks)

    def _goes_on(self, root: Tensor, gradient: Tensor) -> bool:
        if not (self._cuts or self._received):
            return False
        weighted = self._received | self._gradients()
        if not (weighted & _memory([gradient]) or _memory(self._cuts) & _memory([root])):
            self.problem = _UNCLEAR
        return True

    def _gradients(self) -> set[StorageWeakRef]:
        return _memory(cut.grad for cut in self._cuts)

    def _multiplies_a_gradient(self, loss: Any) -> bool:
        names = "_saved_self", "_saved_other", "_saved_tensor"
        factors = (getattr(node, name, None) for node in _products(loss) for name in names)
        return bool(self._gradients() & _memory(factors))


def _products(loss: Any) -> Iterator[Any]:
    """Among the last operations that made it."""
    level = [loss]
    for _ in range(_NEAR):
        yield from (node for node in level if type(node).__name__.startswith(_PRODUCTS))
        level = [below for node in level if node for below, _ in node.next_functions]


def _without_nans(gradients: Sequence[Any], _: object) -> tuple[Any, ...]:
    return tuple(each.nan_to_num() if type(each) is Tensor else each for each in gradients)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Sequence) else [value]


def _memory(tensors: Iterable[Tensor | None]) -> set[StorageWeakRef]:
    dense = (each for each in tensors if each is not None and each.layout is torch.strided)
    return {StorageWeakRef(local(each).untyped_storage()) for each in dense}


def _is_cut(value: object) -> bool:
    return isinstance(value, Tensor) and not isinstance(value, nn.Parameter)


def _leaves(graphs: Iterable[Any]) -> Iterator[Tensor]:
    pending, seen = list(graphs), {None}
    for node in pending:
        if node not in seen:
            seen.add(node)
            pending += [below for below, _ in node.next_functions]
            if _is_cut(getattr(node, "variable", None)):
                yield node.variable


def _scheduled_stage() -> Any:
    """The ``PipelineStage`` whose backward pass this is."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "backward_maybe_with_nosync":
            return frame.f_locals["self"]
    return None
