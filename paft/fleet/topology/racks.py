"""One rack's slots, as bit masks, so that a fleet of a million slots is a few thousand objects."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from paft.events import SlotState

Area = Mapping[int, int]  # some slots, as a mask for each of their racks


def mask_of(positions: Iterable[int]) -> int:
    return sum(1 << position for position in positions)


def positions_in(mask: int) -> Iterator[int]:
    while mask:
        lowest = mask & -mask
        yield lowest.bit_length() - 1
        mask ^= lowest


class RackShare(NamedTuple):
    """The slots that a replica has in one rack, in the order of its ranks."""

    rack: int
    positions: tuple[int, ...]
    mask: int


@dataclass(slots=True)
class Rack:
    building: int
    slots: int  # a mask of all of them
    reserve: bool
    away: int = 0
    quarantined: int = 0
    retired: int = 0
    drained: int = 0
    held: int = 0
    tenants: dict[int, int] = field(default_factory=dict)  # a replica -> the slots that it holds

    @property
    def unusable(self) -> int:
        return self.away | self.quarantined | self.retired | self.drained

    @property
    def free(self) -> int:
        return self.slots & ~(self.unusable | self.held)

    def take(self, replica: int, mask: int) -> None:
        self.held |= mask
        self.tenants[replica] = self.tenants.get(replica, 0) | mask
        self.reserve = False

    def give_back(self, replica: int, mask: int) -> None:
        self.held &= ~mask
        self.tenants[replica] &= ~mask
        if not self.tenants[replica]:
            del self.tenants[replica]

    def state(self, position: int) -> SlotState:
        bit = 1 << position
        if self.retired & bit:
            return "retired"
        if self.away & bit:
            return "away"
        if self.quarantined & bit:
            return "quarantined"
        if self.held & bit:
            return "active"  # a drained slot too, until its work has moved
        if self.drained & bit:
            return "drained"
        return "reserve" if self.reserve else "spare"
