"""The public front of the engine: `Checkpointer` and `load`."""

import contextlib
import numbers
import os
import threading
import warnings
import weakref
from collections.abc import Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any, Self

import torch.distributed as dist
from msgspec.structs import replace

from .engine.core import NO_BRANCH, Engine, Notice, UploadQueue
from .engine.every_state import EveryState, logger
from .engine.restore import Restore
from .errors import CheckpointError
from .group import AbsentError, ReplicaRanks, RollCall
from .memory.snapshots import SnapshotStore
from .memory.staging import Stager
from .read import reader
from .read.fallback import newest_whole
from .state import adapters, objects
from .state.capture import Changes
from .store.format import IMPORTED, MAX_STEP, Name
from .store.retention import Retention
from .store.storage import Storage, Url
from .write.saver import WriterSettings

BUFFERS = 2  # The second gets no pages unless storage falls behind.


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

    _meta: dict[str, Any] | None = None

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
        self._settings = WriterSettings(0, 1, compress, Retention(keep, keep_every))
        self._storage = Storage(url, storage_options)
        self._overlap, self._gradients, self._process_group = overlap, gradients, group
        self._queue, self._stager = UploadQueue(_log), Stager(linger=True, checksums=False)
        self._policy = EveryState(self._queue, self._storage, self._stager.expect_wait)
        parts = self._policy, self._queue, SnapshotStore(None), self._stager
        self._engine = Engine(*parts, gradients=gradients)
        self._begun = self._closed = False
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
        engine, policy = self._engine, self._policy
        self._queue.check()
        if policy.overtaken:
            raise policy.overtaken
        if not self._begun:
            self._begin()
        overlap = self._overlap if overlap is None else overlap
        earlier = policy.last_failure
        buffer = engine.take(BUFFERS, NO_BRANCH)
        assert buffer, "the policy waits for one"
        try:
            if isinstance(failure := policy.last_failure, AbsentError) and failure is not earlier:
                raise failure  # Absent ranks have just held up this call, and would every other.
            captured, request = engine.capture(step, state)
            if self._meta is None:
                self._meta = adapters.meta_of(state)
            request = replace(request, meta=self._meta)
            staged = engine.copy(captured, request, buffer, [Changes.AT_STEP] if overlap else [])
        except BaseException:
            policy.pass_over(step, buffer)
            raise
        outcome = policy.add(staged)
        if not overlap and not all(tensor.is_cpu for tensor in captured.tensors):
            self._stager.wait_for_devices()
        return outcome

    def restore(self, state: Mapping[str, object], step: int | None = None) -> int | None:
        """Load the newest whole checkpoint, or that of `step`, into `state`, and give its step.

        Gives None if there is no checkpoint. If it cannot be read or does not fit, `state` is
        left as it was.
        """
        self._check_open()
        objects.check_state(state)
        step = step if step is None else _checked(step)
        _drain(self._engine, self._policy)
        group, ranks = self._ranks(), ReplicaRanks(0, 1)
        if group is not None:
            # Collectives are safe once every rank is known to be here, and in none of its own.
            RollCall(group, "restore").hold(lambda: True, bool)
            ranks = ReplicaRanks(group.rank(), group.size(), group)
        restore = Restore(state, ranks, self._storage, _warn, _log, self._gradients, step=step)
        found = restore.run()
        if found and found.kept:
            warnings.warn(f"{found.lack}, so that stays as it is", stacklevel=2)
        name = None if found is None else Name.of(found.branch, found.step)
        self._policy.restored(name, restore.lineage)
        roll_call = self._policy.roll_call
        if roll_call and group is not None and roll_call.group() is not group:
            self._policy.roll_call = RollCall(group, "save")  # The script has made its group anew.
        return None if found is None else found.step

    def wait(self) -> None:
        """Wait until every save has ended, and raise the first error that nobody has seen."""
        _drain(self._engine, self._policy)
        self._policy.raise_unseen()

    def close(self) -> None:
        """Finish the saves and free the memory. Raises if the last failed and nobody saw it."""
        if self._closed or os.getpid() != self._pid:  # A forked child must not end the writer.
            return
        try:
            _drain(self._engine, self._policy)
        finally:
            self._closed = True
            self._engine.close()
            self._policy.roll_call = None  # It holds the group's store, and with that its port.
        if self._policy.last_failure is not None:
            self._policy.raise_unseen()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # A failed save has been logged, and must not hide the exception that ends the block.
        with contextlib.suppress(CheckpointError) if kind else contextlib.nullcontext():
            self.close()

    def _begin(self) -> None:
        """Start saving. Saves are finished even if this object is dropped or the script ends."""
        settings, group = self._settings, self._ranks()
        if group is not None:
            settings = replace(settings, rank=group.rank(), size=group.size())
        self._engine.start(self._storage, settings)
        self._policy.roll_call = None if group is None else RollCall(group, "save")
        self._begun = True
        weakref.finalize(self, self._engine.end).atexit = False
        engine, policy = weakref.ref(self._engine), weakref.ref(self._policy)
        # Unlike `atexit`, this runs in a child of multiprocessing too, and before thread pools end.
        threading._register_atexit(lambda: _drain(engine(), policy()))  # type: ignore[attr-defined]

    def _check_open(self) -> None:
        if self._closed:
            raise CheckpointError("this Checkpointer is closed; make a new one")
        if os.getpid() != self._pid and self._engine.thread is not None:
            raise CheckpointError("a Checkpointer does not survive a fork; make one in the child")
        self._pid = os.getpid()

    def _ranks(self) -> "dist.ProcessGroup | None":
        """The process group, if several ranks save together."""
        if not dist.is_available() or not dist.is_initialized():
            return None
        if dist.get_rank(self._process_group) < 0:
            raise CheckpointError("this rank is not in the Checkpointer's group; do not call it")
        group = dist.group.WORLD if self._process_group is None else self._process_group
        return group if dist.get_world_size(group) > 1 else None


class Importer(Checkpointer):
    """Stores another tool's state, which a restore then fits to the live one."""

    _meta = {IMPORTED: True}  # noqa: RUF012


def load(
    url: Url, step: int | None = None, *, storage_options: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Read the newest whole checkpoint, or that of `step`, as nested dicts of whole CPU tensors.

    It needs no process group. A value that differed by rank comes as a dict by rank.
    """
    storage = Storage(url, storage_options)
    step = step if step is None else _checked(step)
    warn = partial(warnings.warn, stacklevel=3)
    return newest_whole(storage, step, partial(reader.read_whole, storage), warn)[1]


def _drain(engine: Engine | None, policy: EveryState | None) -> None:
    """Wait until every save has ended. At exit, the two may have been collected."""
    if engine and policy and engine.running:
        policy.drain()


def _log(notice: Notice) -> None:
    if notice.kind != "durable":
        logger.warning("%s", notice.text)


def _warn(notice: Notice) -> None:
    warnings.warn(notice.text, stacklevel=4)  # That is the caller of `restore`.


def _checked(step: object) -> int:
    if isinstance(step, bool) or not isinstance(step, numbers.Integral):
        raise CheckpointError(f"step must be an integer; got a {type(step).__name__}")
    if not 0 <= int(step) <= MAX_STEP:
        raise CheckpointError(f"step must be between 0 and {MAX_STEP}; got {step}")
    return int(step)
