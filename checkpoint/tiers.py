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
from typing import Any, Literal, NamedTuple

import msgspec

from . import catalog, objects, reader, snapshots
from .capture import Changes, flatten
from .errors import CheckpointError
from .fallback import borrowed_text, first_whole
from .format import Branch, Name
from .group import Group
from .retention import Retention
from .saver import Save, Settings
from .snapshots import Header, Shelf, Slot
from .staging import Stager
from .storage import Storage
from .uploads import Notice, Staged, Uploads
from .writer import Writer

__all__ = ["Branch", "Notice", "Restored", "Tiers"]

# One slot holds the snapshot, one is being filled and one is being uploaded. Small states get
# more, so that they queue through a short delay and are not skipped.
SLOTS, SMALL_SLOTS, SMALL_BYTES = 3, 8, 4 << 20
LISTING_SECONDS = 10.0

Source = Literal["memory", "storage", "resume_from"]


class Restored(NamedTuple):
    step: int
    branch: Branch
    source: Source
    meta: dict[str, Any]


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
        self._settings = Settings(rank, size, compress, Retention(keep, keep_every))
        self._group = Group(rank, size)
        self._gradients = gradients
        self._resume_from = resume_from
        self._notify = notify
        self._shelf = Shelf(memory_dir and Path(memory_dir) / f"rank-{rank}-of-{size}")
        self._stager = Stager()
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

    def restore(self, state: Mapping[str, object]) -> Restored | None:
        """Load the newest state that is complete anywhere. All ranks call it together."""
        objects.check_state(state)
        self.wait_copied()
        group, storage = self._group, self._storage
        held = group.gather(list(self._shelf.snapshots().values()), list[Name])
        in_memory = set(held[0]).intersection(*held)
        stored, serial = self._stored(max(in_memory, default=None))
        self._serial = max([serial, *(name.serial for names in held for name in names)])

        found: list[tuple[Name, Source]] = [(name, "memory") for name in in_memory]
        found += [(name, "storage") for name in stored]
        found.sort(key=lambda item: (item[0], item[1] == "memory"), reverse=True)
        if not found and self._resume_from is not None:
            storage = Storage(self._resume_from, self._options)
            names = group.from_first(partial(catalog.names, storage), list[Name])
            found = [(name, "resume_from") for name in catalog.candidates(storage, names, None)]
        if not found:
            if partial_steps := [name.step for names in held for name in names]:
                text = "no snapshot is complete on all ranks and none is stored; starting anew"
                self._notify(Notice("damaged", max(partial_steps), text))
            return None

        with contextlib.ExitStack() as locks:

            def read(name: Name, source: Source) -> reader.Ready:
                if source == "memory" or storage is None:
                    return self._shelf.prepare(name, state, self._gradients, locks)
                return reader.prepare(storage, name, state, group.rank, group.size, self._gradients)

            candidates = [
                (
                    name,
                    "host memory" if source == "memory" else str(storage),
                    partial(group.together, partial(read, name, source)),
                )
                for name, source in found
            ]
            index, ready = first_whole(
                candidates, lambda step, text: self._notify(Notice("damaged", step, text))
            )
            group.together(ready.apply)
        name, source = found[index]
        if ready.borrowed:
            self._notify(Notice("skipped", name.step, borrowed_text(ready.borrowed)))
        return Restored(name.step, ready.branch, source, ready.meta)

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
        self._start_uploads()
        captured = flatten(state, gradients=self._gradients)
        nbytes = captured.layout.addresses()[-1]
        device = next((tensor.device for tensor in captured.tensors if tensor.is_cuda), None)
        with contextlib.suppress(OSError), self._changed:  # `stage` reports what fails here.
            for index in range(2 if self._shelf.folder or self._uploads else 0):
                buffer = self._shelf.slot(index).buffer
                if not buffer.ready(0, None):  # One that has been used may be uploading.
                    self._stager.then(partial(buffer.reserve, nbytes, device))

    def stage(
        self, step: int, state: Mapping[str, object], *, durable: bool, meta: dict[str, Any]
    ) -> bool:
        """Begin to copy `state`. False if it had nowhere to go, or no room; the latter is notified.

        The copy holds the next `optimizer.step()`, and counts for nothing until `confirm`.
        """
        if self._branch is None:
            raise CheckpointError("stage() needs a branch; call begin() first")
        durable = durable and self._url is not None
        if not durable and self._shelf.folder is None:
            return False
        captured = flatten(state, gradients=self._gradients)
        meta = msgspec.json.decode(msgspec.json.encode(meta))  # A copy, and known to be storable.
        if durable:
            self._start_uploads()
        self.discard(step)
        slot = None
        try:
            small = captured.layout.addresses()[-1] <= SMALL_BYTES
            slot = self._take(SMALL_SLOTS if small else SLOTS, self._branch, durable)
            copied = self._stager.start(captured, slot.buffer, [Changes.AT_STEP, Changes.FROZEN])
        except (CheckpointError, OSError) as error:
            self._lose(step, slot, durable, error)
            return False

        def checksum() -> list[str]:
            seconds, started = copied.result(), time.thread_time()
            kept = self._shelf.folder is not None
            digests = snapshots.digests(slot.buffer.memory, captured.layout) if kept else []
            self.copy_seconds = seconds + time.thread_time() - started
            return digests

        staged = Staged(Save(self._branch, step, meta, captured.layout), slot)
        self._pending[step] = _Pending(staged, durable, self._stager.then(checksum))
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
        """Wait until the newest confirmed durable state, or a later one, is durable."""
        self.wait_copied()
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

    def _stored(self, snapshot: Name | None) -> tuple[list[Name], int]:
        """The checkpoints at the URL, and its latest serial. A snapshot can do without them."""
        storage = self._storage
        if storage is None:
            return [], 0

        def look() -> tuple[list[Name], int]:
            names = catalog.names(storage)
            return names, catalog.latest_serial(storage, names)

        try:
            action = look if snapshot is None else partial(storage.within, LISTING_SECONDS, look)
            return self._group.from_first(action, tuple[list[Name], int])
        except CheckpointError as error:
            if snapshot is None:
                raise
            self._notify(Notice("failed", snapshot.step, f"{error}; using host memory alone"))
            return [], 0

    def _start_uploads(self) -> None:
        if self._uploads is None and self._storage is not None:
            writer = Writer(self._storage, self._settings)
            self._uploads = Uploads(writer, self._shelf, self._changed, self._notify)

    def _take(self, count: int, branch: Branch, durable: bool) -> Slot:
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
            header = Header(request.branch, request.meta, request.layout, pending.digests.result())
            with self._changed:
                self._shelf.publish(slot, pending.staged.name, header)
                slot.release()
                if self._uploads is not None:
                    self._uploads.add(pending.staged, pending.durable)
        except (CheckpointError, OSError) as error:
            self._lose(request.step, slot, pending.durable, error)
            return
        if slot.buffer.shortage and not self._told_shortage:
            self._told_shortage = True
            text = f"rollbacks may have to use storage: {slot.buffer.shortage}"
            self._notify(Notice("failed", request.step, text))
        self._last_failure = ""
        if pending.durable:
            self._unstaged = None

    def _lose(self, step: int, slot: Slot | None, durable: bool, cause: Exception) -> None:
        if slot is not None:
            slot.release()
        error = CheckpointError(f"step {step} was not saved: {cause}")
        if durable:
            self._unstaged = error
        if durable or str(cause) != self._last_failure:  # Snapshots may be tried at every step.
            self._notify(Notice("failed", step, str(error)))
        self._last_failure = str(cause)
