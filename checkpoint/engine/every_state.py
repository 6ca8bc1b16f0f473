"""The policy of a `Checkpointer`: each state is tried once, in order, and a future tells the end.

The caller waits while the buffers are full, and the ranks choose their branch themselves.
"""

import contextlib
import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial

import torch.distributed as dist
from msgspec.structs import replace

from .. import timing
from ..errors import CheckpointError, OvertakenError, VanishedError, not_saved
from ..group import AbsentError, RollCall
from ..memory.snapshots import SnapshotBuffer
from ..store.format import Name
from ..store.lineage import Branches, Lineage, Position
from ..store.retention import Retention
from ..store.storage import Storage
from ..write.client import Writer
from ..write.saver import WriterSettings
from .core import NO_BRANCH, Engine, Notice, Staged

BUFFERS = 2  # The second gets no pages unless storage falls behind.
ALONE = "rank-0-alone"

logger = logging.getLogger("paft.checkpoint")


class Outcome(Future[None]):
    """Notes whether its result was asked for, so that an error is raised once and never lost."""

    def __init__(self, engine: "EveryState") -> None:
        super().__init__()
        self._engine = engine
        self.seen = False
        self.set_running_or_notify_cancel()

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        with contextlib.nullcontext() if self.done() else self._engine.caller_waits():
            error = super().exception(timeout)
        self.seen = True
        return error


