"""All that is particular to GPUs in a group: the side stream and the NCCL transport."""

import ipaddress
import os
import threading
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from paft.collectives import packing
from paft.collectives.transport.interface import GroupError, Meet, Message, blames_peers
from paft.compat import backends
from paft.compat.tensors import copy_all

Event = torch.cuda.Event
Stream = torch.cuda.Stream
current_stream = torch.cuda.current_stream

_POLL_SECONDS = 50e-6


_idle_streams: dict[torch.device, list[Stream]] = defaultdict(list)


class SideStream:
    """A stream for a group's thread, or for checksums. On the CPU it does nothing.

    Streams are used again, because the allocator caches memory for each, but only once their group
    has closed: work would otherwise queue behind the kernels of an abort that stalls.
    """

    def __init__(self, device: torch.device | None) -> None:
        self._stream = None
        if device and device.type == "cuda":
            idle = _idle_streams[device]
            self._stream = idle.pop() if idle else Stream(device, priority=-1)

    def close(self) -> None:
        if self._stream is not None:
            _idle_streams[self._stream.device].append(self._stream)

    def adopt(self) -> None:
        """Make it the calling thread's stream."""
        if self._stream is not None:
            torch.cuda.set_device(self._stream.device)
            torch.cuda.set_stream(self._stream)

    def mark(self, streams: Iterable[Stream]) -> list[Event]:
        """Mark the work queued so far on `streams` and on the caller's own."""
        if self._stream is None:
            return []
        own = current_stream(self._stream.device)
        return [stream.record_event() for stream in {own, *streams}]

    def follow(self, marks: Iterable[Event]) -> None:
        if self._stream is not None:
            for mark in marks:
                self._stream.wait_event(mark)

    @contextmanager
    def working(self) -> Iterator[None]:
        """Queue the block's kernels here, after what is now queued on the caller's stream."""
        if self._stream is None:
            yield
            return
        self.follow(self.mark(()))
        with torch.cuda.stream(self._stream):
            yield

    def has_reached(self, marks: Iterable[Event]) -> bool:
        """Whether the GPU has run the work before these marks. Any thread may ask."""
        if self._stream is None:
            return True
        with suppress(RuntimeError), torch.cuda.device(self._stream.device):
            return all(mark.query() for mark in marks)
        return False  # the device has failed, which the training thread will report

    def join(self) -> None:
        """Order the caller's stream after it, without blocking the host."""
        if self._stream is not None:
            current_stream(self._stream.device).wait_stream(self._stream)


def wait_for_own_work(device: torch.device) -> None:
    """Calls return before a GPU has run them, so this is where a hung or slow one shows."""
    if device.type == "cuda":
        current_stream(device).synchronize()


class HostCopy:
    """Reading it waits for the kernels before the copy, and not for any that are queued later."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=True)  # torch pins the memory for this
        self._done = current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def read(self) -> Tensor:
        if self._done is not None:
            self._done.synchronize()
        return self._copy


def go_after(streams: set[Stream], device: torch.device) -> None:
    """Order the caller's stream after these, and add it to them."""
    own = current_stream(device)
    for stream in streams - {own}:
        own.wait_stream(stream)
    streams.add(own)


def is_capturing(device: torch.device) -> bool:
    """Whether the caller's kernels go into a CUDA graph, and do not run now."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def room_below_peak(device: torch.device) -> int | None:
    """The bytes that tensors can take without raising the process's peak. None on a CPU."""
    if device.type != "cuda":
        return None
    allocated = torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]
    return int(allocated["peak"] - allocated["current"])


def pin_algorithm() -> None:
    """NCCL would choose by the topology of a replica's slots. It is read as a group connects."""
    os.environ.setdefault("NCCL_ALGO", "Ring")


def indexed(device: torch.device) -> torch.device:
    """Spell out a bare "cuda", which another thread would read as another GPU."""
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


class NcclTransport:
    def __init__(
        self, meet: Meet, index: int, size: int, address: str, device: torch.device
    ) -> None:
        self._meet = meet
        self._index, self._size, self._address, self._device = index, size, address, device
        self._nccl: backends.Nccl | None = None
        self._group: Any = None
        self._interrupted = threading.Event()
        self._under_way: deque[Event] = deque()  # one after each queued operation
        self.exchanges = 0

    @blames_peers
    def connect(self) -> None:
        self._meet("nccl", b"")  # NCCL holds nothing, and no timeout runs, while a peer is late
        if ipaddress.ip_address(self._address).is_loopback:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")  # NCCL takes no address

        self._nccl = backends.nccl(self._meet, self._index, self._size, self._device)
        self._group = self._nccl.group
        self._check()
        self._nccl.connect()
        # NCCL connects on first use, under a timeout, so use it now while everyone is here.
        words = torch.zeros(self._size, 1, device=self._device)
        peers = [member for member in range(self._size) if member != self._index]
        self.all_reduce(words)
        self.exchange(
            peers, [(p, words[self._index]) for p in peers], [(p, words[p]) for p in peers]
        )
        self._drain()

    @blames_peers
    def exchange(
        self, peers: Sequence[int], sends: Sequence[Message] = (), receives: Sequence[Message] = ()
    ) -> None:
        self._check()
        if not sends and not receives:
            return self._drain()
        sent = {id(tensor): tensor for _, tensor in sends}  # a note goes to every peer
        sent = {key: self._on_device(tensor) for key, tensor in sent.items()}
        for_host = [tensor for _, tensor in receives if not tensor.is_cuda]
        staged = packing.empty(packing.packed_size(for_host), self._device)
        views = iter(packing.unpack(staged, for_host))
        with backends.coalesced(self._group, self._device):
            for peer, tensor in sends:
                self._group.send([sent[id(tensor)]], peer, 0)
            for peer, tensor in receives:
                self._group.recv([tensor if tensor.is_cuda else next(views)], peer, 0)
        self._mark()
        if for_host:
            self._drain()
            copy_all(for_host, packing.unpack(staged.cpu(), for_host))
        else:
            self._count_finished()
        return None

    @blames_peers
    def all_reduce(self, tensor: Tensor) -> None:
        self._check()
        self._group.allreduce([tensor]).wait()  # the stream waits, not the host
        self._mark()

    def received(self) -> int:
        return 0

    def interrupt(self) -> None:
        self._interrupted.set()
        if self._group is not None:
            self._group.abort()

    def release(self) -> None:
        """Aborted kernels end by themselves, and `SideStream.join` orders later work after them."""

    def close(self) -> None:
        if self._nccl is not None:
            self._nccl.close()
        self._nccl = self._group = None

    def _on_device(self, tensor: Tensor) -> Tensor:
        # From pageable memory the copy would hold the host until the stream gets to it.
        if tensor.is_cuda:
            return tensor
        return tensor.pin_memory().to(self._device, non_blocking=True)

    def _mark(self) -> None:
        self._under_way.append(current_stream().record_event())

    def _count_finished(self) -> bool:
        """Count the operations that have ended, as progress. Return whether others remain."""
        while self._under_way and self._under_way[0].query():
            self._under_way.popleft()
            self.exchanges += 1
        return bool(self._under_way)

    def _drain(self) -> None:
        self._mark()
        while self._count_finished() and not self._interrupted.wait(_POLL_SECONDS):
            pass
        # An aborted kernel ends as if it had succeeded, and leaves rubbish.
        self._check()

    def _check(self) -> None:
        if self._interrupted.is_set():
            raise GroupError("the group was aborted")
        if self._nccl is not None and self._nccl.has_ended_itself():
            raise GroupError("a connection to a peer failed")
