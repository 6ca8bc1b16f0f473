"""Loads microbatches ahead of their use, in loader workers."""

import copy
import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, Dataset

from paft.training.data.edits import Edits

# A loader's options that go with its workers.
OF_WORKERS = (
    "worker_init_fn",
    "prefetch_factor",
    "multiprocessing_context",
    "timeout",
    "pin_memory",
)


class Prefetch:
    """Bets that the forecast holds, and starts over when it has not."""

    def __init__(self, microbatches: Dataset[Any], edits: Edits, **options: Any) -> None:
        """``options`` are those of a ``DataLoader`` for its workers."""
        self._sampler = _Sampler()
        self._expected: Iterator[Any] = iter(())
        self._loaded: Iterator[Any] = iter(())
        self._edits, self._values = edits, dict[str, Any]()
        self._age: object = None
        self._loader: DataLoader[Any] | None = None
        self._make = partial(
            DataLoader,
            _Edited(microbatches, edits),
            batch_size=None,
            sampler=self._sampler,
            collate_fn=unchanged,
            persistent_workers=True,
            **options,
        )

    def load(self, key: Any, ahead: Iterator[Any], epoch: int | None = None) -> Any:
        """Workers have the dataset as it was at their start, so another ``epoch`` gets new ones."""
        if (age := (epoch, self._edits.replacements)) != self._age or self._loader is None:
            self._expected, self._loaded = iter(()), iter(())
            self._loader, self._age = self._make(), age
        if next(self._expected, None) != key or self._values != self._edits.values:
            self._expected, wanted = itertools.tee(ahead)
            self._values = copy.deepcopy(self._edits.values)
            self._sampler.keys = zip(itertools.chain([key], wanted), itertools.repeat(self._values))
            self._loaded = iter(self._loader)
        return next(self._loaded)


class _Edited(Dataset[Any]):
    """In a worker, which gets the script's changed values with each key."""

    def __init__(self, microbatches: Dataset[Any], edits: Edits) -> None:
        self._microbatches, self._edits = microbatches, edits

    def __getitem__(self, item: tuple[Any, dict[str, Any]]) -> Any:
        self._edits.put(item[1])
        return self._microbatches[item[0]]


class _Sampler:
    keys: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.keys


def unchanged(batch: Any) -> Any:
    return batch


def options_of(loader: Any) -> dict[str, Any]:
    """For a ``DataLoader`` that loads as this one does, in another order."""
    names = "collate_fn", "num_workers", "persistent_workers", *OF_WORKERS
    return {name: getattr(loader, name) for name in names}
