"""How the buckets and the notes of one try at a step travel, given where the members are."""

from collections.abc import Sequence

import msgspec
from torch import Tensor

from paft.collectives import packing
from paft.collectives.reduce import notes
from paft.collectives.reduce.notes import Gathered
from paft.collectives.sums import routes
from paft.collectives.sums.interface import BucketSum, Summation
from paft.collectives.transport.group import Group
from paft.collectives.transport.interface import Transport

INLINE_BYTES = 256  # for each member, between buildings

_NOTES = msgspec.msgpack.Decoder(list[bytes])


class Channel:
    """Its methods are jobs for the group's thread."""

    def __init__(
        self, group: Group, buildings: Sequence[int], summation: Summation, sum_bucket: BucketSum
    ) -> None:
        self.group, self.rounds, self._apart = group, summation.rounds, summation.apart
        self._buildings = buildings or [0] * group.size
        self._members = routes.by_building(self._buildings)
        self._near = self._members[self._buildings[group.index]]
        self._sum, self.meter = sum_bucket, routes.Meter(self._buildings, group.index)

    def sum(self, buffers: Sequence[Tensor], transport: Transport) -> None:
        self._sum(buffers, self.meter.around(transport))

    def flush(self, transport: Transport) -> None:
        """Wait until the buckets that were sent have arrived."""
        members = self._near if self._apart else range(self.group.size)
        transport.exchange([member for member in members if member != self.group.index])

    def gather(
        self, note: bytes, flags: Sequence[int], extras: Tensor, donor: int, transport: Transport
    ) -> Gathered:
        """As `notes.gather`. Only the first member of each building talks to other buildings."""
        me, near, none = self.group.index, self._near, packing.empty(0)
        inside = notes.gather(
            near, me, note, flags, extras if donor in near else none, donor, transport
        )
        if len(self._members) == 1:
            return inside
        extras = inside.extras if donor in near else extras
        flags = () if self._apart else inside.flags.tolist()
        news = b""
        if me == near[0]:
            across = self._across(inside.notes, flags, extras, donor, self.meter.around(transport))
            news, flags, extras = (
                msgspec.msgpack.encode(across.notes),
                across.flags.tolist(),
                across.extras,
            )
        told = notes.gather(
            near, me, news, flags, none if donor in near else extras, near[0], transport
        )
        return Gathered(
            _NOTES.decode(told.notes[0]),
            inside.flags if self._apart else told.flags,
            inside.extras if donor in near else told.extras,
        )

    def _across(
        self,
        heard: list[bytes],
        flags: Sequence[int],
        extras: Tensor,
        donor: int,
        transport: Transport,
    ) -> Gathered:
        groups = self._members.values()
        across = notes.gather(
            [members[0] for members in groups],
            self.group.index,
            msgspec.msgpack.encode(heard),
            flags,
            packing.empty(0) if self._apart else extras,
            self._members[self._buildings[donor]][0],
            transport,
            INLINE_BYTES * max(map(len, groups)),
        )
        ordered = [b""] * self.group.size
        for members, packed in zip(groups, across.notes, strict=True):
            for member, note in zip(members, _NOTES.decode(packed), strict=True):
                ordered[member] = note
        return Gathered(ordered, across.flags, across.extras)
