"""The host-memory tier: one rank's staging buffers, in a folder that outlives the workers."""

import fcntl
import mmap
import os
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch

from ..errors import DamagedError
from ..store.codec import Bytes
from ..store.format import Branch, Name, seal, unseal
from ..store.retention import NO_HOLDS, Holds
from ..write.saver import Save
from .buffers import Buffer
from .folder import BLOCK_BYTES as BLOCK_BYTES
from .folder import SnapshotFolder, open_lock


class Snapshot(NamedTuple):
    request: Save
    digests: list[str]
    memory: torch.Tensor

    @classmethod
    def map(cls, header: bytes, file: BinaryIO) -> "Snapshot":
        request, expected = unseal(header, tuple[Save, list[str]])
        try:
            memory = mmap.mmap(file.fileno(), 0)  # The verifying threads fault it in.
        except (OSError, ValueError) as error:
            raise DamagedError(f"it cannot be mapped: {error}") from None
        return cls(request, expected, torch.frombuffer(memory, dtype=torch.uint8))


class SnapshotBuffer(Buffer):
    def __init__(self, index: int, folder: Path | None) -> None:
        super().__init__(folder and folder / str(index))
        self.index = index
        self.in_use = False
        self._lock_file = folder and open_lock(folder, index)

    def mend(self, folder: Path) -> None:
        """If its files were deleted, as systemd does at a logout, it gets new ones."""
        if self._lock_file and not os.fstat(self._lock_file.fileno()).st_nlink:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            deleted, self._lock_file = self._lock_file, open_lock(folder, self.index)
            deleted.close()
        if not self.shortage and not os.fstat(self.fileno()).st_nlink:
            self.shortage = f"{folder} was emptied"

    def acquire(self, mode: int) -> bool:
        try:
            if self._lock_file:
                fcntl.flock(self._lock_file, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        self.in_use = True
        return True

    def release(self) -> None:
        if self._lock_file:
            fcntl.flock(self._lock_file, fcntl.LOCK_UN)
        self.in_use = False

    def close(self) -> None:
        if self._lock_file:
            self._lock_file.close()
        super().close()


class SnapshotStore:
    """Without a folder the buffers are anonymous, and serve only to stage uploads.

    The newest `kept` snapshots are never overwritten, and nor are those that the launcher has
    pinned, because another host holds or fetches a copy of them.
    """

    def __init__(self, folder: Path | None, kept: int = 1) -> None:
        self.folder, self.kept = folder, kept
        self.files = folder and SnapshotFolder(folder)
        self._buffers: dict[int, SnapshotBuffer] = {}
        self._anonymous: dict[int, Name] = {}

    def names(self) -> dict[int, Name]:
        """The state in each buffer that has one."""
        return self.lasting() | self._anonymous

    def lasting(self) -> dict[int, Name]:
        """The snapshots that outlive this process."""
        return self.files.names() if self.files else {}

    def lagging(self) -> int:
        """How many pinned snapshots are not among the newest, and so take buffers of their own."""
        pinned = self._pinned()
        return len(pinned and pinned.difference(sorted(set(self.names().values()))[-self.kept :]))

    def buffer(self, index: int) -> SnapshotBuffer:
        if index not in self._buffers:
            if self.folder is not None:
                self.folder.mkdir(0o700, parents=True, exist_ok=True)
            self._buffers[index] = SnapshotBuffer(index, self.folder)
        return self._buffers[index]

    def opened(self) -> list[SnapshotBuffer]:
        return list(self._buffers.values())

    def take(
        self,
        count: int,
        branch: Branch,
        holds: Holds = NO_HOLDS,
        only: Callable[[Buffer], bool] | None = None,
    ) -> SnapshotBuffer | None:
        """Lock and empty one of `count` buffers, besides the newest snapshots and those held."""
        spared = self._spared(branch, holds)
        for index in (index for index in range(count) if index not in spared):
            if only and not (index in self._buffers and only(self._buffers[index])):
                continue
            buffer = self.buffer(index)
            if self.folder and not buffer.in_use and not buffer.is_being_made:
                buffer.mend(self.folder)
            if buffer.in_use or not buffer.acquire(fcntl.LOCK_EX):
                continue
            if index in self._spared(branch, holds):  # Another replica has just filled it.
                buffer.release()
                continue
            self._anonymous.pop(index, None)
            if self.files:
                self.files.withdraw(index)
            buffer.return_to_path()
            return buffer
        return None

    def hold(self, buffer: SnapshotBuffer, name: Name) -> bool:
        """Keep `name` in its buffer until that is released. False if it has already gone."""
        if not buffer.acquire(fcntl.LOCK_SH):
            return False
        if self.names().get(buffer.index) != name:
            buffer.release()
        return buffer.in_use

    def publish(self, buffer: SnapshotBuffer, request: Save, digests: list[str]) -> None:
        if self.files and not buffer.shortage:
            try:
                self.files.publish(buffer.index, request.name, seal((request, digests)))
                return
            except OSError as error:
                buffer.make_private(f"cannot write to {self.folder}: {error.strerror}")
        self._anonymous[buffer.index] = request.name

    def close(self) -> None:
        for buffer in self._buffers.values():
            buffer.close()
        self._buffers.clear()

    def _spared(self, branch: Branch, holds: Holds) -> set[int]:
        # What lies past the point where this branch began was not whole, or was rolled back.
        indices = {name: index for index, name in self.names().items()}
        history = sorted(
            (n for n in indices if n.branch == branch.name or n.step <= branch.parent_step),
            reverse=True,
        )
        pinned = self._pinned().intersection(indices)
        # An old pin takes the place of the snapshot before the newest.
        kept = 1 if pinned.difference(history[: self.kept]) else self.kept
        return {indices[name] for name in (*history[:kept], *holds.among(history), *pinned)}

    def _pinned(self) -> set[Name]:
        return self.files.pinned() if self.files else set()


def blocks(used: torch.Tensor) -> list[Bytes]:
    """The parts of a snapshot's bytes that have a checksum each."""
    array = used.numpy()
    return [array[start : start + BLOCK_BYTES] for start in range(0, len(array), BLOCK_BYTES)]
