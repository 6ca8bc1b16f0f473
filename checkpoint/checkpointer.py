"""The public interface: `Checkpointer` and `load`."""

import contextlib
import logging
import numbers
import queue
import secrets
import warnings
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, Self

import torch.distributed as dist

from . import catalog, objects, reader
from .buffers import Buffer
from .capture import Changes, flatten
from .errors import CheckpointError, OvertakenError
from .fallback import borrowed_text, newest_whole
from .format import MAX_STEP, Branch, Name
from .group import Group
from .retention import Retention
from .saver import Save, Settings
from .staging import Stager
from .storage import Storage, Url
from .writer import Writer

BUFFERS = 2

logger = logging.getLogger("paft.checkpoint")


class _Outcome(Future[None]):
    """Notes whether its result was asked for, so that an error is raised once and never lost."""

    seen = False

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.seen = True
        return error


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
        self._stager = Stager()
        self._uploads = ThreadPoolExecutor(1, "paft-upload")
        self._writer: Writer | None = None
        self._buffers = [Buffer() for _ in range(BUFFERS)]
        # Last in, first out: the second buffer gets no pages unless storage falls behind.
        self._free: queue.LifoQueue[Buffer] = queue.LifoQueue()
        for buffer in self._buffers:
            self._free.put(buffer)
        self._branch: Branch | None = None
        self._last: Name | None = None
        self._failed: list[_Outcome] = []
        self._superseded = False
        self._overtaken: OvertakenError | None = None
        self._closed = False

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
        outcome = _Outcome()
        outcome.set_running_or_notify_cancel()
        group = self._group()
        try:
            branch = self._branch_for(step, group)
        except CheckpointError as error:
            self._fail(outcome, step, error)
            return outcome
        if self._writer is None:
            settings = Settings(group.rank, group.size, self._compress, self._retention)
            self._writer = Writer(self._storage, settings)
            self._uploads.submit(self._writer.start)

        overlap = self._overlap if overlap is None else overlap
        buffer = self._free.get()  # Every upload ends, as each of its own waits is bounded.
        try:
            captured = flatten(state, gradients=self._gradients)
            copied = self._stager.start(captured, buffer, [Changes.AT_STEP] if overlap else [])
        except BaseException:
            self._free.put(buffer)
            self._uploads.submit(_pass_over, self._writer, branch, step, group)
            raise
        request = Save(branch, step, {}, captured.layout)
        self._uploads.submit(self._upload, self._writer, request, buffer, copied, outcome, group)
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
        group = self._group()

        def listed() -> list[Name]:
            return group.from_first(partial(catalog.names, self._storage), list[Name])

        def read(name: Name) -> reader.Ready:
            arguments = (self._storage, name, state, group.rank, group.size, self._gradients)
            return group.together(partial(reader.prepare, *arguments))

        if step is None and not listed():
            return None
        name, ready = newest_whole(self._storage, listed, step, read)
        if ready.borrowed:
            warnings.warn(borrowed_text(ready.borrowed), stacklevel=2)
        group.together(ready.apply)
        if name != self._last:
            self._branch, self._last = None, name
        return name.step

    def wait(self) -> None:
        """Wait until every save has ended, and raise the first error that nobody has seen."""
        self._drain()
        failed, self._failed = self._failed, []
        for outcome in failed:
            if not outcome.seen:
                outcome.result()

    def close(self) -> None:
        """Finish the saves and free the memory. Raises if the last failed and nobody saw it."""
        if self._closed:
            return
        try:
            self._drain()
        finally:
            self._closed = True
            if self._writer is not None:
                self._writer.interrupt()
                self._uploads.submit(self._writer.stop)
            self._uploads.shutdown()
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

    def _drain(self) -> None:
        if not self._closed:
            self._uploads.submit(lambda: None).result()

    def _group(self) -> Group:
        if not dist.is_available() or not dist.is_initialized():
            return Group(0, 1)
        group = self._process_group
        return Group(dist.get_rank(group), dist.get_world_size(group), group)

    def _branch_for(self, step: int, group: Group) -> Branch:
        """Begin a branch at the first save, after going back, and when a step is repeated."""
        parent = (self._last.branch, self._last.step) if self._last else (None, 0)

        def next_branch() -> tuple[str, int]:
            serial = catalog.latest_serial(self._storage, catalog.names(self._storage))
            return secrets.token_hex(4), serial + 1

        if self._branch is None:
            self._branch = Branch(*group.from_first(next_branch, tuple[str, int]), *parent)
        elif step <= parent[1]:
            # The name rises and the serial stays, so that a later run remains ahead of this one.
            stem, _, count = self._branch.name.partition("-")
            name = f"{stem}-{int(count or 0) + 1:09d}"
            self._branch = Branch(name, self._branch.serial, *parent)
        self._last = Name.of(self._branch, step)
        return self._branch

    def _upload(
        self,
        writer: Writer,
        request: Save,
        buffer: Buffer,
        copied: Future[float],
        outcome: _Outcome,
        group: Group,
    ) -> None:
        try:
            try:
                copied.result()
                writer.save(request, buffer.fileno())
            finally:
                self._free.put(buffer)
        except Exception as error:
            _pass_over(writer, request.branch, request.step, group)
            self._fail(outcome, request.step, error)
            return
        self._superseded = True
        outcome.set_result(None)
        try:
            writer.prune()
        except CheckpointError as error:
            logger.warning("old checkpoints were not removed: %s", error)

    def _fail(self, outcome: _Outcome, step: int, cause: Exception) -> None:
        error = CheckpointError(f"step {step} was not saved: {cause}")
        if isinstance(cause, OvertakenError):
            error = self._overtaken = OvertakenError(str(error))
        logger.warning("%s", error)
        self._superseded = False
        self._failed.append(outcome)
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


def _pass_over(writer: Writer, branch: Branch, step: int, group: Group) -> None:
    """Tell the other ranks not to wait for this one's share."""
    if group.size > 1:
        with contextlib.suppress(CheckpointError):
            writer.announce(Name.of(branch, step + 1))
