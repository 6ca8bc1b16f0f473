"""The files of one rank's snapshots, which its workers and its launcher share. It needs no torch.

Buffer i is the file `i`. It is a snapshot while `i+NAME` describes it. Whoever fills it locks
`i.lock` alone, and whoever reads or uploads it shares that lock, so replicas can take turns.
While the file `pin=NAME` is there, nobody overwrites that state. `mark=NAME` pins the oldest state
from NAME on, so it can name one that has not been made yet.
"""

import fcntl
import itertools
import os
import re
import weakref
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

from ..errors import DamagedError
from ..store.format import Name

BLOCK_BYTES = 32 << 20  # Each has a checksum of its own.


class SnapshotFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def names(self) -> dict[int, Name]:
        """The state in each buffer that has one."""
        return _names(self._files())

    def pinned(self) -> set[Name]:
        """The states that must not be overwritten."""
        names, found = set(_names(files := self._files()).values()), set()
        for kind, _, text in (file.partition("=") for file in files if "=" in file):
            if name := Name.parse(text):
                found.add(oldest_from(name, names) if kind == "mark" else name)
        return names.intersection(found)

    def pin(self, names: Collection[Name], mark: Name | None) -> None:
        """Replace the pins. The new ones are there before the old ones go."""
        wanted = {f"pin={name}" for name in names} | ({f"mark={mark}"} if mark else set())
        there = {file for file in self._files() if "=" in file}
        for file in wanted - there:
            (self.path / file).touch()
        for file in there - wanted:
            (self.path / file).unlink(missing_ok=True)

    def publish(self, index: int, name: Name, header: bytes) -> None:
        partial = self.path / f"{index}.partial"
        partial.write_bytes(header)
        partial.replace(self.path / f"{index}+{name}")

    def withdraw(self, index: int) -> None:
        for file in self._files():
            if file.startswith(f"{index}+"):
                (self.path / file).unlink(missing_ok=True)

    def open(self, name: Name, stack: ExitStack) -> tuple[bytes, BinaryIO]:
        """A snapshot's header and buffer, which stays locked until `stack` is closed."""
        for index in (index for index, found in self.names().items() if found == name):
            with suppress(OSError):  # It is being overwritten.
                lock = stack.enter_context(open_lock(self.path, index))
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
                header = (self.path / f"{index}+{name}").read_bytes()
                return header, stack.enter_context((self.path / str(index)).open("r+b"))
        raise DamagedError("it is no longer there")

    @contextmanager
    def empty_buffer(self) -> Iterator[tuple[int, BinaryIO]]:
        """Lock the first buffer that holds no state and has no reader."""
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        for index in itertools.count():
            with open_lock(self.path, index) as lock:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    continue
                if index not in self.names():
                    (self.path / str(index)).touch(0o600)
                    with (self.path / str(index)).open("r+b") as file:
                        yield index, file
                    return

    def _files(self) -> list[str]:
        """Listed several times a step, for which `glob` is too slow."""
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            return os.listdir(self.path)  # noqa: PTH208
        return []


def _names(files: list[str]) -> dict[int, Name]:
    parts = (file.partition("+") for file in files if "+" in file)
    return {int(index): name for index, _, text in parts if (name := Name.parse(text))}


def oldest_from(mark: Name, names: Collection[Name]) -> Name | None:
    return min((name for name in names if name >= mark), default=None)


def job_folder(memory: Path, job: int) -> Path:
    """Where the snapshots of a script's job with this number are."""
    return memory / f"job-{job}" if job else memory


def rank_folder(job: Path, rank: int, size: int) -> Path:
    return job / f"rank-{rank}-of-{size}"


def find_folders(memory: Path) -> dict[tuple[int, int], SnapshotFolder]:
    """Those that are there, by job and rank."""
    found = {}
    with suppress(OSError):
        for path in memory.iterdir():
            if match := re.fullmatch(r"rank-(\d+)-of-\d+", path.name):
                found[0, int(match[1])] = SnapshotFolder(path)
            elif match := re.fullmatch(r"job-(\d+)", path.name):
                found |= {(int(match[1]), at[1]): each for at, each in find_folders(path).items()}
    return found


_locks: "weakref.WeakSet[BinaryIO]" = weakref.WeakSet()
_forks = 0


def open_lock(folder: Path, index: int) -> BinaryIO:
    """A lock file that no forked child holds open."""
    _watch_forks()
    while True:
        before = _forks
        lock = (folder / f"{index}.lock").open("ab", buffering=0)
        _locks.add(lock)
        if _forks == before:
            return lock
        lock.close()


def _count_fork() -> None:
    global _forks
    _forks += 1


def _drop_locks() -> None:
    """A data loader's process would otherwise keep the locks of its worker, even a killed one."""
    for lock in _locks:
        lock.close()


@cache
def _watch_forks() -> None:
    os.register_at_fork(before=_count_fork, after_in_child=_drop_locks)
