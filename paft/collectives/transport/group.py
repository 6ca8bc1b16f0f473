"""A group of rank i of every replica, for one generation, that can be abandoned at any moment."""

import atexit
import os
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Generic, Literal, TypeVar

import torch

from paft.collectives.transport import cuda
from paft.collectives.transport.gloo import GlooTransport
from paft.collectives.transport.interface import GroupError, Meet, RendezvousStore, Transport
from paft.system import threads
from paft.timing import ABORT_PATIENCE

__all__ = ["Group", "GroupError", "Pending", "RendezvousStore"]

T = TypeVar("T")
Traffic = Literal["still", "moving", "crawling"]  # the last: one exchange is taking long

# How long the end of the process waits for a group to close: one that is connected always does.
_EXIT_SECONDS_CONNECTED = 10.0
_EXIT_SECONDS_CONNECTING = 0.2

_unclosed: set["Group"] = set()


class Pending(Generic[T]):
    """The result of a job that is queued on a group's thread."""

    def __init__(self, wait_until: Callable[[Callable[[], object]], None]) -> None:
        self._wait_until = wait_until
        self.result: list[T] = []  # empty until the job has run

    def wait(self) -> T:
        """Block until it has run. Raises GroupError if the group ends first, or has ended."""
        self._wait_until(lambda: self.result)
        return self.result[0]


@dataclass
class _Span:
    """Marks on the GPU's streams, before a job and after it. On a CPU the lists are empty."""

    before: list[cuda.Event]
    after: list[cuda.Event] | None = None  # until the group's thread has run the job


