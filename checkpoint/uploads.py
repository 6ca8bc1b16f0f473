"""A job's queue of states on their way to storage. It skips and retries, and never blocks.

Ranks skip independently, so one may find that another has passed over its step. It then moves to
that rank's step, or if it has lost that too, names one in the future for all to meet at.
"""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import Literal, NamedTuple

from msgspec.structs import replace

from .backlog import Backlog
from .errors import BehindError, CheckpointError, OvertakenError, VanishedError
from .memory.snapshots import SnapshotBuffer, SnapshotStore
from .store import finite
from .store.format import Name
from .write.client import Writer
from .write.saver import Save, Saved

FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 0.1, 5.0
VANISHED_SECONDS = 30.0


Kind = Literal["durable", "skipped", "failed", "damaged", "overtaken"]


class Notice(NamedTuple):
    kind: Kind
    step: int
    text: str
    seconds: float = 0.0
    nbytes: int = 0


class Staged(NamedTuple):
    request: Save
    slot: SnapshotBuffer

    @property
    def name(self) -> Name:
        return self.request.name


class Uploads:
    """`changed` guards this and the shelf. The slots of queued states are held."""

    def __init__(
        self,
        make_writer: Callable[[Callable[[bool], None]], Writer],
        shelf: SnapshotStore,
        changed: threading.Condition,
        notify: Callable[[Notice], None],
    ) -> None:
        self._writer = make_writer(self._watch)
        self._shelf = shelf
        self._changed = changed
        self._notify = notify
        self._waiting: list[Staged] = []
        self._active: Staged | None = None
        self._latest: Staged | None = None
        self._owed = False  # A durable state was passed over, and nothing queued stands for it.
        self._meet_at = 0
        self._lead = 2
        self._flushing = False
        self._pruning = False
        self._backlog = Backlog()
        self._told: Name | None = None
        self._vanished_at: float | None = None
        self._stored: Staged | None = None
        self.stopped: CheckpointError | None = None  # Why nothing more will be stored.
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="paft-upload", daemon=True)
        self._thread.start()

    @property
    def has_stored(self) -> bool:
        return self._stored is not None

    def add(self, staged: Staged, durable: bool) -> None:
        """Take note of a new snapshot, whose slot the caller has released."""
        with self._changed:
            if self._latest and self._latest.name[:2] != staged.name[:2]:
                self._meet_at = 0
            self._latest = staged
            self._owed |= durable
            if staged.request.step >= self._meet_at:
                self._pay()

    def evict(self) -> bool:
        """Free a slot by skipping the oldest waiting state, if a newer can stand for it."""
        with self._changed:
            if not self._waiting or self._waiting[0] is self._latest:
                return False
            self._skip(self._waiting.pop(0))
            self._owed |= not self._waiting
            self._pay()
            return True

    def flush(self, timeout: float) -> None:
        """Wait until all is stored, or until `timeout` has passed without progress."""
        with self._changed:
            self._flushing = True
            self._backlog.start_waiting(time.monotonic())
            self._changed.notify_all()
            try:
                self._pay()
                while (self._waiting or self._active or self._pruning) and not self.stopped:
                    if (left := self._backlog.patience_left(time.monotonic(), timeout)) <= 0:
                        break
                    self._changed.wait(left)
                    self._pay()
            finally:
                self._flushing = False
            if self.stopped is not None:
                raise self.stopped
            if self._waiting or self._active or self._owed:
                raise CheckpointError(
                    f"the checkpoint made no progress for {timeout:g} s: {self._backlog.cause}"
                )

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._writer.interrupt()
        self._thread.join(30)

    def _pay(self) -> None:
        latest = self._latest
        if not self._owed or latest is None or self.stopped is not None:
            return
        if any(latest is staged for staged in (self._stored, self._active, *self._waiting)):
            self._owed = False
        elif self._shelf.hold(latest.slot, latest.name):
            self._owed = False
            self._waiting.append(latest)
            self._changed.notify_all()

    def _skip(self, staged: Staged) -> None:
        staged.slot.release()
        step = staged.request.step
        text = f"storage is behind, so step {step} is skipped for a newer state"
        self._notify(Notice("skipped", step, text))

    def _run(self) -> None:
        try:
            self._writer.start()
            pause = FIRST_RETRY_SECONDS
            while staged := self._next():
                if self._upload(staged):
                    pause = FIRST_RETRY_SECONDS
                    continue
                self._pause(pause)
                self._watch(False)
                pause = min(2 * pause, LONGEST_RETRY_SECONDS)
        except BaseException as error:
            text = f"checkpoints have stopped, as their upload thread failed: {error!r}"
            self._stop(CheckpointError(text))
        finally:
            self._writer.stop()

    def _watch(self, progress: bool) -> None:
        now = time.monotonic()
        if progress:
            self._backlog.progressed(now)
        if self._latest is not None and (text := self._backlog.reminder(now)):
            self._notify(Notice("failed", self._latest.request.step, text))

    def _stop(self, error: CheckpointError) -> None:
        with self._changed:
            self.stopped = error
            self._changed.notify_all()
            step = self._latest.request.step if self._latest else 0
            kind: Kind = "overtaken" if isinstance(error, OvertakenError) else "failed"
            with contextlib.suppress(Exception):  # `stage` and `flush` raise it in any case.
                self._notify(Notice(kind, step, str(error)))

    def _pause(self, seconds: float) -> None:
        """Wait before a retry. A flush has a deadline, so it cuts the wait short."""
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._flushing, seconds)
            self._changed.wait_for(lambda: self._closed, FIRST_RETRY_SECONDS)

    def _next(self) -> Staged | None:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._closed or self.stopped)
            self._active = None if self._closed or self.stopped else self._waiting.pop(0)
            return self._active

    def _upload(self, staged: Staged) -> bool:
        """False if storage failed, so that the next try should wait."""
        step = staged.request.step
        started = time.monotonic()
        self._backlog.began(started)
        try:
            saved, anew = self._save(staged)
        except BehindError as error:
            self._backlog.failed(time.monotonic(), error)
            self._catch_up(staged, error.step)
            return True
        except OvertakenError as error:
            self._stop(error)
            return True
        except CheckpointError as error:
            self._failed(staged, error)
            return False
        self._backlog.stored(now := time.monotonic())
        self._notify(
            Notice("durable", step, f"step {step} is durable", now - started, saved.nbytes)
        )
        if saved.non_finite:
            self._notify(Notice("damaged", step, finite.describe(step, saved.non_finite)))
        with self._changed:
            staged.slot.release()
            self._stored, self._active, self._pruning = staged, None, True
            self._lead = max(2, self._lead // 2)
            if anew is not None:
                self._stop(anew)
        try:
            self._writer.prune()
        except CheckpointError as error:
            if not self._closed:
                self._notify(Notice("failed", step, f"old checkpoints were not removed: {error}"))
        with self._changed:
            self._pruning = False
            self._changed.notify_all()
        return True

    def _save(self, staged: Staged) -> tuple[Saved, OvertakenError | None]:
        """If the folder stays away, the state is still stored, but the job may not go on there."""
        final = self._flushing and staged is self._latest

        def save(stored: bool) -> Saved:
            lineage = replace(staged.request.lineage, stored=stored)
            request = replace(staged.request, lineage=lineage, final=final)
            return self._writer.save(request, staged.slot.buffer.fileno())

        vanished_at, self._vanished_at = self._vanished_at, None
        try:
            return save(self.has_stored or staged.request.lineage.stored), None
        except VanishedError as error:
            self._vanished_at = vanished_at or time.monotonic()
            if time.monotonic() - self._vanished_at < VANISHED_SECONDS:
                raise
            text = f"{error}. Step {staged.request.step} was stored there alone, and the job stops"
            return save(False), OvertakenError(text)

    def _failed(self, staged: Staged, error: CheckpointError) -> None:
        step = staged.request.step
        with self._changed:
            self._active = None
            self._waiting.insert(0, staged)
            self._backlog.failed(time.monotonic(), error)
            if not self._closed:
                if self._told != staged.name:
                    self._told = staged.name
                    text = f"step {step} is not stored yet, and will be retried: {error}"
                    self._notify(Notice("failed", step, text))
                while len(self._waiting) > 1:
                    self._skip(self._waiting.pop(0))
            self._changed.notify_all()

    def _catch_up(self, staged: Staged, step: int) -> None:
        """Another rank will store nothing before `step`."""
        with self._changed:
            self._active = None
            self._waiting.insert(0, staged)
            latest = self._latest or staged
            held = step in [other.request.step for other in (*self._waiting, latest)]
            if not held and step < latest.request.step:
                step = latest.request.step + self._lead
                self._lead *= 2
            while self._waiting and self._waiting[0].request.step < step:
                if self._flushing and self._waiting[0] is latest:
                    break  # No later state is coming, so the others will come back to this one.
                self._skip(self._waiting.pop(0))
            self._meet_at = step
            self._owed |= not self._waiting
            if held or self._flushing:
                self._pay()
            self._changed.notify_all()
        if not held:
            with contextlib.suppress(CheckpointError):  # Its next offer tells the others instead.
                self._writer.announce(staged.name._replace(step=step))
