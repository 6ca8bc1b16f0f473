"""What a coordinator needs of its store: a rising epoch, and one small record.

A method may block, or raise ``OSError`` and then be tried again.
"""

from typing import Protocol

import msgspec

from paft.protocol.coordinator.recovery import ProtocolRecord


class Record(msgspec.Struct, frozen=True):
    protocol: ProtocolRecord = ProtocolRecord()
    supervisor: bytes | None = None
    ended: bool = False  # so the next coordinator inherits nothing


class Lease(Protocol):
    """The right to coordinate a run, which holds until a higher epoch is claimed."""

    epoch: int
    inherited: Record

    def store(self, record: Record) -> None:
        """Durable on return. Once the lease is lost, it must not spoil a successor's record."""

    def holds(self) -> bool:
        """Asked before every batch of sends, so it must be quick. In doubt, it raises."""

    def renew(self) -> None: ...
    def release(self) -> None: ...

    def reclaim(self, record: Record) -> bool:
        """Put back what the store has lost. False if another job has come to it since."""


class Store(Protocol):
    name: str  # in messages, such as "the run directory /shared/run"

    def claim(self, address: str, after: int = 0) -> Lease:
        """``after`` is an epoch that members have seen, though the store may have lost it."""

    def mend(self) -> None:
        """Called between tries, once the store has failed for a while."""

    def address(self) -> str | None:
        """Where the latest coordinator listens."""

    def is_live(self) -> bool:
        """Whether a coordinator keeps renewing its lease. This machine's clock has no say."""

    def last(self) -> Record: ...

    def reset(self) -> None:
        """Begin a new launch. Epochs keep rising, so that life numbers are not used again."""
