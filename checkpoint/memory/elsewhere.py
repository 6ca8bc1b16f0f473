"""A rank's snapshots on other hosts, as a restore sees them. Its launcher says where to look."""

import os
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec

from .. import timing
from ..errors import DamagedError
from ..store.format import Name
from . import limits
from .wire import Download

T = TypeVar("T")
Address = tuple[str, int]


class Holders(msgspec.Struct, frozen=True):
    """The launchers that have something of each rank, the nearest first."""

    key: bytes = b""
    addresses: dict[int, list[Address]] = {}

    @classmethod
    def read(cls, memory: Path) -> "Holders":
        with suppress(OSError):
            return msgspec.json.decode(memory.with_name("holders").read_bytes(), type=cls)
        return cls()

    def write(self, memory: Path) -> None:
        draft = memory.with_name("holders.draft")
        draft.write_bytes(msgspec.json.encode(self))
        draft.replace(memory.with_name("holders"))


class Elsewhere:
    """For one restore. What has been fetched once and did not serve is not offered again."""

    def __init__(self, memory: Path, job: int, rank: int) -> None:
        self._memory, self._job, self._rank = memory, job, rank
        self._offers: list[tuple[Address, Name]] = []
        self._tried: set[tuple[Address, Name]] = set()

    def names(self) -> set[Name]:
        self._offers = []
        for address in Holders.read(self._memory).addresses.get(self._rank, ()):
            with suppress(DamagedError):
                offers = ((address, name) for name in self._patiently(address, Download.names))
                self._offers += (each for each in offers if each not in self._tried)
        return {name for _, name in self._offers}

    def copies(self, name: Name) -> list[partial[tuple[bytes, BinaryIO]]]:
        """A way to fetch each. It gives a header and a buffer, which lasts as long as the stack."""
        return [partial(self._fetch, *offer) for offer in self._offers if offer[1] == name]

    def _fetch(self, address: Address, name: Name, stack: ExitStack) -> tuple[bytes, BinaryIO]:
        def fetch(download: Download) -> bytes:
            return download.into(file, name, _require_memory)

        self._tried.add((address, name))
        file = stack.enter_context(os.fdopen(os.memfd_create("paft-fetched"), "r+b"))
        return self._patiently(address, fetch), file

    def _patiently(self, address: Address, ask: Callable[[Download], T]) -> T:
        """Try until the launcher gives that host up, as storage may be many steps behind."""
        deadline = None
        while True:
            holders = Holders.read(self._memory)
            try:
                with Download(address, holders.key, self._job, self._rank) as download:
                    return ask(download)
            except OSError as error:
                deadline = deadline or time.monotonic() + timing.NEIGHBOUR_PATIENCE
                listed = address in holders.addresses.get(self._rank, ())
                if not listed or time.monotonic() > deadline:
                    raise DamagedError(f"its copy on {address[0]} did not come: {error}") from None
            time.sleep(timing.FIRST_RETRY)


def _require_memory(nbytes: int) -> None:
    if nbytes > (room := limits.free()).nbytes:
        raise DamagedError(  # So an older state is tried, and storage.
            f"its copy on another host needs {nbytes >> 20:,} MiB of memory, and {room.whose} "
            f"has {max(room.nbytes, 0) >> 20:,} MiB free"
        )
