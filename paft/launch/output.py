"""The launcher's terminal and its workers' logs. A slow reader or a failing disk costs only them.

Both are written on threads, so that neither can silence the launcher.
"""

import errno
import os
import queue
import re
import select
import time
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Generic, TypeVar

from paft.control.store.files import RunFolder
from paft.launch.lines import Lines, Source
from paft.launch.loop import Loop
from paft.system import threads
from paft.text import printable_lines
from paft.timing import MISSING_FOR

K = TypeVar("K", bound=Hashable)

STDOUT, STDERR = 1, 2
LOG_FOLDER = "workers"  # in the run directory
MOST_WAITING = 64 << 20  # bytes; past that, output is dropped
_FRAMES = re.compile(rb"^(Exception raised from |frame #\d+: ).*\n", re.MULTILINE)
_SHOW_CURSOR = b"\x1b[?25h"  # the progress bar of a worker that was killed leaves it hidden
_LAUNCHER = "launcher"
_OVERHEAD = 200  # bytes that a waiting write takes beside its data


class Spool(Generic[K]):
    """A thread calls ``write`` with each destination and its data. A failed write is lost."""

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


class Logs(Spool[tuple[str, str]]):
    def __init__(self, run_dir: RunFolder) -> None:
        self.run_dir = run_dir
        self._gone = False  # and could not be made again
        super().__init__("paft-logs", self._write_file)

    def append(self, name: str, data: bytes) -> None:
        self.put((name, "ab"), data)

    def replace(self, name: str, data: bytes) -> None:
        self.put((name, "wb"), data)

    def _write_file(self, where: tuple[str, str], data: bytes) -> None:
        name, mode = where
        path = self.run_dir.path / LOG_FOLDER / name
        try:
            file = path.open(mode)
        except OSError as error:
            if error.errno == errno.ENOENT and not self._gone:
                time.sleep(MISSING_FOR)
            self._gone = True
            self.run_dir.make(LOG_FOLDER)
            file = path.open(mode)
        self._gone = False
        with file:
            file.write(data)


class Terminal:
    def __init__(self, loop: Loop) -> None:
        self._spool: Spool[int] = Spool("paft-terminal", _write)
        self._recent_errors, self._in_line = b"", False
        self._loop, self._lines = loop, Lines(loop, self._show)
        # The fork server and the coordinator write here, so no reader can block or break them.
        self._pipes = {stream: os.pipe() for stream in (STDOUT, STDERR)}
        self.inlets = self._pipes[STDOUT][1], self._pipes[STDERR][1]
        for reading, _ in self._pipes.values():
            os.set_blocking(reading, False)
            loop.watch(reading, self._relay)

    def pass_through(self, writer: str, stream: int, data: bytes) -> None:
        if stream == STDERR:
            self._recent_errors = (self._recent_errors + data)[-65536:]
        self._lines.put((writer, stream), data)

    def say(self, line: str) -> None:
        self.pass_through(_LAUNCHER, STDERR, printable_lines(f"paft: {line}\n").encode())

    def show_once(self, text: str) -> None:
        """Show a worker's last words, unless they came through as the leader's."""
        if text.strip().encode(errors="backslashreplace") not in self._recent_errors:
            self.pass_through(_LAUNCHER, STDERR, printable_lines(f"{text.strip()}\n").encode())

    def close(self, patient: Callable[[], bool]) -> None:
        self._relay()
        for reading, writing in self._pipes.values():
            self._loop.forget(reading)
            os.close(reading)
            os.close(writing)
        self._lines.close()
        if os.isatty(STDOUT):
            self._spool.put(STDOUT, _SHOW_CURSOR)
        self._spool.close(patient)

    def _show(self, source: Source, data: bytes) -> None:
        writer, stream = source
        start = b"\n" if self._in_line and writer == _LAUNCHER else b""  # as after a progress bar
        self._in_line = not data.endswith(b"\n")
        self._spool.put(stream, start + data)

    def _relay(self) -> None:
        for stream, (reading, _) in self._pipes.items():
            with suppress(BlockingIOError):
                self.pass_through("inlet", stream, os.read(reading, 1 << 16))


def without_nccl_stack(data: bytes) -> bytes:
    """torch logs a peer's death with the C++ stack of its watchdog. The worker's log keeps that."""
    return _FRAMES.sub(b"", data) if b"ProcessGroupNCCL" in data else data


def _write(stream: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(stream, data) :]
        except BlockingIOError:
            select.select([], [stream], [])
