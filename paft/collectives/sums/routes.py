"""Which member handles which values, when the members are in several buildings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import cast

from paft.collectives.sums.compression import BLOCK
from paft.collectives.transport.interface import Message, Transport

Members = Mapping[int, Sequence[int]]
"""The group indices in each building, in the order of the buildings' numbers."""


@dataclass(frozen=True)
class Segment:
    """Whole blocks of a buffer, but for the buffer's last."""

    span: slice
    relays: dict[int, int]  # in each building, who sums them there and speaks for it
    owner: int  # the relay that finishes their sum


def by_building(buildings: Sequence[int]) -> dict[int, list[int]]:
    members: dict[int, list[int]] = {building: [] for building in sorted(buildings)}
    for member, building in enumerate(buildings):
        members[building].append(member)
    return members


def segments(start: int, stop: int, members: Members, owners: Sequence[int]) -> list[Segment]:
    """Share the values evenly among the `owners` buildings, and among each building's members."""
    found, blocks = [], -(-(stop - start) // BLOCK)
    edges = [blocks * turn // len(owners) for turn in range(len(owners) + 1)]
    for owner, (first, last) in zip(owners, pairwise(edges), strict=True):
        count = last - first
        cuts = {-(-count * k // len(m)) for m in members.values() for k in range(len(m) + 1)}
        for low, high in pairwise(sorted(cuts)):
            relays = {building: m[low * len(m) // count] for building, m in members.items()}
            span = slice(start + (first + low) * BLOCK, min(start + (first + high) * BLOCK, stop))
            found.append(Segment(span, relays, relays[owner]))
    return found


def swap(transport: Transport, sends: Sequence[Message], receives: Sequence[Message]) -> None:
    """An exchange with just those whom the messages concern: others may be a round trip away."""
    if peers := sorted({peer for peer, _ in (*sends, *receives)}):
        transport.exchange(peers, sends, receives)


class Meter:
    """Counts the bytes that one member sends to other buildings."""

    def __init__(self, buildings: Sequence[int], index: int) -> None:
        self._far = {at for at, building in enumerate(buildings) if building != buildings[index]}
        self.crossed = 0

    def around(self, transport: Transport) -> Transport:
        return cast(Transport, _Metered(self, transport)) if self._far else transport

    def count(self, sends: Sequence[Message]) -> None:
        self.crossed += sum(tensor.nbytes for peer, tensor in sends if peer in self._far)


@dataclass(frozen=True)
class _Metered:
    """As much of a transport as a job uses."""

    meter: Meter
    transport: Transport

    def exchange(
        self, peers: Sequence[int], sends: Sequence[Message] = (), receives: Sequence[Message] = ()
    ) -> None:
        self.meter.count(sends)
        self.transport.exchange(peers, sends, receives)
