"""Makes a shard that restores of a plain ``DataLoader`` over an iterable, or of the iterable."""

import copy
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from paft.compat import datasets
from paft.training.data import seeding
from paft.training.data.copying import copy_of
from paft.training.data.generators import Generators
from paft.training.data.prefetch import OF_WORKERS, unchanged

_END = object()


def has_state(value: object) -> bool:
    """Some datasets must be told by their loader how far it has come."""
    try:
        inspect.signature(value.state_dict).bind()  # type: ignore[attr-defined]
    except (AttributeError, TypeError):
        return False
    return hasattr(value, "load_state_dict")


def as_shard(given: Any, workers: int | None = None) -> "Resumable":
    """``given`` is left as it is. ``workers`` overrides a loader's own number."""
    if not (isinstance(given, DataLoader) and isinstance(given.dataset, IterableDataset)):
        return _Batches(given, None, 0)
    if datasets.is_mosaic(given.dataset):
        return _Mosaic(given)
    return _Batches(given.dataset, given, given.num_workers if workers is None else workers)


class Resumable:
    """Its state does not depend on the size of its batches."""

    seed = epoch = 0  # of the next pass, which the stream sets
    counts_passes = False  # it may, so that a new one could repeat the first epoch

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch


class _Mosaic(Resumable):
    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader, self._start, self._samples = loader, 0, 0

    def state_dict(self) -> dict[str, Any]:
        return {"samples": self._samples}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._start = state["samples"]

    def __iter__(self) -> Iterator[Any]:
        self._samples, self._start = self._start, 0
        for batch in datasets.read_mosaic(self._loader, self.epoch, self._samples):
            self._samples += self._loader.batch_size or 1
            yield batch


class _Batches(Resumable):
    """In the loader's order. A dataset with no state is restored by reading past its samples."""

    def __init__(self, dataset: Any, loader: DataLoader[Any] | None, workers: int) -> None:
        self.dataset, self._workers = copy_of(dataset), workers
        self._part = _Part(self.dataset, loader)
        self._options: dict[str, Any] = {
            name: getattr(loader, name) for name in OF_WORKERS if workers
        }
        self._direct = has_state(dataset) and not workers  # the dataset's own state says all
        self._state: dict[str, Any] = {}
        self._loaded = False
        self.counts_passes = not (workers or datasets.comes_from(dataset, "webdataset"))

    def state_dict(self) -> Any:
        return self.dataset.state_dict() if self._direct else self._state

    def load_state_dict(self, state: Any) -> None:
        if self._direct:
            self.dataset.load_state_dict(state)
        else:
            self._state, self._loaded = state, True

    def __iter__(self) -> Iterator[Any]:
        if self._direct:
            yield from map(self._part.collate, self._part.groups(iter(self.dataset)))
            return
        if not self._loaded:
            places = [(0, None, False)] * max(1, self._workers)
            self._state = {"seed": self.seed, "next": 0, "places": places}
        batches: Any = self._part
        self._loaded, self._part.start, seed = False, self._state, self._state["seed"]
        datasets.seed_pipeline(self.dataset, seed, self.epoch)
        if self._workers:
            self._options["generator"] = torch.Generator().manual_seed(seed)
            batches = DataLoader(
                batches, None, num_workers=self._workers, collate_fn=unchanged, **self._options
            )
        for worker, place, batch in filter(None, batches):
            places = list(self._state["places"])
            places[worker] = place
            self._state = {"seed": seed, "next": (worker + 1) % len(places), "places": places}
            yield batch


class _Part(IterableDataset[Any]):
    """One worker's batches, each with the place after it: samples, state, and whether it ends."""

    start: dict[str, Any]

    def __init__(self, dataset: Any, loader: DataLoader[Any] | None) -> None:
        self._dataset, self._size, self._drops = dataset, None, False
        self._collate: Callable[[Any], Any] = unchanged
        if loader is not None:
            self._size, self._drops = loader.batch_size, loader.drop_last
            self._collate = loader.collate_fn
        self._generators = Generators(self._collate)

    def __iter__(self) -> Iterator[Any]:
        worker = info.id if (info := get_worker_info()) else 0
        if worker < self.start["next"]:
            yield None  # a loader always begins with its first worker
        taken, state, ended = self.start["places"][worker]
        if ended:
            return
        if state is not None:
            self._dataset.load_state_dict(state)
        seed = seeding.derive(self.start["seed"], "worker", worker)
        stores = has_state(self._dataset)
        first = 0 if state is None else taken
        for group in self.groups(itertools.islice(self._samples(seed, first), taken - first, None)):
            taken += len(group)
            seeding.seed_host(seeding.derive(seed, "collate", taken))
            state = copy.deepcopy(self._dataset.state_dict()) if stores else None
            yield worker, (taken, state, len(group) < (self._size or 1)), self.collate(group)

    def groups(self, samples: Iterator[Any]) -> Iterator[list[Any]]:
        while group := list(itertools.islice(samples, self._size or 1)):
            if len(group) == self._size or not self._drops:
                yield group

    def collate(self, group: list[Any]) -> Any:
        self._generators.seed(torch.initial_seed())  # which has just been set for this batch
        return self._collate(group if self._size else group[0])

    def _samples(self, seed: int, first: int) -> Iterator[Any]:
        seeding.seed_host(seed)
        samples = iter(self._dataset)
        for number in itertools.count(first):
            seeding.seed_host(seeding.derive(seed, "sample", number))
            if (sample := next(samples, _END)) is _END:
                return
            yield sample
