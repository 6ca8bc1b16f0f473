"""A trainer's loader as a job's data, and the base of sources that add to another."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from paft.compat.datasets import comes_from, is_mosaic
from paft.protocol.history import Cursor
from paft.training.data.copying import copy_of
from paft.training.data.edits import LateEdits
from paft.training.data.iterables import Resumable, as_shard, has_state
from paft.training.data.loader import Loader
from paft.training.data.source import Data, DataSource, open_source
from paft.training.data.stream import Stream
from paft.training.errors import JobError


def is_indexed(loader: Any) -> bool:
    """Whether any batch can be loaded by its indices."""
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def data_of(
    loader: Any, microbatches: int, ranks: int, most: int | None = None, size: int | None = None
) -> Data:
    """What can only be read in order becomes a stream of one shard, which keeps that order.

    ``most`` is the longest that an epoch may be, and ``size`` the batch size that the script gave.
    """
    if isinstance(loader, Stream):
        return loader
    if is_indexed(loader):
        return Loader(loader, microbatches, size, most)
    return _Iterable(getattr(loader, "base_dataloader", loader), microbatches * ranks, size)


class Wrapped(Data, DataSource):
    """Leaves to the inner source all that a subclass does not override."""

    def __init__(self, data: Data) -> None:
        self._data = data

    def _open(
        self, seed: int | None, parameters: Sequence[Tensor], rank: int, size: int
    ) -> DataSource:
        inner = self.inner = open_source(self._data, seed, parameters, rank, size)
        DataSource.__init__(self, inner.microbatches, inner.seed, inner.coordinates)
        self.unit, self.order, self.contents = inner.unit, inner.order, inner.contents
        self.generators, self.edits = inner.generators, inner.edits
        overridden = {*vars(type(self)), *vars(Wrapped)}
        for name, method in vars(DataSource).items():
            if callable(method) and name not in overridden and not name.startswith("_"):
                setattr(self, name, getattr(inner, name))
        return self


class _Iterable(Wrapped):
    def __init__(self, loader: Any, microbatches: int, given: int | None) -> None:
        super().__init__(Stream(self._open_shard, shards=1, microbatches=microbatches))
        self._loader, self._size = loader, getattr(loader, "batch_size", None)
        self._workers = getattr(loader, "num_workers", 0)  # the order depends on it
        self._given = given
        self._late = LateEdits(
            [getattr(loader, "dataset", loader)],
            "but paft reads a copy of it, which is made for each pass and at each recovery. Let "
            "the dataset go by its own count of samples",
        )

    def position(self, cursor: Cursor) -> dict[str, Any]:
        return self.inner.position(cursor) | {"batch_size": self._given}

    def load(self, microbatch: int, ahead: Iterator[int]) -> Any:
        self._late.check()
        return self.inner.load(microbatch, ahead)

    def state_dict(self) -> dict[str, Any]:
        return {**self.inner.state_dict(), "workers": self._workers, "batch_size": self._size}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._workers, size = state.get("workers", 0), state.get("batch_size", self._size)
        if size != self._size and not isinstance(self._open_shard(0, 1), Resumable):
            raise JobError(
                f"the checkpoint has the state of a {type(self._loader).__name__} with batches of "
                f"{size}, which means nothing for batches of {self._size}; change the size back"
            )
        self.inner.load_state_dict({**state, "resized": size != self._size})

    def _open_shard(self, index: int, shards: int) -> Any:
        loader, dataset = self._loader, getattr(self._loader, "dataset", None)
        if has_state(dataset) or is_mosaic(dataset):
            return as_shard(loader, self._workers)
        if has_state(loader):
            return copy_of(loader)
        if comes_from(dataset, "litdata"):  # only its own loader can say how far it has come
            names = "batch_size", "collate_fn", "num_workers", "drop_last", "pin_memory"
            options = {name: value for name in names if (value := getattr(loader, name))}
            return sys.modules["litdata"].StreamingDataLoader(copy_of(dataset), **options)
        return as_shard(loader, self._workers)
