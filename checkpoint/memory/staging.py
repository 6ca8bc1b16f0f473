"""The threads that make staging buffers, copy a rank's state into them and take its checksums."""

import contextlib
import os
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from .. import cores
from ..errors import CheckpointError, starting_thread
from ..state.capture import Captured, Changes
from ..store.format import digest
from . import aliases, buffers, copying, cuda, limits, pages, snapshots
from .buffers import Buffer
from .copying import Copy
from .data_guard import guard_data

T = TypeVar("T")

# A state this small is waited for: its buffer and its checksum take a few milliseconds at most.
SMALL_BYTES = 4 << 20
_SCALAR_BYTES = 64  # Such as the counts of steps that an optimizer keeps on the host.


class Worker:
    """A thread that runs tasks in order. It starts with the first."""

    def __init__(self, name: str) -> None:
        self._name, self._thread = name, ThreadPoolExecutor(1, name)
        self._last: Future[Any] | None = None

    @property
    def busy(self) -> bool:
        return self._last is not None and not self._last.done()

    def start(self) -> None:
        """An executor keeps a task whose thread did not start, and would run it much later."""
        if self._last is None:
            with starting_thread(self._name):
                self._last = self._thread.submit(lambda: None)

    def then(self, task: Callable[[], T]) -> "Future[T]":
        self.start()
        self._last = self._thread.submit(task)
        return self._last

    def drain(self) -> None:
        if self._last is not None:
            copying.wait_for(self._last)

    def close(self) -> None:
        with contextlib.suppress(CheckpointError):  # Whoever needed the task has been told.
            self.drain()
        self._thread.shutdown(wait=not self.busy)