class Gauge:
    """Whether data moves, even while one message takes minutes. It costs nothing while exchanges
    keep ending. Each look compares with the one before."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._exchanges = self._streak = 0
        self._received: int | None = None

    def look(self, *, busy: bool) -> Traffic:
        before, self._exchanges = self._exchanges, self._transport.exchanges
        if self._exchanges != before or not busy:
            self._received, self._streak = None, 0
            return "still" if self._exchanges == before else "moving"
        last, self._received = self._received, self._transport.received()
        self._streak = self._streak + 1 if last not in (None, self._received) else 0
        # Bytes at a single look may be those of a peer that was late.
        return "crawling" if self._streak > 1 else "moving" if self._streak else "still"


class Group:
    """Runs communication in order on its own thread, so that callers wait only on what aborts.

    Two NCCL communicators can deadlock if their kernels start in different orders on different
    GPUs. So beside a ``sharded`` replica's own, this one runs ``in_order``: it connects at its
    first job, and ``submit`` returns only once the job has launched its kernels. They then stand
    between the replica's collectives just where the caller has put them.
    """

    def __init__(
        self,
        store: RendezvousStore,
        index: int,
        size: int,
        *,
        device: torch.device,
        address: str,
        sharded: bool = False,
    ) -> None:
        self.index, self.size, self.device = index, size, cuda.indexed(device)
        self.peers = [member for member in range(size) if member != index]
        self._failure: str | threads.ThreadError | None = None
        self._ended = threading.Event()
        self._queue: deque[Callable[[Transport], None]] = deque()
        self._spans: deque[_Span] = deque()  # of the jobs that the caller has not waited for
        self._queued = threading.Semaphore(0)
        self._finished = threading.Condition()
        self._running = threading.Lock()
        self._connected = self._closed = False
        self._stream = cuda.SideStream(self.device if size > 1 else None)
        self.in_order = size > 1 and sharded and uses_nccl(self.device)
        meet = partial(self._meet, store)
        if size == 1:
            self._unconnected = GlooTransport(meet, index, size, address)  # it has nobody to call
            return
        transport = _transport(meet, index, size, address, self.device)
        self._gauge = Gauge(transport)
        # Daemons, because a backend's constructor cannot be interrupted and must not delay exit.
        self._worker = threads.start("paft-group", partial(self._work, transport), self._fail)
        try:
            # Should it fail, nothing can stop the backend writing to tensors but the process's end.
            self._closer = threads.start("paft-group-closer", partial(self._close, transport))
        except threads.ThreadError as error:
            self._fail(error)
            raise
        _unclosed.add(self)
        if self._closed:
            _unclosed.discard(self)

    def abort(self) -> None:
        """End the group: every current and later wait raises GroupError. Never blocks."""
        self._fail("the group was aborted")

    def check(self) -> None:
        """Raise GroupError if the group has ended, or ThreadError if by this process's fault."""
        if isinstance(self._failure, threads.ThreadError):
            raise self._failure
        if self._failure is not None:
            raise GroupError(self._failure)

    def traffic(self) -> Traffic:
        """How data has moved since the last call."""
        if self.size == 1 or self._failure:
            return "still"
        return self._gauge.look(busy=self._running.locked())

    def waits_for_peer(self) -> bool:
        """Whether a job is unfinished although this member has done its part. Any thread may ask.

        A script that synchronizes its GPU then waits for that peer too. A job that still waits for
        this member's own kernels does not count, so a hung GPU is blamed on its own rank.
        """
        for span in () if self._failure else self._spans.copy():
            if span.after is None or not self._stream.has_reached(span.after):
                return self._stream.has_reached(span.before)
        return False

    def submit(
        self, job: Callable[[Transport], T], streams: Iterable[cuda.Stream] = ()
    ) -> Pending[T]:
        """Queue `job`, to run after what is now queued on the caller's stream and on `streams`.

        Members that communicate must submit their matching jobs in the same order. A job that
        raises ends the group. Unless that is a GroupError, another group would not mend it.
        A lone member has no thread, and runs the job at once.
        """
        pending: Pending[T] = Pending(self._wait_until)
        if self.size == 1:
            pending.result.append(job(self._unconnected))
            return pending
        span = _Span(self._stream.mark(streams))

        def run(transport: Transport) -> None:
            self._stream.follow(span.before)
            result = job(transport)
            span.after = self._stream.mark(())
            pending.result.append(result)

        if self._failure is None:
            self._spans.append(span)
            self._queue.append(run)
            self._queued.release()
        if self.in_order:
            with self._finished:
                self._finished.wait_for(lambda: pending.result or self._failure)
        return pending

    def abandon(self) -> bool:
        """Abort, and wait the few milliseconds until no job can touch its tensors any more.

        False if the abort stalls, as NCCL's can for minutes. Those tensors are then lost to it.
        """
        self.abort()
        if not self._running.acquire(timeout=ABORT_PATIENCE):
            return False
        self._stream.join()
        self._running.release()
        return True

    def join(self, deadline: float) -> None:
        """After `abort`, wait for its threads: until `deadline`, or longer if it has connected."""
        self._closer.join(max(0, deadline - time.monotonic()))
        if self._connected:
            self._closer.join(_EXIT_SECONDS_CONNECTED)

    def _wait_until(self, done: Callable[[], object]) -> None:
        with self._finished:
            self._finished.wait_for(lambda: done() or self._failure)
        self.check()
        self._stream.join()
        while self._spans and self._spans[0].after is not None:
            self._spans.popleft()

    def _fail(self, reason: str | threads.ThreadError) -> None:
        with self._finished:
            self._failure = self._failure or reason
            self._finished.notify_all()
        self._queued.release()
        self._ended.set()

    def _meet(self, store: RendezvousStore, name: str, value: bytes) -> list[bytes]:
        pending: Pending[list[bytes]] = Pending(self._wait_until)

        def visit() -> None:
            try:
                store.put(f"{name}/{self.index}", value)
                values = [store.get(f"{name}/{peer}") for peer in self.peers]
            except GroupError as error:
                self._fail(f"member {self.index} of {self.size} could not meet its peers: {error}")
            else:
                values.insert(self.index, value)
                with self._finished:
                    pending.result.append(values)
                    self._finished.notify_all()

        # The caller is inside a backend's constructor, which an abort must free whatever the store
        # does. An abandoned visit ends with the store's generation.
        visitor = threads.start("paft-group-visitor", visit, self._fail)
        values = pending.wait()
        visitor.join()
        return values

    def _work(self, transport: Transport) -> None:
        self._stream.adopt()
        if self.in_order:
            self._queued.acquire()
            self._queued.release()
        self._connected = self._failure is None and self._attempt(transport.connect)
        while self._failure is None:
            self._queued.acquire()
            with self._running:
                if self._failure is None:
                    self._attempt(partial(self._queue.popleft(), transport))
                if self._failure is not None:
                    transport.release()
            with self._finished:
                self._finished.notify_all()
        self._queue.clear()

    def _attempt(self, action: Callable[[], None]) -> bool:
        try:
            action()
            return True
        except GroupError as error:
            self._fail(f"member {self.index} of {self.size}: {error}")
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # or they would keep the backend open
            self._fail(threads.ThreadError("paft-group", error))
        return False

    def _close(self, transport: Transport) -> None:
        self._ended.wait()
        with suppress(RuntimeError):  # a backend that has already failed may say so again
            transport.interrupt()
        self._worker.join()
        with suppress(RuntimeError):  # it may have finished connecting in between
            transport.interrupt()
        transport.release()
        transport.close()
        self._stream.close()
        self._closed = True
        _unclosed.discard(self)


def uses_nccl(device: torch.device) -> bool:
    backend = os.environ.get("PAFT_BACKEND", "").strip().lower()
    if backend not in ("", "gloo", "nccl"):
        raise ValueError(f"PAFT_BACKEND={backend!r} is no backend; use gloo or nccl, or unset it.")
    return device.type == "cuda" and backend != "gloo"


def _transport(meet: Meet, index: int, size: int, address: str, device: torch.device) -> Transport:
    if uses_nccl(device):
        return cuda.NcclTransport(meet, index, size, address, device)
    return GlooTransport(meet, index, size, address)


@atexit.register
def _close_all() -> None:
    # A thread that returns from torch while the interpreter shuts down aborts the process.
    groups, deadline = list(_unclosed), time.monotonic() + _EXIT_SECONDS_CONNECTING
    for group in groups:
        group.abort()
    for group in groups:
        group.join(deadline)


os.register_at_fork(after_in_child=_unclosed.clear)
