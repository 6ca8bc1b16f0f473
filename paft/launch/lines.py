"""Keeps a line whole where several writers share the terminal or a log.

An unbuffered ``print`` is several writes, and a pipe is read in pieces. So whoever has begun a
line goes on until it ends, and the others wait. A progress bar's line never ends, and
holds nobody up.
"""

from collections.abc import Callable

from paft.launch.loop import Loop
from paft.timing import OPEN_LINE

MOST_HELD = 1 << 20  # bytes of one writer; past that, the line is cut

Source = tuple[str, int]  # a writer and its stream


class Lines:
    def __init__(self, loop: Loop, write: Callable[[Source, bytes], None]) -> None:
        self._loop, self._write = loop, write
        self._held: dict[Source, bytearray] = {}
        self._owner: Source | None = None  # of the open line
        self._until = 0.0

    def put(self, source: Source, data: bytes) -> None:
        self._held.setdefault(source, bytearray()).extend(data)
        if len(self._held[source]) > MOST_HELD:
            self._until = 0.0
        self._release()

    def close(self) -> None:
        while self._held:
            self._until = 0.0
            self._release()

    def _release(self) -> None:
        while self._held:
            taken = self._owner if self._loop.now < self._until else None
            source = taken or next(iter(self._held))
            if source not in self._held:
                return
            lines, newline, rest = bytes(self._held.pop(source)).rpartition(b"\n")
            if newline:
                self._write(source, lines + newline)
                self._owner = None
                if rest:  # after the others have had their turn
                    self._held[source] = bytearray(rest)
            elif rest:
                self._write(source, rest)
                if source != self._owner:
                    self._owner, self._until = source, self._loop.now + OPEN_LINE
                    self._loop.later(OPEN_LINE, self._release)
                if b"\r" in rest:
                    self._until = 0.0