class EveryState(Engine[Callable[[], None]]):
    def __init__(self, storage: Storage, settings: WriterSettings, *, gradients: bool) -> None:
        super().__init__(None, _log, gradients=gradients, linger=True)
        self.begun = self.last_failed = False
        self._storage, self._settings = storage, settings
        self._branches = Branches(storage)
        self._roll: RollCall | None = None  # None for a single rank.
        self._failed: list[Outcome] = []
        self._absent: AbsentError | None = None
        self._waited = 0.0  # By the caller, before the wait that began at `_waits_since`.
        self._waits_since: float | None = None

    def begin(self, owner: object, ranks: "dist.ProcessGroup | None") -> None:
        """Start saving. Saves are finished even if `owner` is dropped or the script ends."""
        if ranks is not None:
            self._settings = replace(self._settings, rank=ranks.rank(), size=ranks.size())
        self.start(self._storage, self._settings)
        self._roll = None if ranks is None else RollCall(ranks, "save")
        self.begun = True
        weakref.finalize(owner, self._end).atexit = False
        # Unlike `atexit`, this runs in a child of multiprocessing too, and before thread pools end.
        threading._register_atexit(_drain_at_exit, weakref.ref(self))  # type: ignore[attr-defined]

    def take(self, step: int) -> SnapshotBuffer:
        """A free buffer. Every upload ends and frees one, as each of its own waits is bounded."""

        def wait() -> None:
            with self.caller_waits():
                self._changed.wait()

        self._absent = None
        buffer = self._take(BUFFERS, NO_BRANCH, wait)
        if absent := self._absent:  # It has just held up this call, and would every other.
            self.pass_over(step, buffer)
            raise absent
        return buffer

    def add(self, staged: Staged) -> Outcome:
        self._put(partial(self._try, staged, outcome := Outcome(self)))
        return outcome

    def pass_over(self, step: int, buffer: SnapshotBuffer) -> None:
        """This rank has nothing to store for `step`."""
        buffer.release()
        self._put(partial(self._pass_over, step))

    def drain(self) -> None:
        if self._is_running():
            with self.caller_waits(), self._changed:
                self._changed.wait_for(lambda: not self._waiting and not self._active)

    def raise_unseen(self) -> None:
        failed, self._failed = self._failed, []
        for outcome in failed:
            if not outcome.seen:
                outcome.result()

    def restored(self, name: Name | None, seen: Lineage, ranks: "dist.ProcessGroup | None") -> None:
        """While no save is under way. A script may have made its process group anew."""
        self._branches.restored(name, seen)
        self._waited = 0.0
        if self._roll is not None and ranks is not None and self._roll.group() is not ranks:
            self._roll = RollCall(ranks, "save")

    def close(self) -> None:
        super().close()
        self._roll = None  # It holds the process group's store, and with that its port.

    @contextlib.contextmanager
    def caller_waits(self) -> Iterator[None]:
        self.stager.expect_wait()
        self._waits_since = started = time.monotonic()
        try:
            yield
        finally:
            self._waits_since, self._waited = None, self._waited + time.monotonic() - started

    def _upload(self, task: Callable[[], None]) -> None:
        with contextlib.suppress(BaseException):  # Nothing of one save may cost the next.
            task()

    def _try(self, staged: Staged, outcome: Outcome) -> None:
        step, failure = staged.request.step, staged.digests.exception()
        try:
            if failure is None:
                self._save(staged)
            else:
                self._pass_over(step)
        except BaseException as error:  # Of any type, or the future would never be done.
            failure = failure or error
        with self._changed:
            self._absent = failure if isinstance(failure, AbsentError) else None
            self.last_failed = failure is not None
            staged.buffer.release()
            self._changed.notify_all()
        if failure is None:
            outcome.set_result(None)
            self._prune(self._writer, step)
            return
        told = not_saved(step, failure)
        if isinstance(failure, OvertakenError):
            told = self._stopped = OvertakenError(str(told))
        self._failed.append(outcome)
        try:
            self.notify(Notice("failed", step, str(told)))
        finally:
            outcome.set_exception(told)

    def _save(self, staged: Staged) -> None:
        step = staged.request.step
        whole = all(shard.tensor.split is None for shard in staged.request.layout.shards)
        try:
            branch, seen = self._position(step, may_be_alone=whole)
        except AbsentError as error:
            if self._settings.rank or not whole or self._closed:
                raise
            raise AbsentError(f"{error}. {self._save_alone(staged)}") from None
        try:
            self._write(self._writer, staged, (branch, seen))
        except CheckpointError:
            self._announce(Name.of(branch, step + 1))
            raise
        self._branches.lineage = replace(seen, stored=True)

    def _write(self, writer: Writer, staged: Staged, position: Position) -> None:
        branch, seen = position
        request = replace(staged.request, branch=branch, lineage=seen)
        try:
            self._store(writer, request, staged.buffer, had_some=seen.stored)
        except VanishedError as error:  # A script may remove its checkpoints, and save more.
            logger.warning("%s. Step %d is stored there alone", error, request.step)
            self._store(writer, request, staged.buffer, had_some=False)

    def _pass_over(self, step: int) -> None:
        self._announce(Name.of(self._position(step, may_be_alone=True)[0], step + 1))

    def _position(self, step: int, *, may_be_alone: bool) -> Position:
        def give_up() -> bool:
            since, alone = self._waits_since, may_be_alone and self._settings.rank == 0
            waited = 0.0 if since is None else self._waited + time.monotonic() - since
            return self._closed or (alone and waited > timing.ALONE_PATIENCE)

        if self._roll is None:
            return self._branches.next(step)
        return self._branches.next(step, partial(self._roll.hold, kind=Position, give_up=give_up))

    def _save_alone(self, staged: Staged) -> str:
        """It may be the whole state or only a part, so it is kept, but where no restore looks."""
        ours, step = self._storage, staged.request.step
        storage = Storage(f"{ours.url.rstrip('/')}/{ALONE}", ours.options)
        writer = Writer(storage, WriterSettings(0, 1, self._settings.compress, Retention(1)))
        try:
            self._write(writer, staged, Branches(storage).next(step))
            self._prune(writer, step)
        except CheckpointError as error:
            return f"Rank 0's own state was not stored either: {error}"
        finally:
            writer.stop()
        return f"Rank 0's own state is in {storage}"


def _drain_at_exit(reference: "weakref.ref[EveryState]") -> None:
    if engine := reference():
        engine.drain()


def _log(notice: Notice) -> None:
    if notice.kind != "durable":
        logger.warning("%s", notice.text)
