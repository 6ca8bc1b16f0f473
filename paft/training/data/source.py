"""The seam for where microbatches come from. A new source implements the two classes here."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, SupportsIndex

from torch import Tensor

from paft.protocol.messages import Cursor
from paft.training.arguments import whole
from paft.training.data import coordinates
from paft.training.errors import JobError


class Data(ABC):
    """What a script gives ``Job`` as its data."""

    @abstractmethod
    def _open(
        self, seed: int | None, parameters: Sequence[Tensor], rank: int, size: int
    ) -> "DataSource":
        """The source for one of a replica's ranks. ``seed`` is the job's, if it was given one."""


class DataSource(ABC):
    """Numbers the job's microbatches from 0. Any replica must be able to load any of them."""

    def __init__(self, microbatches: int, seed: int, where: coordinates.Coordinates) -> None:
        self.microbatches, self.seed, self.coordinates = microbatches, seed, where
        self.unit = 1  # samples in a microbatch, over the replica's ranks
        self.order: dict[str, Any] = {}  # all that decides which sample stands at an offset
        self.contents: dict[str, str] = {}  # fingerprints of the samples

    @abstractmethod
    def load(self, microbatch: int, ahead: Iterator[int]) -> Any:
        """The batch that the inner loop yields. ``ahead`` forecasts the next calls."""

    def samples(self, microbatch: int) -> tuple[int, ...]:
        """Their indices, to name a poisonous batch."""
        return ()

    def close(self) -> None:  # noqa: B027
        pass

    def position(self, cursor: Cursor) -> dict[str, Any]:
        """The data position as it is stored, in samples, so that microbatches may change size."""
        orphans = [microbatch * self.unit for microbatch in cursor.orphans]
        return {
            "next": cursor.fresh * self.unit,
            "orphans": orphans,
            "unit": self.unit,
            "order": self.order,
        }

    def restore(self, position: dict[str, Any]) -> Cursor:
        if position["order"] != self.order:
            raise JobError(
                f"the checkpoint was trained on other data ({_spell(position['order'])}; now "
                f"{_spell(self.order)}), so its place in the epoch means nothing. Change that "
                "back, or start a new run from it with resume_from= and another checkpoint_dir"
            )
        used, unit, orphans = position["next"], position["unit"], position["orphans"]
        if used % self.unit or (orphans and unit % self.unit):
            raise JobError(
                f"the checkpoint stopped after {used} samples in microbatches of {unit} over a "
                f"replica's ranks, and microbatches of {self.unit} cannot go on from there "
                f"without repeating or skipping samples; choose a size that divides {unit}"
            )
        parts = range(unit // self.unit)
        return Cursor(used // self.unit, tuple(o // self.unit + i for o in orphans for i in parts))


class Indices(DataSource):
    """The integer form of ``data``: a batch is its own index."""

    def load(self, microbatch: int, ahead: Iterator[int]) -> int:
        return microbatch


def open_source(
    data: Data | int, seed: int | None, parameters: Sequence[Tensor], rank: int, size: int
) -> DataSource:
    seed = None if seed is None else whole("seed", seed, None)
    if isinstance(data, Data):
        return data._open(seed, parameters, rank, size)
    if not isinstance(data, SupportsIndex):
        raise TypeError(
            f"data must be paft.Batches or a number of microbatches, not a {type(data).__name__}; "
            "give Batches the dataset itself"
        )
    return Indices(whole("data", data), seed or 0, coordinates.of_model(parameters, rank, size))


def _spell(order: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in order.items()) or "microbatch indices"
