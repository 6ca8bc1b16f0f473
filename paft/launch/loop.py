"""The launcher's event loop: descriptors, timers and signals."""

import contextlib
import os
import sched
import select
import signal
import time
from collections.abc import Callable
from typing import Self, TypeVar

import zmq

from paft.control.clock import Clock
from paft.control.sockets import Socket
from paft.fleet.messages import PREEMPTED
from paft.launch.options import LaunchError, ShortageError
from paft.system.stop_signals import STOP_SIGNALS
from paft.timing import OUTPUT_PATIENCE, TICK

T = TypeVar("T")

INTERRUPTED = 130


class Loop(Clock):
    def __init__(self) -> None:
        super().__init__()
        self.report_due = False  # something has happened that the supervisor should hear at once
        self._epoll = select.epoll()
        self._handlers: dict[int, Callable[[], object]] = {}
        self._timers = sched.scheduler(lambda: self.now)

    def watch(self, descriptor: int, handler: Callable[[], object], write: bool = False) -> None:
        """The handler may also be called when there is nothing for it to do."""
        self._epoll.register(descriptor, select.EPOLLOUT if write else select.EPOLLIN)
        self._handlers[descriptor] = handler

    def forget(self, descriptor: int) -> None:
        if self._handlers.pop(descriptor, None):
            self._epoll.unregister(descriptor)

    def later(self, seconds: float, action: Callable[[], None]) -> None:
        self._timers.enter(seconds, 0, action)

    def turn(self, socket: Socket, timeout: float = TICK) -> None:
        """Wait for a descriptor, or for a message on ``socket``, and run what is due."""
        milliseconds = int(timeout * 1000)
        zmq.zmq_poll([(socket, zmq.POLLIN), (self._epoll.fileno(), zmq.POLLIN)], milliseconds)
        self.tick()
        for descriptor, _ in self._epoll.poll(0):
            if handler := self._handlers.get(descriptor):
                handler()
        self._timers.run(blocking=False)

    def close(self) -> None:
        self._epoll.close()


class Interrupts:
    """Ctrl-C and stop signals. They cut short waits outside the loop, which ``longest`` bounds."""

    def __init__(self, loop: Loop, grace: float, longest: float) -> None:
        self.interrupted = 0  # times
        self.deadline: float | None = None  # by the loop's clock, once it has been told to stop
        self.limit = ""  # that has set the deadline, for messages
        self._loop, self._grace, self._longest = loop, grace, longest

    def __enter__(self) -> Self:
        self._bell, clapper = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(clapper, warn_on_full_buffer=False)
        self._loop.watch(self._bell, self._empty)
        signal.signal(signal.SIGINT, self._interrupt)
        for number in STOP_SIGNALS:
            signal.signal(number, self._terminate)
        # The end of the coordinator wakes the loop, like any signal.
        signal.signal(signal.SIGCHLD, lambda *_: None)
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind:  # the error is yet to be printed, which may block
            for number in signal.SIGINT, signal.SIGTERM:
                signal.signal(number, signal.SIG_DFL)
        else:  # Python gives up its handlers as it exits, and a late signal would change the code
            for number in STOP_SIGNALS:
                signal.signal(number, signal.SIG_IGN)

    def await_room(self, say: Callable[[str], None], action: Callable[[], T]) -> T:
        """Repeat the action until it raises no ``ShortageError``."""
        deadline, said = time.monotonic() + self._longest, False
        while True:
            try:
                return action()
            except ShortageError as error:
                if time.monotonic() > deadline:
                    text = f"{error}; gave up after {self._longest:g} s (--start-timeout)"
                    raise LaunchError(text) from None
                if not said:
                    say(f"{error}; waiting")
                said = True
            if self._signalled:  # nothing has been started yet
                raise SystemExit(INTERRUPTED if self.interrupted else PREEMPTED)
            time.sleep(TICK)

    def patience(self, *, hurried: bool) -> Callable[[], bool]:
        """Return a function that says whether to go on waiting for the last output."""
        deadline = time.monotonic() + self._longest

        def patient() -> bool:
            nonlocal deadline
            if hurried or self._signalled:
                deadline = min(deadline, time.monotonic() + min(OUTPUT_PATIENCE, self._grace))
            return time.monotonic() < deadline

        return patient

    def leave(self) -> None:
        """As after a scheduler's warning."""
        self._terminate(signal.SIGINT, None)

    @property
    def _signalled(self) -> bool:
        return bool(self.interrupted) or self.deadline is not None

    def _interrupt(self, *_: object) -> None:
        self.interrupted += 1

    def _terminate(self, number: int, _: object) -> None:
        """A scheduler that warns sends SIGTERM later, so the grace counts only from that."""
        seconds, flag = self._longest, "--start-timeout"
        if number == signal.SIGTERM:
            seconds, flag = self._grace, "--grace"
        if self.deadline is None or self._loop.now + seconds < self.deadline:
            self.deadline, self.limit = self._loop.now + seconds, f"{seconds:g} s ({flag})"

    def _empty(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.read(self._bell, 4096)
