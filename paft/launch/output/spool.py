"""Output that is written on a thread, so that a slow reader or disk cannot silence the launcher."""

import queue
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Generic, TypeVar

from paft.system import threads

K = TypeVar("K", bound=Hashable)

MOST_WAITING = 64 << 20  # bytes; past that, output is dropped
_OVERHEAD = 200  # bytes that a waiting write takes beside its data


class Spool(Generic[K]):
    """``write`` gets each destination and its data in order. What it fails to write is lost."""

    def __init__(self, name: str, write: Callable[[K, bytes], None]) -> None:
        self._write = write
        self._writes: queue.SimpleQueue[tuple[K, bytes] | None] = queue.SimpleQueue()
        self._queued = self._written = 0  # each is changed by one thread
        self._dropped: Counter[K] = Counter()
        self._thread = threads.start(name, self._write_all)

    def put(self, where: K, data: bytes) -> None:
        if self._queued - self._written > MOST_WAITING:
            self._dropped[where] += len(data)
            return
        if dropped := self._dropped.pop(where, 0):
            data = b"\npaft: %d bytes were dropped here, as nothing took them\n%s" % (dropped, data)
        self._queued += len(data) + _OVERHEAD
        self._writes.put((where, data))

    def close(self, patient: Callable[[], bool]) -> None:
        """Wait until all is written, for as long as ``patient()``."""
        self._writes.put(None)
        while self._thread.is_alive() and patient():
            self._thread.join(0.05)

    def _write_all(self) -> None:
        while write := self._writes.get():
            with suppress(BaseException):  # the job does not depend on its output
                self._write(*write)
            self._written += len(write[1]) + _OVERHEAD
