"""A job's snapshots in host memory, and behind them its checkpoints in any fsspec storage.

`stage` copies a state into a buffer, and `confirm` makes that the snapshot and queues it if it is
to be stored. The upload thread of `engine/core.py` then hands the buffer to the writer process of
`service.py`, where `write/saver.py` stores its chunks and publishes the manifest.
"""

import contextlib
import os
from collections import deque
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from .engine.core import Engine, Notice, Notify, Staged, UploadQueue
from .engine.newest_state import NewestState
from .engine.restore import Fork, Restore, Restored
from .engine.shared_writing import SharedWriting, Writers
from .errors import CheckpointError, not_saved
from .group import ReplicaRanks
from .memory import copying, staging
from .memory.elsewhere import Elsewhere
from .memory.folder import rank_folder
from .memory.snapshots import SnapshotBuffer, SnapshotStore
from .memory.staging import Stager
from .state import objects
from .state.capture import Captured, Changes, flatten
from .store.format import Branch, Name
from .store.lineage import Lineage
from .store.retention import NO_HOLDS, Holds, Retention
from .store.storage import Storage
from .write.saver import Save, WriterSettings

__all__ = ["Branch", "Holds", "JobCheckpointer", "Name", "Notice", "Restored", "Writers"]

# One buffer holds the snapshot, one is being filled and one is being uploaded. Small states get
# more, so that they queue through a short delay and are not skipped.
BUFFERS, SMALL_BUFFERS = 3, 8


