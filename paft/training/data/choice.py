"""Makes a source of whatever a script gives as its data."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, SupportsIndex

from torch import Tensor
from torch.utils.data import DataLoader

from paft.training.arguments import whole
from paft.training.data import coordinates
from paft.training.data.loader import Loader
from paft.training.data.samplers import batch_size_of
from paft.training.data.seed import Seed
from paft.training.data.source import Data, DataSource


def as_data(data: Any, microbatches: int | None, by_default: Callable[[int | None], int]) -> Data:
    if isinstance(data, DataLoader):
        size = batch_size_of(data)
        return Loader(data, by_default(size) if microbatches is None else microbatches, size)
    if not isinstance(data, Data | SupportsIndex):
        raise TypeError(
            "data must be paft.Batches, paft.Stream, a DataLoader or a number of microbatches, "
            f"not a {type(data).__name__}; give Batches the dataset itself"
        )
    if microbatches is not None:
        raise TypeError("microbatches= goes with a DataLoader; other data has its own number")
    return data if isinstance(data, Data) else _Count(whole("data", data))


class _Count(Data):
    def __init__(self, microbatches: int) -> None:
        self._microbatches = microbatches

    def _open(
        self, seed: int | None, parameters: Sequence[Tensor], rank: int, size: int
    ) -> DataSource:
        where = coordinates.of_model(parameters, rank, size)
        return _Indices(self._microbatches, Seed(seed), where)


class _Indices(DataSource):
    """For a number as ``data``: a batch is its own index."""

    def load(self, microbatch: int, ahead: Iterator[int]) -> int:
        return microbatch

    def deals_to_ranks(self) -> bool:
        return False
