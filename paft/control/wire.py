"""The messages that workers exchange with the coordinator, beside the protocol's own."""

from msgspec import Struct, msgpack

from paft import events
from paft.protocol.member import Notice, RankReport
from paft.protocol.messages import Greeting, Order, Status

GroupId = tuple[int, int]  # epoch, generation
MEMBER_PREFIX = "life:"


class Post(Struct, frozen=True, tag=True):
    """An entry for the rendezvous in which rank ``rank`` of every member finds its peers."""

    group: GroupId
    rank: int
    key: str
    value: bytes


class Fetch(Struct, frozen=True, tag=True):
    """Asks for the entries after the first ``have``, once ``key`` is among them."""

    group: GroupId
    rank: int
    key: str
    have: int


class Entries(Struct, frozen=True, tag=True):
    group: GroupId
    rank: int
    entries: list[tuple[str, bytes]]


class Tell(Struct, frozen=True, tag=True):
    """For the event log."""

    event: events.Saving | events.Note
    ranks: int  # of the sender's replica
    once: bool = False  # every rank and every life may say the same


class Crawling(Struct, frozen=True, tag=True):
    """A rank's data is arriving, but slowly. Heartbeats that share its way may be late."""


Relayed = Post | Fetch | Tell | Crawling

encode = msgpack.Encoder().encode
from_member: msgpack.Decoder[Status | Relayed] = msgpack.Decoder(Status | Relayed)
from_coordinator: msgpack.Decoder[Order | Entries] = msgpack.Decoder(Order | Entries)
from_rank: msgpack.Decoder[RankReport | Relayed] = msgpack.Decoder(RankReport | Relayed)
from_relay: msgpack.Decoder[Notice | Entries | Greeting] = msgpack.Decoder(
    Notice | Entries | Greeting
)
