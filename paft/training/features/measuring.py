"""Measures each microbatch's gradient on this rank, for the screen and the audits."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from paft.collectives.digest import digest
from paft.compat.tensors import is_dtensor, local
from paft.protocol.votes import Gradient, Measure
from paft.training.state.train_state import TrainState

PROJECTIONS = 8
_ROW = 4093  # a prime, so that the rows of a weight matrix do not line up with these
_BLOCK = 4096 * _ROW  # elements that are widened to float32 at a time


class _Reading(NamedTuple):
    """Of one tensor. Its numbers are read later, so that a GPU is not waited for."""

    square: Tensor
    total: Tensor | None
    digest: int


class Measuring:
    def __init__(self, state: TrainState, *, sharded: bool) -> None:
        self._state, self._sharded = state, sharded
        self._thorough: bool | None = None  # None outside a batch
        self._unreduced: list[_Reading] = []
        self._used: set[int] = set()  # by this batch: what else is hooked differs between replicas
        self._hooks, self._hooked = ExitStack(), WeakIdKeyDictionary()
        if sharded:
            watch = torch.compiler.disable(self._watch)
            for model in state.inventory.models:
                for module in model.modules():
                    if next(module.parameters(recurse=False), None) is not None:
                        self._hooks.callback(module.register_forward_pre_hook(watch).remove)

    def begin_batch(self, *, thorough: bool) -> None:
        """The screen needs only a norm, and an audit a digest too."""
        self._thorough, self._unreduced, self._used = thorough, [], set()

    def end_batch(self, position: int, *, counts: bool) -> "Unread":
        """A batch that weighs nothing does not count, and often has NaN gradients."""
        grads = [p.grad for p in self._state.parameters if p.grad is not None]
        stages = [self._unreduced] if self._sharded else []
        stages.append(list(map(self._read, grads)))
        thorough, self._thorough = bool(self._thorough), None
        return Unread(position, [readings if counts else [] for readings in stages], thorough)

    def close(self) -> None:
        self._hooks.close()
        self._hooked.clear()  # or ``Module.to`` could not move a sharded parameter

    def _watch(self, module: nn.Module, _: object) -> None:
        """FSDP2 shows its whole parameters only in a pass. Their gradients are this rank's own."""
        for parameter in module.parameters(recurse=False):
            self._used.add(id(parameter))
            if parameter.is_leaf and parameter.requires_grad and parameter not in self._hooked:
                self._hooked[parameter] = True
                hook = parameter.register_post_accumulate_grad_hook(self._note)
                self._hooks.callback(hook.remove)

    def _note(self, parameter: Tensor) -> None:
        if (
            self._thorough is not None
            and id(parameter) in self._used
            and parameter.grad is not None
        ):
            self._unreduced.append(self._read(parameter.grad))

    def _read(self, grad: Tensor) -> _Reading:
        values = values_of(grad)
        wide = torch.promote_types(values.dtype, torch.float32)
        if values.is_cpu and values.dtype == wide and values.is_contiguous():
            square = torch.dot(values.view(-1), values.view(-1))  # several times as fast
        else:
            square = torch.linalg.vector_norm(values, dtype=wide).square()
        if not self._thorough:
            return _Reading(square, None, 0)
        # In a plain sum, the errors of a row would add up to many times their norm.
        with torch.autocast(values.device.type, enabled=False):
            return _Reading(square, project(values)[0], digest([values]))


class Unread(NamedTuple):
    position: int
    stages: list[list[_Reading]]
    thorough: bool

    def read(self) -> Gradient:
        return Gradient(self.position, (tuple(map(self._measure, self.stages)),))

    def _measure(self, readings: Sequence[_Reading]) -> Measure:
        norm = math.sqrt(_add([each.square for each in readings]))
        if not self.thorough:
            return Measure(norm)
        total = _add([each.total for each in readings if each.total is not None])
        return Measure(norm, total, sum(each.digest for each in readings) % (1 << 63))


def values_of(grad: Tensor) -> Tensor:
    """This rank's part of a gradient, as a dense tensor of real numbers."""
    values = local(grad) if is_dtensor(grad) else grad.detach()
    if values.layout is not torch.strided:
        values = values.to_sparse_coo().coalesce().values()
    return torch.view_as_real(values.resolve_conj()) if values.is_complex() else values


def project(gradient: Tensor) -> Tensor:
    """Sums under random signs, which keep the distance between two gradients, on average."""
    signs, flat = _signs(gradient.device), gradient.reshape(-1)
    while len(flat) > _ROW:
        whole = len(flat) - len(flat) % _ROW
        rows = [part.float().view(-1, _ROW) @ signs[0] for part in flat[:whole].split(_BLOCK)]
        flat = torch.cat([flat[whole:].float(), *rows])
    return signs[1:, : len(flat)] @ flat.float()


@cache
def _signs(device: torch.device) -> Tensor:
    bits = np.random.PCG64(0).random_raw((1 + PROJECTIONS, _ROW)) >> 63
    return torch.from_numpy(np.where(bits, 1, -1).astype(np.float32)).to(device)


def _add(numbers: list[Tensor]) -> float:
    if len({number.device for number in numbers}) == 1:
        return float(torch.stack(numbers).sum(dtype=torch.float64))
    return sum(map(float, numbers), 0.0)
