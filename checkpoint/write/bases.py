"""The writer's copy of each chunk's base, in a scratch file so that it takes no memory."""

import contextlib
import fcntl
import io
import os
import shutil
import tempfile
import threading
from collections.abc import Mapping

import numpy as np

from ..store.codec import Bytes
from ..store.format import CHUNK_BYTES, digest

MOST_OF_DISK = 0.25  # Of what is free: the checkpoints and the script may need that disk too.


class _Room(threading.local):
    def __init__(self) -> None:
        self.bytes = np.empty(CHUNK_BYTES, np.uint8)


class BaseCopies:
    """A cache. Whatever goes wrong with a copy, its chunk is stored in full."""

    def __init__(self) -> None:
        self._file: io.FileIO | None = None
        self._places: dict[int, int] = {}
        self._end = 0
        self._room = _Room()

    def make_room(self, sizes: Mapping[int, int]) -> None:
        """Give each of these keys a place, and forget the others. Not during `get` or `put`."""
        self._places = {key: self._places[key] for key in sizes if key in self._places}
        if self._end > 2 * sum(sizes[key] for key in self._places):
            self.close()  # Most of it is of chunks that have gone.
        start = self._end
        for key, size in sizes.items():
            if key not in self._places:
                self._places[key], self._end = self._end, self._end + size
        if self._end == start:
            return
        with contextlib.suppress(OSError):
            if self._file is None or not _reserve(self._file, start, self._end):
                earlier, self._file = self._file, _scratch(self._end)
                if earlier is not None:
                    earlier.close()

    def get(self, key: int, size: int, wanted: str) -> Bytes | None:
        """The copy, if it has that digest. It lasts until this thread's next call."""
        if self._file is not None and key in self._places:
            room = self._room.bytes[:size]
            with contextlib.suppress(OSError):
                os.preadv(self._file.fileno(), [room.data], self._places[key])
                return room if digest(room) == wanted else None
        return None

    def put(self, key: int, raw: Bytes) -> None:
        if self._file is not None and key in self._places:
            with contextlib.suppress(OSError):
                os.pwrite(self._file.fileno(), raw.data, self._places[key])

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        self._file, self._places, self._end = None, {}, 0


def _scratch(size: int) -> io.FileIO:
    """A file with no name, which cannot leak. It is in memory if no disk has room to spare."""
    chosen = os.environ.get("TMPDIR")
    for folder in [chosen] if chosen else ["/tmp", "/var/tmp"]:
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            file = stack.enter_context(tempfile.TemporaryFile(buffering=0, dir=folder))
            if not _in_memory(file) and _reserve(file, 0, size):
                stack.pop_all()
                return file
    return io.FileIO(os.memfd_create("paft-bases"), "r+")


def _reserve(file: io.FileIO, start: int, end: int) -> bool:
    """At once, so that the host's other writers see what is left."""
    if _in_memory(file):
        return True
    try:
        if end - start > MOST_OF_DISK * shutil.disk_usage(f"/proc/self/fd/{file.fileno()}").free:
            return False
        os.posix_fallocate(file.fileno(), start, end - start)
    except OSError:
        return False
    return True


def _in_memory(file: io.FileIO) -> bool:
    with contextlib.suppress(OSError):
        return fcntl.fcntl(file, fcntl.F_GET_SEALS) >= 0  # Only the files of tmpfs have seals.
    return False
