"""The copy of a rank's state into a staging buffer, overlapped with the next forward pass."""

import time
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from .buffers import Buffer
from .capture import Captured, Changes
from .cuda import CopyStreams
from .errors import CheckpointError

T = TypeVar("T")
Pairs = list[tuple[torch.Tensor, torch.Tensor]]

COPY_SECONDS = 600.0
# Up to this much is cloned, to spare the caller the wait for a new buffer's pages.
MOST_CLONED_BYTES = 64 << 20


class Stager:
    """Owns the copy thread, and holds `optimizer.step()` while that thread reads its tensors."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "paft-copy")
        self._streams = CopyStreams()
        self._hooks: WeakKeyDictionary[Optimizer, RemovableHandle] = WeakKeyDictionary()
        self._copy: Future[float] | None = None

    def start(
        self, captured: Captured, buffer: Buffer, deferred: Collection[Changes]
    ) -> "Future[float]":
        """Secure what may change at once, and copy the `deferred` kinds in the background.

        The future gives the CPU seconds of the background copy, without the making of the buffer.
        """
        if not captured.optimizers:
            deferred = ()  # Nothing could be held back.
        layout, tensors = captured.layout, list(captured.tensors)
        nbytes = layout.addresses()[-1]
        devices = {tensor.device for tensor in tensors if tensor.is_cuda}
        device = next(iter(devices), None)
        now = [index for index, kind in enumerate(captured.changes) if kind not in deferred]
        later = [index for index, kind in enumerate(captured.changes) if kind in deferred]
        if not later or sum(tensors[index].nbytes for index in now) > MOST_CLONED_BYTES:
            buffer.reserve(nbytes, device)

        if buffer.ready(nbytes, device):
            views = buffer.views(layout)
            _copy([(views[index], tensors[index]) for index in now])
        else:
            for index in now:
                tensors[index] = tensors[index].clone()
            later += now
        self._streams.follow(devices)

        def copy() -> float:
            buffer.reserve(nbytes, device)
            views = buffer.views(layout)
            pairs = [(views[index], tensors[index]) for index in later]
            try:
                self._streams.copy([], devices)  # The device's backlog is no cost of the copy.
                started = time.thread_time()
                _copy([pair for pair in pairs if not pair[1].is_cuda])
                self._streams.copy(pairs, devices)
            except RuntimeError as error:
                raise CheckpointError(f"the state could not be copied: {error}") from error
            return time.thread_time() - started

        for optimizer in captured.optimizers if later else ():
            if optimizer not in self._hooks:
                self._hooks[optimizer] = optimizer.register_step_pre_hook(self._hold)
        self._copy = self._thread.submit(copy)
        return self._copy

    def then(self, task: Callable[[], T]) -> "Future[T]":
        """Run `task` on the copy thread, after all that was started before."""
        return self._thread.submit(task)

    def drain(self) -> None:
        _wait_for(self.then(lambda: None))

    def close(self) -> None:
        self._thread.shutdown()
        for hook in self._hooks.values():
            hook.remove()
        self._hooks.clear()

    def _hold(self, *_: Any) -> None:
        if self._copy is not None:
            _wait_for(self._copy)


def _wait_for(task: "Future[Any]") -> None:
    if not task.done() and wait([task], COPY_SECONDS).not_done:
        raise CheckpointError(f"waited {COPY_SECONDS:.0f} s for the copy of the last checkpoint")


def _copy(pairs: Pairs) -> None:
    on_cpu = [pair for pair in pairs if pair[1].is_cpu]
    if on_cpu:
        # One call, as each would have to win the GIL back from the training thread.
        torch._foreach_copy_([pair[0] for pair in on_cpu], [pair[1] for pair in on_cpu])
    for destination, source in pairs:
        if not source.is_cpu:
            destination.copy_(source, non_blocking=source.is_cuda)
