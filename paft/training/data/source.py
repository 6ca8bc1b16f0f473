"""The seam for where microbatches come from. A new source implements the two classes here."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from paft.protocol.history import Cursor
from paft.protocol.plans import TrainPlan
from paft.training.data import coordinates
from paft.training.data.edits import Edits
from paft.training.data.generators import Generators
from paft.training.data.ramp import Ramp
from paft.training.data.seed import Seed
from paft.training.errors import JobError

NO_EPOCHS = "only a job whose data is a DataLoader has epochs"

Allow = Callable[[float], AbstractContextManager[None]]  # as `Job.allow`


class Data(ABC):
    """What a script gives ``Job`` as its data."""

    @abstractmethod
    def _open(
        self, seed: int | None, parameters: Sequence[Tensor], rank: int, size: int
    ) -> "DataSource":
        """The source for one of a replica's ranks. ``seed`` is the job's, if it was given one."""


def open_source(
    data: Data, seed: int | None, parameters: Sequence[Tensor], rank: int, size: int
) -> "DataSource":
    """A function and not a method, so that the classes that users make show no such name."""
    return data._open(seed, parameters, rank, size)


class DataSource(ABC):
    """Numbers the job's microbatches from 0. Any replica must be able to load any of them."""

    def __init__(self, microbatches: int, seed: Seed, where: coordinates.Coordinates) -> None:
        self.microbatches, self.seed, self.coordinates = microbatches, seed, where
        self.unit = 1  # samples in a microbatch, over the replica's ranks
        self.order: dict[str, Any] = {}  # all that decides which sample stands at an offset
        self.contents: dict[str, str] = {}  # fingerprints of the samples
        self.generators: Generators | None = None  # of a dataset that any replica loads from
        self.edits: Edits | None = None  # to such a dataset
        self.ramp: Ramp | None = None  # if the script says how large each step is

    @abstractmethod
    def load(self, microbatch: int, ahead: Iterator[int]) -> Any:
        """The batch that the inner loop yields. ``ahead`` forecasts the next calls."""

    def samples(self, microbatch: int) -> tuple[int, ...]:
        """Their indices, to name a poisonous batch."""
        return ()

    def deals_to_ranks(self) -> bool:
        """Whether it gives each data rank other samples."""
        return True

    def size(self, microbatches: Iterable[int]) -> int:
        return sum(self.unit for _ in microbatches)

    def begin(self, steps: range, allow: Allow) -> None:
        """The script has reached its loop."""
        return

    def most(self, step: int, cursor: Cursor) -> int | None:
        """The microbatches that the step after ``step`` may take, for the coordinator."""
        return self.ramp.promise(step + 1) if self.ramp else self.room(cursor)

    def close(self) -> None:
        """End its loader workers."""
        return

    # For a source with epochs.

    def end_after(self, epochs: int) -> None:
        raise TypeError(f"{NO_EPOCHS}; give job.steps() a number of steps")

    def epoch(self, cursor: Cursor) -> int:
        """That of the step which starts here: the one under way, or the next."""
        raise JobError(NO_EPOCHS)

    def room(self, cursor: Cursor) -> int | None:
        """The most microbatches that such a step may take. With 0 the job ends."""
        return None

    def place(self, microbatch: int) -> tuple[int, int, int] | None:
        """Its epoch, the microbatches before it in that, and all that the epoch has."""
        return None

    # For a source with a state, which heals and checkpoints carry.

    def note(self, plan: TrainPlan) -> bytes:
        """What the other members must learn of this one's reading, if the plan's step commits."""
        return b""

    def commit(self, cursor: Cursor, notes: Sequence[bytes]) -> None:
        """Move on to the position after a step."""
        return

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        return

    def start_at(self, step: int) -> Cursor:
        """The position after so many whole steps, where no checkpoint has one."""
        return Cursor(step * self.microbatches)

    def verify(self, member: int, members: int) -> None:
        """At a launch: raise if this member's part of the data could not be taken over."""
        return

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


def forecast(cursor: Cursor, count: int, share: Sequence[int]) -> Iterator[int]:
    """The microbatches that a member will load from here on, if its share stays the same."""
    while share:
        yield from map(cursor.microbatch, share)
        cursor = cursor.after(count)


def _spell(order: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in order.items()) or "microbatch indices"
