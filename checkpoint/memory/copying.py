"""One copy of live tensors into host memory, slice by slice, while training goes on."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from .. import private, timing
from ..errors import CheckpointError, listing
from ..state import sharding
from ..state.capture import Captured
from ..store.codec import Bytes
from . import pages
from .cuda import DeviceCopy, Pairs

_SAMPLES = 32  # values of each tensor, in which a write that torch does not count shows

logger = logging.getLogger("paft.checkpoint")


class Copy:
    """`runs` has the tensors that begin in each slice of the destination.

    The copy thread calls `run`, which copies those on the host, and follows the `devices` as they
    copy theirs. `written` names the tensors that have changed since the copy began.
    """

    def __init__(
        self, runs: list[Pairs], devices: list[DeviceCopy], written: Callable[[], list[str]]
    ) -> None:
        self._runs, self._devices, self._written = runs, devices, written
        self._on_host = [[pair for pair in pairs if not pair[1].is_cuda] for pairs in runs]
        self._host_read: Future[None] = Future()
        if devices and not any(self._on_host):
            self._host_read.set_result(None)
        self._filled: SimpleQueue[int | None] = SimpleQueue()
        self._lock = threading.Lock()
        self.caller_waits = threading.Event()  # So no write of its own is under way.
        self.changed: list[str] | None = None  # What `written` gave, once it has been asked.
        self.seconds: float | None = None  # That the copy took, once every byte has arrived.

    def run(self, *, linger: bool) -> None:
        """Fails if a tensor was written during the copy.

        torch counts a write when it has ended, so one that is under way as the copy ends shows only
        later. With `linger`, it is given as long as the copy took, unless the caller waits.
        """
        try:
            seconds = self._fill()
        except RuntimeError as error:
            raise CheckpointError(f"the state could not be copied: {error}") from error
        finally:
            self._filled.put(None)
            self._runs, self._on_host = [], []  # They may be all that keeps a tensor's memory.
            if not self._host_read.done():
                self._host_read.set_result(None)
        if linger:
            self.caller_waits.wait(seconds)
        if changed := self._look_for_writes():
            raise CheckpointError(
                f"{listing(changed, most=3)} changed outside optimizer.step() while the state "
                "was being copied in the background; later states are copied at once. To keep "
                "the overlap, make that change after optimizer.step() and before the save"
            )

    def hold(self) -> None:
        """Return once the live tensors may be written. For those on a GPU, only the GPU waits."""
        self.caller_waits.set()
        wait_for(self._host_read)
        # The host may now queue the optimizer's writes, which torch counts before they happen.
        self._look_for_writes()
        for device in self._devices:
            device.hold_current_stream()

    def filled(self) -> Iterator[int]:
        """Yield how many bytes have arrived whenever a slice has, until the copy ends or fails."""
        return iter(self._filled.get, None)

    def _fill(self) -> float:
        began = time.monotonic()
        for run, pairs in enumerate(self._on_host):
            copy_now(pairs)
            if not self._devices:
                self._filled.put((run + 1) * pages.SLICE_BYTES)
        seconds = time.monotonic() - began
        if self._devices:
            if not self._host_read.done():
                self._host_read.set_result(None)
            for run in range(len(self._runs)):
                seconds = max(seconds, *(device.wait(run) for device in self._devices))
                self._filled.put((run + 1) * pages.SLICE_BYTES)
        self.seconds = seconds
        return seconds

    def _look_for_writes(self) -> list[str]:
        with self._lock:
            if self.changed is None:
                self.changed, self._written = self._written(), list
            return self.changed


def in_runs(captured: Captured, indices: list[int], views: list[torch.Tensor]) -> list[Pairs]:
    """Pair these tensors with their `views`, by the slice in which they begin.

    Slices are pinned one by one, so a tensor on a GPU is cut where a slice ends.
    """
    addresses, size = captured.layout.addresses, pages.SLICE_BYTES
    runs: list[Pairs] = [[] for _ in range(addresses[-1] // size + 1)]
    for index in indices:
        view, tensor = views[index], captured.tensors[index]
        first, offset = divmod(addresses[index], size)
        if tensor.is_cuda and offset + tensor.nbytes > size:
            cuts = [at // tensor.itemsize for at in range(size - offset, tensor.nbytes, size)]
            pieces = view.view(-1).tensor_split(cuts), tensor.reshape(-1).tensor_split(cuts)
            for run, pair in enumerate(zip(*pieces, strict=True), first):
                runs[run].append(pair)
        else:
            runs[first].append((view, tensor))
    return runs


def copy_now(pairs: Pairs) -> None:
    """Copies from a GPU are queued on the current stream."""
    on_cpu = [pair for pair in pairs if pair[1].is_cpu]
    if on_cpu:
        # One call, as each would have to win the GIL back from the training thread.
        private.copy_each([pair[0] for pair in on_cpu], [pair[1] for pair in on_cpu])
    for destination, source in pairs:
        if not source.is_cpu:
            destination.copy_(source, non_blocking=source.is_cuda)


def watch_writes(
    captured: Captured, indices: list[int], views: list[torch.Tensor]
) -> Callable[[], list[str]]:
    """Gives a way to name those written since. Call that once those on the host are copied.

    torch does not count a write by a raw kernel, so on the host a sample is compared too.
    """
    shards, count = captured.layout.shards, private.write_count
    counted = [(index, captured.tensors[index]) for index in indices]
    by_type: dict[torch.dtype, list[int]] = {}
    for index, tensor in counted:
        if tensor.is_cpu and tensor.numel():
            by_type.setdefault(tensor.dtype, []).append(index)
    samples = [_Sample(alike, captured.tensors, views) for alike in by_type.values()]
    if any(shards[index].tensor.split is not None for index in indices):
        # A DTensor counts its writes itself, and its local part does not.
        index_at = {tensor.data_ptr(): index for index, tensor in counted if tensor.numel()}
        for tensor in filter(sharding.is_sharded, _held_by(captured.optimizers)):
            if (at := index_at.get(sharding.local(tensor).data_ptr())) is not None:
                counted.append((at, tensor))
    before = [(index, t, count(t)) for index, t in counted if not t.is_inference()]

    def written() -> list[str]:
        found = {index for index, t, was in before if count(t) != was}
        found.update(*(sample.changed() for sample in samples))
        return [shards[index].tensor.name for index in sorted(found)]

    return written


def _held_by(optimizers: list[Optimizer]) -> Iterator[Any]:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            yield from group["params"]
        for moments in optimizer.state.values():
            yield from moments.values() if isinstance(moments, dict) else ()


def wait_for(task: "Future[Any]") -> None:
    """It is counted in reminders, so a time when the whole process was stopped counts once."""
    for _ in range(math.ceil(timing.COPY_PATIENCE / timing.REMINDER_INTERVAL)):
        if task.done() or wait([task], timing.REMINDER_INTERVAL).done:
            return
        logger.warning("still waiting for the copy of the last checkpoint")
    raise CheckpointError(
        f"waited {timing.COPY_PATIENCE:g} s for the copy of the state into host memory; a device "
        "may have hung, or the host may be out of memory"
    )


class _Sample:
    """A few values of tensors of one type. One call reads them all, as each needs the GIL back."""

    def __init__(
        self, indices: list[int], tensors: list[torch.Tensor], copies: list[torch.Tensor]
    ) -> None:
        self._indices = indices
        self._live = [_spread(tensors[index]) for index in indices]
        self._copied = [_spread(copies[index]) for index in indices]
        self._before = _bits(self._live)

    def changed(self) -> list[int]:
        """The copy shows a write that was undone, and the tensor one that overtook the copy."""
        differs = (_bits(self._copied) != self._before) | (_bits(self._live) != self._before)
        owners = np.repeat(self._indices, [part.nbytes for part in self._live])
        return list(map(int, owners[differs]))


def _spread(tensor: torch.Tensor) -> torch.Tensor:
    step = tensor.numel() // _SAMPLES | 1
    return tensor.as_strided([-(-tensor.numel() // step)], [step])


def _bits(parts: list[torch.Tensor]) -> Bytes:
    return torch.cat(parts).view(torch.uint8).numpy()