class Stager:
    """Copies states in the background, and holds `optimizer.step()` until a copy has read them.

    With `linger`, it also holds `parameter.data`, and gives other writes time to end. With
    `checksums`, those follow each copy slice by slice, on threads that nothing else waits for.
    """

    def __init__(self, *, linger: bool, checksums: bool) -> None:
        self._linger, self._checksums = linger, checksums
        self._maker, self._copier = Worker("paft-buffer"), Worker("paft-copy")
        self._finisher = Worker("paft-checksum")
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._hooks: WeakKeyDictionary[Optimizer, RemovableHandle] = WeakKeyDictionary()
        self._copies: list[tuple[Copy, Future[None]]] = []  # The last, and any unfinished.
        self._closing = threading.Event()
        self._defers = True
        self._pid = os.getpid()
        self._earlier_seconds = 0.0

    @property
    def copying(self) -> bool:
        return any(copy.seconds is None and not ended.done() for copy, ended in self._copies)

    @property
    def copy_seconds(self) -> float:
        times = [copy.seconds for copy, _ in self._copies if copy.seconds is not None]
        return times[-1] if times else self._earlier_seconds

    def make(self, buffer: Buffer, nbytes: int, device: torch.device | None) -> None:
        """Begin to reserve and pin a buffer."""
        buffer.making = self._maker.then(partial(buffer.reserve, nbytes, device, self._closing))

    def start(
        self, captured: Captured, buffer: Buffer, deferred: Collection[Changes]
    ) -> "Future[list[str]]":
        """Secure what may change at once, and copy the `deferred` kinds in the background.

        The future gives the checksums, once the buffer holds the state. It fails if a deferred
        tensor was written meanwhile.
        """
        self._copier.start()
        self._finisher.start()
        self._pid = os.getpid()
        self._defers = self._defers and not any(copy.changed for copy, _ in self._copies)
        self._earlier_seconds = self.copy_seconds
        self._copies = [(copy, ended) for copy, ended in self._copies if not ended.done()]
        layout, nbytes, device = captured.layout, captured.nbytes, captured.device
        later = self._deferred(captured, deferred)
        now = sorted(set(range(len(captured.tensors))).difference(later))

        # Training does not wait for a new buffer. The state waits for it, in ordinary memory.
        scratch = None
        if nbytes > SMALL_BYTES and not buffer.ready(nbytes, device) and _has_room(nbytes):
            scratch = pages.scratch(nbytes)
            if device is not None or not later:  # The caller fills it, on one thread.
                pages.fault_in(scratch, cores.share())
            views = buffers.views(scratch, layout)
        else:
            buffer.reserve_after_making(nbytes, device)
            views = buffer.views(layout)

        written = copying.watch_writes(captured, later, views)
        copying.copy_now([pair for run in copying.in_runs(captured, now, views) for pair in run])
        runs = copying.in_runs(captured, later, views)
        gpus = {tensor.device for tensor in captured.tensors if tensor.is_cuda}
        for gpu in gpus - self._streams.keys():
            self._streams[gpu] = torch.cuda.Stream(gpu)
        copy = Copy(runs, [cuda.DeviceCopy(self._streams[gpu], runs) for gpu in gpus], written)

        for optimizer in captured.optimizers if later else ():
            if optimizer not in self._hooks:
                self._hooks[optimizer] = optimizer.register_step_pre_hook(self.hold)
        lingers = self._linger and any(captured.tensors[index].is_cpu for index in later)
        ended = self._copier.then(partial(copy.run, linger=lingers))
        self._copies.append((copy, ended))
        if self._linger and later:
            lift = guard_data(self.hold)
            ended.add_done_callback(lambda _: lift())

        def finish() -> list[str]:
            filled = copy.filled()
            if scratch is not None:
                ended.result()
                buffer.reserve_after_making(nbytes, None)
                pages.copy_all([(buffer.memory[:nbytes], scratch)])
                if device is not None:
                    self.make(buffer, nbytes, device)
            try:
                return _checksum(buffer.memory[:nbytes], filled) if self._checksums else []
            finally:
                ended.result()  # The buffer is released next, so the copy must have ended.

        return self._finisher.then(finish)

    def hold(self, *_: object) -> None:
        """Return once the live tensors may be written. For those on a GPU, only the GPU waits."""
        if os.getpid() == self._pid:
            for copy, ended in self._copies:
                if not ended.done():
                    copy.hold()

    def expect_wait(self) -> None:
        """The caller is about to wait, so no write of its own is under way."""
        for copy, _ in self._copies:
            copy.caller_waits.set()

    def wait_for_devices(self) -> None:
        """Wait on the host until every copy has ended."""
        self.expect_wait()
        self._copier.drain()

    def close(self) -> None:
        self.expect_wait()
        self._copier.close()
        self._finisher.close()
        self._closing.set()
        self._maker.close()
        for hook in self._hooks.values():
            hook.remove()
        self._hooks.clear()

    def _deferred(self, captured: Captured, kinds: Collection[Changes]) -> list[int]:
        if not captured.optimizers or not self._defers:
            return []  # Nothing could be held back.
        later = [index for index, kind in enumerate(captured.changes) if kind in kinds]
        later = aliases.watchable(captured, later) if later else []
        if captured.device is None:
            return later
        # The host would have to wait for the copy thread, for the sake of a few bytes.
        tensors = captured.tensors
        return [at for at in later if tensors[at].is_cuda or tensors[at].nbytes > _SCALAR_BYTES]


def _checksum(memory: torch.Tensor, filled: Iterable[int]) -> list[str]:
    def arrived() -> Iterator[Any]:
        blocks, given = snapshots.blocks(memory), 0
        for nbytes in filled:
            whole = len(blocks) if nbytes >= len(memory) else nbytes // snapshots.BLOCK_BYTES
            yield from blocks[given:whole]
            given = whole

    if len(memory) <= snapshots.BLOCK_BYTES:
        return list(map(digest, arrived()))
    with ThreadPoolExecutor(cores.spare(), "paft-checksum") as pool:
        return list(pool.map(digest, arrived()))


def _has_room(nbytes: int) -> bool:
    """For a copy besides the buffer, with as much again to spare, on every rank of the host."""
    return limits.free().nbytes > 4 * nbytes * cores.ranks_on_host()
