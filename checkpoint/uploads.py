"""A job's queue of states on their way to storage. It skips and retries, and never blocks.

Ranks skip independently, so one may find that another has passed over its step. It then moves to
that rank's step, or if it has lost that too, names one in the future for all to meet at.
"""

import threading
import time
from collections.abc import Callable
from typing import Literal, NamedTuple

import msgspec

from .errors import BehindError, CheckpointError, OvertakenError
from .format import Name
from .saver import Save
from .snapshots import Shelf, Slot
from .writer import Writer

FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 0.1, 5.0


class Notice(NamedTuple):
    kind: Literal["durable", "skipped", "failed", "damaged", "overtaken"]
    step: int
    text: str
    seconds: float = 0.0
    nbytes: int = 0


class Staged(NamedTuple):
    request: Save
    slot: Slot

    @property
    def name(self) -> Name:
        return Name.of(self.request.branch, self.request.step)


class Uploads:
    """`changed` guards this and the shelf. The slots of queued states are held."""

    def __init__(
        self,
        writer: Writer,
        shelf: Shelf,
        changed: threading.Condition,
        notify: Callable[[Notice], None],
    ) -> None:
        self._writer = writer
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
        self._failure: tuple[Name, CheckpointError] | None = None
        self._overtaken: OvertakenError | None = None
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="paft-upload", daemon=True)
        self._thread.start()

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
        def settled() -> bool:
            self._pay()
            return not self._waiting and self._active is None

        with self._changed:
            self._flushing = True
            self._changed.notify_all()
            try:
                done = self._changed.wait_for(settled, timeout)
            finally:
                self._flushing = False
            if self._overtaken is not None:
                raise self._overtaken
            if not done or self._owed:
                cause = self._failure[1] if self._failure else "storage or a rank is still busy"
                raise CheckpointError(f"no checkpoint became durable in {timeout:g} s: {cause}")

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._writer.interrupt()
        self._thread.join(30)

    def _pay(self) -> None:
        latest = self._latest
        if not self._owed or latest is None or self._overtaken is not None:
            return
        queued = latest is self._active or any(latest is staged for staged in self._waiting)
        if queued:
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
        except OSError:
            self._writer.stop()  # The first upload tries again, and reports the cause.
        pause = FIRST_RETRY_SECONDS
        while staged := self._next():
            if self._upload(staged):
                pause = FIRST_RETRY_SECONDS
                continue
            self._pause(pause)
            pause = min(2 * pause, LONGEST_RETRY_SECONDS)
        self._writer.stop()

    def _pause(self, seconds: float) -> None:
        """Wait before a retry. A flush has a deadline, so it cuts the wait short."""
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._flushing, seconds)
            self._changed.wait_for(lambda: self._closed, FIRST_RETRY_SECONDS)

    def _next(self) -> Staged | None:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._closed)
            self._active = None if self._closed else self._waiting.pop(0)
            return self._active

    def _upload(self, staged: Staged) -> bool:
        """False if storage failed, so that the next try should wait."""
        step = staged.request.step
        final = self._flushing and staged is self._latest
        request = msgspec.structs.replace(staged.request, final=final)
        started = time.monotonic()
        try:
            nbytes = self._writer.save(request, staged.slot.buffer.fileno())
        except BehindError as error:
            self._catch_up(staged, error.step)
            return True
        except CheckpointError as error:
            self._failed(staged, error)
            return False
        with self._changed:
            staged.slot.release()
            self._failure, self._lead = None, max(2, self._lead // 2)
        seconds = time.monotonic() - started
        self._notify(Notice("durable", step, f"step {step} is durable", seconds, nbytes))
        try:
            self._writer.prune()
        except CheckpointError as error:
            if not self._closed:
                self._notify(Notice("failed", step, f"old checkpoints were not removed: {error}"))
        with self._changed:
            self._active = None
            self._changed.notify_all()
        return True

    def _failed(self, staged: Staged, error: CheckpointError) -> None:
        step = staged.request.step
        with self._changed:
            self._active = None
            self._waiting.insert(0, staged)
            if isinstance(error, OvertakenError):
                self._overtaken = error
                while self._waiting:
                    self._waiting.pop().slot.release()
                self._notify(Notice("overtaken", step, str(error)))
            elif not self._closed:
                if self._failure is None or self._failure[0] != staged.name:
                    text = f"step {step} is not stored yet, and will be retried: {error}"
                    self._notify(Notice("failed", step, text))
                self._failure = staged.name, error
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
            try:
                self._writer.announce(staged.name._replace(step=step))
            except CheckpointError as error:
                self._failure = staged.name, error  # Its next offer tells the others instead.
