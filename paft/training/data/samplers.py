"""A ``DataLoader``'s order in each epoch, made the same in every process."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from paft.checkpoint.internal import generators
from paft.training.data import seeding
from paft.training.state.watches import refill

# Their samplers keep nothing from one epoch to the next, but for a generator.
_FORGETFUL = ("torch.utils.data.", "accelerate.", "transformers.")
_AHEAD = 2  # epochs that a step which counts for nothing may look beyond the job's last
SAMPLERS = ("batch_sampler", "sampler")


class Orders:
    def __init__(
        self, loader: DataLoader[Any], begin: Callable[[int], None] = lambda _: None
    ) -> None:
        """``begin`` is called with an epoch before its order is drawn."""
        self._top = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self.samplers, self.seed = list(layers(self._top)), 0
        self.names = " over ".join(type(each).__name__ for each in self.samplers)
        self._forgetful = all(type(s).__module__.startswith(_FORGETFUL) for s in self.samplers)
        self._generators = [
            (value, value.initial_seed())
            for sampler in self.samplers
            for value in getattr(sampler, "__dict__", {}).values()
            if isinstance(value, torch.Generator)
        ]
        self._dataset, self._begin_dataset = loader.dataset, begin
        self._undo: list[Callable[[], object]] = []
        self._known: dict[int, list[Any]] = {}
        self._next = 0  # the first epoch that the samplers have not been through

    @property
    def shards(self) -> int:
        """Among how many processes the samplers share the data themselves."""
        names = ("num_replicas", "num_processes", "dp_size")
        return max(getattr(sampler, name, 1) for sampler in self.samplers for name in names)

    def of(self, epoch: int) -> list[Any]:
        """Each batch's indices. A sampler of the script's own may shuffle in place, or count its
        epochs, so it is taken through all that came before."""
        if epoch not in self._known:
            first = epoch if self._forgetful else min(self._next, epoch)
            self._known = {e: order for e, order in self._known.items() if abs(e - epoch) <= 2}
            if not (self._next or self._forgetful):
                self._undo = list(_undoing(self._top, self._dataset))
            with seeding.preserved(), seeding.kept(generator for generator, _ in self._generators):
                for each in range(first, epoch + 1):
                    self._begin(each)
                    self._known[epoch] = [_copy(batch) for batch in self._top]
            self._next = epoch + 1
        return self._known[epoch]

    def start_again(self, seed: int) -> None:
        """What was drawn before the job knew its seed must leave no trace."""
        for undo in self._undo:
            undo()
        self.seed, self._known, self._next, self._undo = seed, {}, 0, []

    def close(self, epoch: int) -> None:
        """Processes have looked ahead from ``epoch`` by different amounts, and a later job must
        find the samplers alike in all."""
        if not self._forgetful:
            self.of(epoch + _AHEAD)

    def _begin(self, epoch: int) -> None:
        self._begin_dataset(epoch)
        seeding.seed_host(seeding.derive(self.seed, "sampler", epoch))
        for generator, first in self._generators:
            generator.manual_seed(seeding.derive(self.seed, "generator", first, epoch))
        for sampler in self.samplers:
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)


def batch_size_of(loader: Any) -> int | None:
    sizes = (getattr(each, "batch_size", None) for each in layers(loader))
    return next((size for size in sizes if type(size) is int), None)


def layers(outer: Any, names: tuple[str, ...] = SAMPLERS) -> Iterator[Any]:
    """``outer``, and all that it wraps under those names."""
    yield outer
    for name in names:
        if (inner := getattr(outer, name, None)) is not None:
            yield from layers(inner, names)


def _undoing(sampler: object, dataset: object) -> Iterator[Callable[[], object]]:
    """Calls that put back what samplers may change in place: attributes, indices and generators."""
    pending: list[Any] = [sampler]
    seen = {id(dataset)}
    for value in pending:
        if id(value) in seen:
            continue
        seen.add(id(value))
        if generators.is_generator(value):
            yield partial(generators.load, value, generators.state_of(value))
        elif isinstance(value, list | dict | set | deque):
            parts = list(value.values() if isinstance(value, dict) else value)
            yield partial(refill, value, parts, list(value) if isinstance(value, dict) else ())
            pending += [part for part in parts if type(part) not in (int, float, str)]
        elif type(value) is np.ndarray and value.ndim == 1 and value.flags.writeable:
            yield partial(np.copyto, value, value.copy())
        elif type(value) is torch.Tensor and value.stride() == (1,) and not value.requires_grad:
            yield partial(value.copy_, value.clone())
        elif hasattr(type(value), "__iter__") and not isinstance(value, Dataset | torch.nn.Module):
            pending.append(getattr(value, "__dict__", None))


def _copy(batch: Any) -> Any:
    """A sampler may fill one list again and again."""
    if isinstance(batch, torch.Tensor | np.ndarray):
        return batch.tolist()
    return list(batch) if isinstance(batch, list) else batch
