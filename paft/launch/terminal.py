"""The launcher's stdout and stderr."""

import contextlib
import os
import queue
import re
import select
import threading

STDOUT, STDERR = 1, 2
_MOST_WAITING = 100_000  # writes; past that they are dropped, and only the workers' files have them
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Terminal:
    """Writes on a thread, so that a reader who pauses cannot make the launcher fall silent."""

    def __init__(self) -> None:
        self._writes: queue.Queue[tuple[int, bytes] | None] = queue.Queue()
        self._thread = threading.Thread(target=self._write_all, name="terminal", daemon=True)
        self._thread.start()
        self._recent_errors = b""

    def pass_through(self, stream: int, data: bytes) -> None:
        if stream == STDERR:
            self._recent_errors = (self._recent_errors + data)[-65536:]
        if self._writes.qsize() < _MOST_WAITING:
            self._writes.put((stream, data))

    def say(self, line: str) -> None:
        self.pass_through(STDERR, _inert(f"paft: {line}\n"))

    def show_once(self, text: str) -> None:
        """Show a worker's last words, unless they came through as the leader's."""
        if text.strip().encode(errors="backslashreplace") not in self._recent_errors:
            self.pass_through(STDERR, _inert(f"{text.strip()}\n"))

    def close(self, patience: float) -> None:
        self._writes.put(None)
        self._thread.join(patience)

    def _write_all(self) -> None:
        while write := self._writes.get():
            stream, data = write
            with contextlib.suppress(OSError):  # the job does not depend on its reader
                while data:
                    select.select([], [stream], [])
                    data = data[os.write(stream, data) :]


def _inert(text: str) -> bytes:
    """Keeps lines and tabs, and spells out whatever else a terminal would obey."""
    spelled = _CONTROLS.sub(lambda found: f"\\x{ord(found[0]):02x}", text)
    return spelled.encode(errors="backslashreplace")
