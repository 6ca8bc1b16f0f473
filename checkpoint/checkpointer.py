"""The public interface: `Checkpointer` and `load`."""

import contextlib
import logging
import numbers
import os
import queue
import warnings
from collections.abc import Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any, Self

import torch.distributed as dist

from .errors import CheckpointError, OvertakenError, cause_of
from .group import ReplicaRanks
from .memory.buffers import Buffer
from .memory.staging import Stager
from .outcomes import Outcome, Waits
from .read import reader
from .read.fallback import borrowed_text, newest_whole
from .rollcall import AbsentError, RollCall
from .series import History, Series, Staged
from .state import objects
from .state.capture import Changes, flatten
from .state.weights import Weights
from .store import catalog, finite, lineage
from .store.format import MAX_STEP, Name
from .store.lineage import Lineage
from .store.retention import Retention
from .store.storage import Storage, Url
from .threads import TaskThread
from .write.saver import WriterSettings

BUFFERS = 2

logger = logging.getLogger("paft.checkpoint")


class Checkpointer:
    """Saves state in the background to a folder or an fsspec URL, and restores it.

    If `torch.distributed` is initialised, every rank of `group` (by default, all) makes one and
    calls `save` and `restore` with the same steps.

    Args:
        keep: How many of the newest checkpoints to keep. None keeps all.
        keep_every: Also keep each step that is a multiple of this.
        overlap: Copy what the optimizer owns in the background, and hold its next step for that.
        compress: Code chunks and deltas. Without it, unchanged chunks are still not rewritten.
        gradients: Save and restore each parameter's `.grad` too.
        storage_options: Passed to the fsspec filesystem.
    """

    def __init__(
        self,
        url: Url,
        *,
        keep: int | None = None,
        keep_every: int | None = None,
        overlap: bool = False,
        compress: bool = True,
        gradients: bool = False,
        storage_options: Mapping[str, Any] | None = None,
        group: "dist.ProcessGroup | None" = None,
    ) -> None:
        self._retention = Retention(keep, keep_every)
        self._storage = Storage(url, storage_options)
        self._overlap = overlap
        self._compress = compress
        self._gradients = gradients
        self._process_group = group
        self._stager = Stager(linger=True)
        self._weights = Weights()
        self._waits = Waits(self._stager.expect_wait)
        self._uploads = TaskThread("paft-upload")
        self._history = History(self._storage)
        self._series: Series | None = None
        self._buffers = [Buffer() for _ in range(BUFFERS)]
        # Last in, first out: the second buffer gets no pages unless storage falls behind.
        self._free: queue.LifoQueue[Buffer] = queue.LifoQueue()
        for buffer in self._buffers:
            self._free.put(buffer)
        self._failed: list[Outcome] = []
        self._superseded = False
        self._overtaken: OvertakenError | None = None
        self._absent: AbsentError | None = None
        self._closed = False
        self._pid = os.getpid()

    def save(
        self, step: int, state: Mapping[str, object], *, overlap: bool | None = None
    ) -> Future[None]:
        """Store `state` as it is now. The future is done when the checkpoint is durable.

        It waits only if two earlier saves are unfinished. A failure of storage is logged, and
        raised by the future or else by `wait`.
        """
        self._check_open()
        step = _checked(step)
        if self._overtaken is not None:
            raise self._overtaken
        series = self._series = self._series or self._start_series()
        overlap = self._overlap if overlap is None else overlap
        self._absent = None
        with self._waits.waiting() if self._free.empty() else contextlib.nullcontext():
            buffer = self._free.get()  # Every upload ends, as each of its own waits is bounded.
        try:
            if self._absent is not None:  # It has just held up this call, and would every other.
                raise self._absent
            captured = flatten(state, gradients=self._gradients)
            roles = self._weights.roles(state, captured)
            copied = self._stager.start(captured, buffer, [Changes.AT_STEP] if overlap else [])
        except BaseException:
            self._free.put(buffer)
            self._uploads.submit(partial(series.pass_over, step))
            raise
        staged, outcome = Staged(step, captured.layout, roles, buffer), Outcome(self._waits)
        self._uploads.submit(partial(self._upload, series, staged, copied, outcome))
        if not overlap and not all(tensor.is_cpu for tensor in captured.tensors):
            self._stager.drain()
        return outcome

    def restore(self, state: Mapping[str, object], step: int | None = None) -> int | None:
        """Load the newest whole checkpoint, or that of `step`, into `state`, and give its step.

        Gives None if there is no checkpoint. If it cannot be read or does not fit, `state` is
        left as it was.
        """
        self._check_open()
        objects.check_state(state)
        step = step if step is None else _checked(step)
        self._drain()
        group, seen = self._meet(), Lineage()

        def listed() -> list[Name]:
            nonlocal seen
            survey = partial(lineage.survey, self._storage)
            names, seen = group.from_first(survey, tuple[list[Name], Lineage])
            return names

        def read(name: Name) -> reader.Ready:
            arguments = (self._storage, name, state, group.rank, group.size, self._gradients)
            return group.together(partial(reader.prepare, *arguments))

        name, first = None, [listed()]
        if first[0] or step is not None:
            name, ready = newest_whole(
                self._storage, lambda: first.pop() if first else listed(), step, read
            )
            if ready.borrowed:
                warnings.warn(borrowed_text(ready.borrowed), stacklevel=2)
            if ready.non_finite:
                logger.warning("%s", finite.describe(name.step, ready.non_finite))
            group.together(ready.apply)
        self._history.restored(name, seen)
        self._waits.reset()
        if self._series is not None and (ranks := self._ranks()) is not None:
            self._series.meet_in(ranks)
        return None if name is None else name.step

    def wait(self) -> None:
        """Wait until every save has ended, and raise the first error that nobody has seen."""
        self._drain()
        failed, self._failed = self._failed, []
        for outcome in failed:
            if not outcome.seen:
                outcome.result()

    def close(self) -> None:
        """Finish the saves and free the memory. Raises if the last failed and nobody saw it."""
        if self._closed or os.getpid() != self._pid:  # A forked child must not end the writer.
            return
        try:
            self._drain()
        finally:
            self._closed = True
            if self._series is not None:
                self._series.interrupt()
                self._uploads.submit(self._series.stop)
                self._series = None  # It holds the process group's store, and with that its port.
            self._uploads.close()
            self._stager.close()
            for buffer in self._buffers:
                buffer.close()
        if not self._superseded:
            self.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # A failed save has been logged, and must not hide the exception that ends the block.
        with contextlib.suppress(*([CheckpointError] if kind else [])):
            self.close()

    def _check_open(self) -> None:
        if self._closed:
            raise CheckpointError("this Checkpointer is closed; make a new one")
        if os.getpid() != self._pid and self._uploads.started:
            raise CheckpointError("a Checkpointer does not survive a fork; make one in the child")
        self._pid = os.getpid()

    def _drain(self) -> None:
        if self._uploads.started and not self._closed and os.getpid() == self._pid:
            with self._waits.waiting():
                self._uploads.submit(lambda: None).result()

    def _ranks(self) -> "dist.ProcessGroup | None":
        """The process group, if several ranks save together."""
        if not dist.is_available() or not dist.is_initialized():
            return None
        if dist.get_rank(self._process_group) < 0:
            raise CheckpointError("this rank is not in the Checkpointer's group; do not call it")
        group = dist.group.WORLD if self._process_group is None else self._process_group
        return group if dist.get_world_size(group) > 1 else None

    def _meet(self) -> ReplicaRanks:
        """Collectives are safe once every rank is known to be here, and in none of its own."""
        if (ranks := self._ranks()) is None:
            return ReplicaRanks(0, 1)
        RollCall(ranks, "restore").hold(lambda: True, bool)
        return ReplicaRanks(ranks.rank(), ranks.size(), ranks)

    def _start_series(self) -> Series:
        self._uploads.start()
        ranks = self._ranks()
        rank, size = (0, 1) if ranks is None else (ranks.rank(), ranks.size())
        settings = WriterSettings(rank, size, self._compress, self._retention)
        roll = None if ranks is None else RollCall.for_saves(ranks)
        series = Series(self._storage, settings, self._history, roll, self._waits)
        self._uploads.submit(series.start)
        return series

    def _upload(
        self, series: Series, staged: Staged, copied: Future[float], outcome: Outcome
    ) -> None:
        failure = copied.exception()
        try:
            if failure is None:
                series.save(staged)
            else:
                series.pass_over(staged.step)
        except BaseException as error:  # Of any type, or the future would never be done.
            failure = failure or error
        self._absent = failure if isinstance(failure, AbsentError) else None
        self._free.put(staged.buffer)
        if failure is not None:
            self._fail(outcome, staged.step, failure)
            return
        self._superseded = True
        outcome.set_result(None)
        series.prune()

    def _fail(self, outcome: Outcome, step: int, cause: BaseException) -> None:
        error = CheckpointError(f"step {step} was not saved: {cause_of(cause)}")
        if isinstance(cause, OvertakenError):
            error = self._overtaken = OvertakenError(str(error))
        self._superseded = False
        self._failed.append(outcome)
        try:
            logger.warning("%s", error)
        finally:
            outcome.set_exception(error)


def load(
    url: Url, step: int | None = None, *, storage_options: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Read the newest whole checkpoint, or that of `step`, as nested dicts of whole CPU tensors.

    It needs no process group. A value that differed by rank comes as a dict by rank.
    """
    storage = Storage(url, storage_options)
    step = step if step is None else _checked(step)

    def read(name: Name) -> tuple[dict[str, Any], list[str]]:
        return reader.read_whole(storage, catalog.read_manifest(storage, name))

    _, (state, borrowed) = newest_whole(storage, partial(catalog.names, storage), step, read)
    if borrowed:
        warnings.warn(borrowed_text(borrowed), stacklevel=2)
    return state


def _checked(step: object) -> int:
    if isinstance(step, bool) or not isinstance(step, numbers.Integral):
        raise CheckpointError(f"step must be an integer; got a {type(step).__name__}")
    if not 0 <= int(step) <= MAX_STEP:
        raise CheckpointError(f"step must be between 0 and {MAX_STEP}; got {step}")
    return int(step)