class JobCheckpointer:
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
        notify: Notify,
        life: int = 0,
    ) -> None:
        self._url = url if url is None else os.fspath(url)
        self._open = partial(Storage, options=storage_options)
        self._resume_from = None if resume_from is None else partial(self._open, resume_from)
        self._settings = WriterSettings(rank, size, compress, Retention(keep, keep_every), life)
        folder = memory_dir and rank_folder(Path(memory_dir), rank, size)
        self._gradients = gradients
        # Ranks publish at their own pace, so each also keeps the snapshot before its newest.
        self._has_peers = size > 1 and folder is not None
        self._snapshots = SnapshotStore(folder, kept=2 if self._has_peers else 1)
        self._queue = UploadQueue(notify)
        # A job looks for writes to parameters itself too, so the copy need not linger.
        self._stager = Stager(linger=False, checksums=folder is not None)
        self._sharing = SharedWriting(self._queue)
        self._policy = NewestState(self._queue, self._snapshots, self._sharing)
        parts = self._policy, self._queue, self._snapshots, self._stager
        self._engine = Engine(*parts, gradients=gradients)
        self._pending: dict[int, tuple[Staged, bool]] = {}  # By step, with whether it is durable.
        # What has been confirmed or discarded, and waits for its copy and checksum to end.
        self._settled: deque[tuple[Staged, Callable[[], None]]] = deque()
        self._branch: Branch | None = None
        self._serial, self._lineage = 0, Lineage()
        self._unstaged: CheckpointError | None = None  # Why the last durable state was lost.
        self._told_loss, self._told_shortage = "", False
        self.nbytes = 0  # Of the state, when it was last prepared or staged.

    @cached_property
    def _storage(self) -> Storage | None:
        return None if self._url is None else self._open(self._url)

    @property
    def copy_seconds(self) -> float:
        """The wall time of the last copy in the background, without its buffer or checksum."""
        return self._stager.copy_seconds

    @property
    def unstaged(self) -> bool:
        """Whether the last state that was to be stored could not even be copied."""
        return self._unstaged is not None

    def probe(self) -> None:
        """Raise `CheckpointError`, with the cause, if the URL cannot be written."""
        if self._storage is not None:
            self._storage.probe()

    def restore(
        self,
        state: Mapping[str, object],
        *,
        rollback: bool = False,
        allows: Callable[[Name], bool] = lambda _: True,
        for_new_run: Fork | None = None,
        elsewhere: Elsewhere | None = None,
    ) -> Restored | None:
        """Load the newest allowed state that is complete anywhere. All ranks call it together.

        `rollback` says that `probe` has made the folder before, so that it must be there.
        """
        objects.check_state(state)
        restore = self._restore(
            state, allows=allows, rollback=rollback, for_new_run=for_new_run, elsewhere=elsewhere
        )
        restored = restore.run()
        self._serial, self._lineage = restore.serial, restore.lineage
        return restored

    def kept(self, allows: Callable[[Name], bool], *, rollback: bool) -> list[int]:
        """The steps that `restore` could choose from. All ranks call it together."""
        return self._restore({}, allows=allows, rollback=rollback).steps()

    def latest_serial(self) -> int:
        """The highest branch serial that `restore` saw in memory or at the URL."""
        return self._serial

    def begin(self, branch: Branch) -> None:
        """Set the branch that later saves belong to. The writer claims it in storage."""
        if Name.parse(str(Name.of(branch, 0))) is None:
            raise CheckpointError(f"a branch's name takes 1 to 64 of A-Za-z0-9_-; got {branch}")
        self._branch = branch

    def share(self, writers: Writers) -> None:
        """Say which replicas write now. One that has become the first stores what it holds."""
        self._sharing.share(writers)

    def prepare(self, state: Mapping[str, object], *, saves: int | None = None) -> None:
        """Start the writer and make buffers, in the background. It may be repeated.

        `saves` is the most states that will be staged, if that is known: no more buffers are made.
        """
        captured = flatten(state, gradients=self._gradients)
        self.nbytes = captured.nbytes
        needed = self._snapshots.kept + 1
        with contextlib.suppress(Exception):  # `stage` reports what fails here.
            if self._storage is not None:
                self._engine.start(self._storage, self._settings)
            if self._storage or self._snapshots.folder:
                self._engine.make_buffers(captured, needed if saves is None else min(saves, needed))

    def check(self) -> None:
        """Raise if no more checkpoints will be stored. It costs nothing.

        The error is an `OvertakenError` if the directory is not this run's.
        """
        self._queue.check()

    def stage(
        self,
        step: int,
        state: Mapping[str, object],
        *,
        durable: bool,
        meta: dict[str, Any],
        holds: Holds = NO_HOLDS,
        optional: bool = False,
    ) -> bool:
        """Begin to copy `state`. False if it had nowhere to go, or no room; the latter is notified.

        The copy holds the next `optimizer.step()`, and counts for nothing until `confirm`.
        An `optional` one is left out if no buffer is free. A large one of a single rank is also
        left out while the last copy runs, or until a buffer has been made for it.
        It raises what `check` does. `holds` are kept in storage, or without that in memory.
        """
        self.check()
        if self._branch is None:
            raise CheckpointError("stage() needs a branch; call begin() first")
        engine, durable = self._engine, durable and self._url is not None
        if not durable and self._snapshots.folder is None:
            return False
        captured, request = engine.capture(step, state)
        meta = msgspec.json.decode(msgspec.json.encode(meta))  # A copy, and known to be storable.
        stored, writers = self._policy.last_stored is not None, self._sharing.writers
        lineage = replace(self._lineage, stored=True) if stored else self._lineage
        request = replace(request, branch=self._branch, meta=meta, lineage=lineage, holds=holds)
        if durable:
            request = replace(request, writers=writers.lives or (writers.own,))
            self.nbytes = captured.nbytes
        self.discard(step)
        buffer = None
        try:
            if durable and self._storage is not None:
                engine.start(self._storage, self._settings)
            holds = NO_HOLDS if self._url else holds
            if (buffer := self._take(captured, request, holds, durable, optional)) is None:
                return False
            staged = engine.copy(captured, request, buffer, [Changes.AT_STEP, Changes.FROZEN])
        except (CheckpointError, OSError, MemoryError, RuntimeError) as error:
            self._lose(step, buffer, durable, error)
            return False
        self._pending[step] = staged, durable
        return True

    def confirm(self, step: int, meta: Mapping[str, Any] | None = None) -> None:
        """Make a staged state the snapshot once it has its checksum, and store it if it is durable.

        `meta` adds what was learnt after `stage`, as values that JSON holds.
        """
        if pending := self._pending.pop(step, None):
            staged, durable = pending
            staged.request = replace(staged.request, meta={**staged.request.meta, **(meta or {})})
            if self._has_peers:
                # Once the step commits, all ranks hold the snapshot before this one. Each keeps
                # that while it fills its next buffer, so a kill always leaves one that all hold.
                self.wait_published()
            self._settle(staged, partial(self._publish, staged, durable))
            if self._has_peers and self._snapshots.lagging():
                self.wait_published()  # The one before may be the next to be overwritten.

    def discard(self, step: int) -> None:
        if pending := self._pending.pop(step, None):
            self._settle(pending[0], pending[0].buffer.release)

    def wait_copied(self) -> None:
        """Wait until the live tensors may be written. On a GPU, only the current stream waits."""
        self._stager.hold()

    def wait_published(self) -> None:
        """Wait until the confirmed snapshots count, and their checkpoints are queued."""
        with self._queue.changed:
            settled = list(self._settled)
        for staged, _ in settled:
            copying.wait_for(staged.digests)
        self._finish_settled()

    def flush(self, timeout: float) -> None:
        """Wait until the newest confirmed durable state, or a later one, is durable.

        It fails after `timeout` without progress, or of tries that all fail.
        """
        self.wait_published()
        self.check()
        if self._sharing.writers.helps:  # While it waited, it would not hear of a lost publisher.
            return
        stored = self._policy.flush(timeout)
        self.check()
        if self._unstaged is not None:  # Only now, so that the states before it are stored.
            raise self._unstaged
        if not stored:
            cause = self._policy.backlog.cause
            raise CheckpointError(f"the checkpoint made no progress for {timeout:g} s: {cause}")

    def close(self) -> None:
        self._engine.close()

    def _take(
        self, captured: Captured, request: Save, holds: Holds, durable: bool, optional: bool
    ) -> SnapshotBuffer | None:
        """A buffer for the state. Only an `optional` one may get none."""
        engine, small = self._engine, captured.nbytes <= staging.SMALL_BYTES
        count = (SMALL_BUFFERS if small else BUFFERS) + self._snapshots.kept - 1 + len(holds.steps)
        count += self._snapshots.lagging()
        if not small:
            # Ranks that left out different steps would have no snapshot in common.
            leaves_out = optional and not self._has_peers
            if leaves_out and self._stager.copying:
                return None
            if buffer := engine.take_ready(captured, count, request.branch, holds):
                return buffer
            if leaves_out:
                engine.make_buffers(captured, 2, one_more_of=count)
                return None
        if buffer := engine.take(count, request.branch, holds, make_room=False):
            return buffer
        while True:
            self.wait_published()  # That frees the buffer of an older snapshot.
            buffer = engine.take(count, request.branch, holds, make_room=not optional)
            if buffer or optional:
                return buffer
            # An unconfirmed state gives way, but a checkpoint only to another checkpoint.
            steps = [step for step, (_, due) in self._pending.items() if durable or not due]
            if not steps:
                raise CheckpointError("every staging buffer is in use")
            self.discard(min(steps))

    def _settle(self, staged: Staged, finish: Callable[[], None]) -> None:
        """Call `finish` once the state is in its buffer and has its checksum: now, if it has."""
        with self._queue.changed:
            self._settled.append((staged, finish))
        if staged.request.layout.addresses[-1] <= staging.SMALL_BYTES:
            copying.wait_for(staged.digests)
        staged.digests.add_done_callback(self._finish_settled)

    def _finish_settled(self, *_: object) -> None:
        with self._queue.changed:
            while self._settled and self._settled[0][0].digests.done():
                self._settled.popleft()[1]()

    def _publish(self, staged: Staged, durable: bool) -> None:
        """Make a copied state the snapshot, and queue it if a checkpoint is due."""
        step, buffer = staged.request.step, staged.buffer
        try:
            self._snapshots.publish(buffer, staged.request, staged.digests.result())
            buffer.release()
            self._policy.add(staged, durable)
        except BaseException as error:  # It may run on the checksum's thread.
            self._lose(step, buffer, durable, error)
            return
        self._told_loss = ""
        if durable:
            self._unstaged = None
        if buffer.shortage and not self._told_shortage:
            self._told_shortage = True
            text = f"rollbacks may have to use storage: {buffer.shortage}"
            self._queue.notify(Notice("failed", step, text))

    def _lose(
        self, step: int, buffer: SnapshotBuffer | None, durable: bool, failure: BaseException
    ) -> None:
        error = not_saved(step, failure)
        if durable:
            self._unstaged = error
        if buffer is not None:
            buffer.release()
        if durable or repr(failure) != self._told_loss:  # Snapshots may be tried at every step.
            self._queue.notify(Notice("failed", step, str(error)))
        self._told_loss = repr(failure)

    def _restore(self, state: Mapping[str, object], **options: Any) -> Restore:
        self.wait_copied()
        self.wait_published()
        ranks, notify = ReplicaRanks(self._settings.rank, self._settings.size), self._queue.notify
        storage = ranks.together(lambda: self._storage)
        options |= {"snapshots": self._snapshots, "resume_from": self._resume_from}
        return Restore(state, ranks, storage, notify, notify, self._gradients, **options)
