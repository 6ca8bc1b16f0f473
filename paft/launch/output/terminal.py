"""The launcher's stdout and stderr."""

import contextlib
import os
import re
import select
from collections.abc import Callable

from paft.launch.loop import Loop
from paft.launch.output.spool import Spool

STDOUT, STDERR = 1, 2
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Terminal:
    def __init__(self, loop: Loop) -> None:
        self._spool: Spool[int] = Spool("paft-terminal", _write)
        self._recent_errors = b""
        self._loop = loop
        # The fork server and the coordinator write here, so no reader can block or break them.
        self._pipes = {stream: os.pipe() for stream in (STDOUT, STDERR)}
        self.inlets = self._pipes[STDOUT][1], self._pipes[STDERR][1]
        for reading, _ in self._pipes.values():
            os.set_blocking(reading, False)
            loop.watch(reading, self._relay)

    def pass_through(self, stream: int, data: bytes) -> None:
        if stream == STDERR:
            self._recent_errors = (self._recent_errors + data)[-65536:]
        self._spool.put(stream, data)

    def say(self, line: str) -> None:
        self.pass_through(STDERR, _inert(f"paft: {line}\n"))

    def show_once(self, text: str) -> None:
        """Show a worker's last words, unless they came through as the leader's."""
        if text.strip().encode(errors="backslashreplace") not in self._recent_errors:
            self.pass_through(STDERR, _inert(f"{text.strip()}\n"))

    def close(self, patient: Callable[[], bool]) -> None:
        self._relay()
        for reading, writing in self._pipes.values():
            self._loop.forget(reading)
            os.close(reading)
            os.close(writing)
        self._spool.close(patient)

    def _relay(self) -> None:
        for stream, (reading, _) in self._pipes.items():
            with contextlib.suppress(BlockingIOError):
                self.pass_through(stream, os.read(reading, 1 << 16))


def _write(stream: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(stream, data) :]
        except BlockingIOError:
            select.select([], [stream], [])


def _inert(text: str) -> bytes:
    """Keeps lines and tabs, and spells out whatever else a terminal would obey."""
    spelled = _CONTROLS.sub(lambda found: f"\\x{ord(found[0]):02x}", text)
    return spelled.encode(errors="backslashreplace")
