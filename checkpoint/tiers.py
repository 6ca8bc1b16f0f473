"""A job's checkpoints: snapshots in host memory, and behind them any fsspec storage."""

import contextlib
import dataclasses
import os
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import msgspec

from .errors import CheckpointError, cause_of
from .group import ReplicaRanks
from .memory import snapshots
from .memory.snapshots import Header, SnapshotBuffer, SnapshotStore
from .memory.staging import Stager
from .recovery import Recovery, Restored
from .state import objects
from .state.capture import Captured, Changes, flatten
from .state.weights import Weights
from .store.format import Branch, Name
from .store.lineage import Lineage
from .store.retention import Retention
from .store.storage import Storage
from .uploads import Notice, Staged, Uploads
from .write.client import Writer
from .write.saver import Save, WriterSettings

__all__ = ["Branch", "Notice", "Restored", "Tiers"]

# One slot holds the snapshot, one is being filled and one is being uploaded. Small states get
# more, so that they queue through a short delay and are not skipped.
SLOTS, SMALL_SLOTS, SMALL_BYTES = 3, 8, 4 << 20


@dataclasses.dataclass
class _Pending:
    staged: Staged
    durable: bool
    digests: Future[list[str]]


class Tiers:
    """Making one costs nothing. `notify` is also called from background threads."""

    def __init__(
        self,
        url: str | None,
        *,
        memory_dir: Path | None,
        rank: int,
        size: int,
        keep: int | None,
        keep_every: int | None,
        storage_options: Mapping[str, Any] | None,
        compress: bool,
        gradients: bool,
        resume_from: str | None,
        notify: Callable[[Notice], None],
    ) -> None:
        self.copy_seconds = 0.0  # of CPU, that the last stage took in the background
        self._url = url if url is None else os.fspath(url)
        self._options = storage_options
        self._settings = WriterSettings(rank, size, compress, Retention(keep, keep_every))
        self._group = ReplicaRanks(rank, size)
        self._gradients = gradients
        self._resume_from = resume_from
        self._notify = notify
        self._shelf = SnapshotStore(memory_dir and Path(memory_dir) / f"rank-{rank}-of-{size}")
        self._stager = Stager(linger=False)  # A job looks for writes to parameters itself too.
        self._weights = Weights()
        self._lineage = Lineage()
        self._changed = threading.Condition()
        self._uploads: Uploads | None = None
        self._pending: dict[int, _Pending] = {}
        self._branch: Branch | None = None
        self._serial = 0
        self._unstaged: CheckpointError | None = None
        self._last_failure = ""
        self._told_shortage = False

    @cached_property
    def _storage(self) -> Storage | None:
        return None if self._url is None else Storage(self._url, self._options)

    def probe(self) -> None:
        """Raise `CheckpointError`, with the cause, if the URL cannot be written."""
        if self._storage is not None:
            self._storage.probe()

    def restore(self, state: Mapping[str, object], *, rollback: bool = False) -> Restored | None:
        """Load the newest state that is complete anywhere. All ranks call it together.

        `rollback` says that `probe` has made the folder before, so that it must be there.
        """
        objects.check_state(state)
        self.wait_copied()
        other = self._resume_from
        recovery = Recovery(
            self._group.together(lambda: self._storage),
            None if other is None else partial(Storage, other, self._options),
            self._shelf,
            self._group,
            self._gradients,
            self._notify,
        )
        restored = recovery.restore(state, rollback)
        self._serial, self._lineage = recovery.serial, recovery.lineage
        return restored

    def latest_serial(self) -> int:
        """The highest branch serial that `restore` saw in memory or at the URL."""
        return self._serial

    def begin(self, branch: Branch) -> None:
        """Set the branch that later saves belong to. The writer claims it in storage."""
        if Name.parse(str(Name.of(branch, 0))) is None:
            raise CheckpointError(f"a branch's name takes 1 to 64 of A-Za-z0-9_-; got {branch}")
        self._branch = branch

    def prepare(self, state: Mapping[str, object]) -> None:
        """Start the writer and fault in two buffers, in the background."""
        captured = flatten(state, gradients=self._gradients)
        nbytes = captured.layout.addresses()[-1]
        device = next((tensor.device for tensor in captured.tensors if tensor.is_cuda), None)
        with contextlib.suppress(Exception), self._changed:  # `stage` reports what fails here.
            self._start_uploads()
            for index in range(2 if self._shelf.folder or self._uploads else 0):
                buffer = self._shelf.slot(index).buffer
                if not buffer.ready(0, None):  # One that has been used may be uploading.
                    self._stager.then(partial(buffer.reserve, nbytes, device))

    @property
    def unstaged(self) -> bool:
        """Whether the last state that was to be stored could not even be copied."""
        return self._unstaged is not None

    def check(self) -> None:
        """Raise if no more checkpoints will be stored. It costs nothing.

        The error is an `OvertakenError` if the directory is not this run's.
        """
        if self._uploads is not None and self._uploads.stopped is not None:
            raise self._uploads.stopped

    def stage(
        self, step: int, state: Mapping[str, object], *, durable: bool, meta: dict[str, Any]
    ) -> bool:
        """Begin to copy `state`. False if it had nowhere to go, or no room; the latter is notified.

        The copy holds the next `optimizer.step()`, and counts for nothing until `confirm`.
        It raises what `check` does.
        """
        self.check()
        if self._branch is None:
            raise CheckpointError("stage() needs a branch; call begin() first")
        durable = durable and self._url is not None
        if not durable and self._shelf.folder is None:
            return False
        captured = flatten(state, gradients=self._gradients)
        meta = msgspec.json.decode(msgspec.json.encode(meta))  # A copy, and known to be storable.
        roles = self._weights.roles(state, captured) if self._url is not None else {}
        if self._uploads is not None and self._uploads.has_stored:
            self._lineage = msgspec.structs.replace(self._lineage, stored=True)
        request = Save(self._branch, step, meta, captured.layout, roles, self._lineage)
        self.discard(step)
        slot = None
        try:
            if durable:
                self._start_uploads()
            small = captured.layout.addresses()[-1] <= SMALL_BYTES
            slot = self._take(SMALL_SLOTS if small else SLOTS, self._branch, durable)
            digests = self._copy(captured, slot)
        except (CheckpointError, OSError, MemoryError, RuntimeError) as error:
            self.wait_copied()
            self._lose(step, slot, durable, error)
            return False
        self._pending[step] = _Pending(Staged(request, slot), durable, digests)
        return True

    def confirm(self, step: int) -> None:
        """Make a staged state the snapshot once it is copied, and store it if it is durable."""
        if pending := self._pending.pop(step, None):
            self._stager.then(partial(self._publish, pending))

    def discard(self, step: int) -> None:
        if pending := self._pending.pop(step, None):
            self._stager.then(pending.staged.slot.release)

    def wait_copied(self) -> None:
        """Wait until copies have ended and confirmed snapshots are published."""
        self._stager.drain()

    def flush(self, timeout: float) -> None:
        """Wait until the newest confirmed durable state, or a later one, is durable.

        It fails after `timeout` without progress, or of tries that all fail.
        """
        self.wait_copied()
        self.check()
        if self._unstaged is not None:
            raise self._unstaged
        if self._uploads is not None:
            self._uploads.flush(timeout)

    def close(self) -> None:
        """End the writer, without waiting for storage. Snapshots stay in `memory_dir`."""
        self._stager.close()
        if self._uploads is not None:
            self._uploads.close()
        self._shelf.close()

    def _start_uploads(self) -> None:
        if self._uploads is None and self._storage is not None:
            writer = partial(Writer, self._storage, self._settings)
            self._uploads = Uploads(writer, self._shelf, self._changed, self._notify)

    def _copy(self, captured: Captured, slot: SnapshotBuffer) -> "Future[list[str]]":
        """Start the copy. The future gives the snapshot's digests."""
        copied = self._stager.start(captured, slot.buffer, [Changes.AT_STEP, Changes.FROZEN])

        def checksum() -> list[str]:
            seconds, started = copied.result(), time.thread_time()
            kept = self._shelf.folder is not None
            digests = snapshots.digests(slot.buffer.memory, captured.layout) if kept else []
            self.copy_seconds = seconds + time.thread_time() - started
            return digests

        return self._stager.then(checksum)

    def _take(self, count: int, branch: Branch, durable: bool) -> SnapshotBuffer:
        self.wait_copied()  # The last copy has all but ended, and its slot's fate must be known.
        with self._changed:
            while (slot := self._shelf.take(count, branch)) is None:
                if self._uploads is not None and self._uploads.evict():
                    continue
                spare = [step for step, old in self._pending.items() if durable or not old.durable]
                if not spare:
                    raise CheckpointError("every staging buffer is in use")
                self._pending.pop(min(spare)).staged.slot.release()
            return slot

    def _publish(self, pending: _Pending) -> None:
        request, slot = pending.staged
        try:
            digests = pending.digests.result()
            header = Header(request.branch, request.meta, request.layout, digests, request.lineage)
            with self._changed:
                self._shelf.publish(slot, pending.staged.name, header)
                slot.release()
                if self._uploads is not None:
                    self._uploads.add(pending.staged, pending.durable)
        except BaseException as error:  # Nobody reads this task's future.
            self._lose(request.step, slot, pending.durable, error)
            return
        self._last_failure = ""
        if pending.durable:
            self._unstaged = None
        if slot.buffer.shortage and not self._told_shortage:
            self._told_shortage = True
            text = f"rollbacks may have to use storage: {slot.buffer.shortage}"
            self._notify(Notice("failed", request.step, text))

    def _lose(
        self, step: int, slot: SnapshotBuffer | None, durable: bool, failure: BaseException
    ) -> None:
        cause = cause_of(failure)
        error = CheckpointError(f"step {step} was not saved: {cause}")
        if durable:
            self._unstaged = error
        if slot is not None:
            slot.release()
        if durable or cause != self._last_failure:  # Snapshots may be tried at every step.
            self._notify(Notice("failed", step, str(error)))
        self._last_failure = cause
