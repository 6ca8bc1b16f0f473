"""Ctrl-C and SIGTERM, and the launcher's waits outside its loop, which they cut short."""

import contextlib
import os
import signal
import time
from collections.abc import Callable
from typing import Self, TypeVar

from paft.control.clock import TICK
from paft.fleet.messages import PREEMPTED
from paft.launch.loop import Loop
from paft.launch.options import LaunchError, ShortageError

T = TypeVar("T")

INTERRUPTED = 130
_HURRY = 2.0  # seconds for output to be taken, once the launcher has been told to go


class Interrupts:
    """``longest`` bounds its waits when no signal comes."""

    def __init__(self, loop: Loop, grace: float, longest: float) -> None:
        self.interrupted = False
        self.terminated_at: float | None = None  # by the loop's clock
        self._loop, self._grace, self._longest = loop, grace, longest

    def __enter__(self) -> Self:
        self._bell, clapper = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(clapper, warn_on_full_buffer=False)
        self._loop.watch(self._bell, self._empty)
        signal.signal(signal.SIGINT, self._interrupt)
        signal.signal(signal.SIGTERM, self._terminate)
        # The end of the coordinator wakes the loop, like any signal.
        signal.signal(signal.SIGCHLD, lambda *_: None)
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind:  # the error is yet to be printed, which may block
            for number in signal.SIGINT, signal.SIGTERM:
                signal.signal(number, signal.SIG_DFL)

    def await_room(self, say: Callable[[str], None], action: Callable[[], T]) -> T:
        """Try until it raises no ``ShortageError``."""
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
        """Tells, from now on, whether to go on waiting for the launcher's last output."""
        deadline = time.monotonic() + self._longest

        def patient() -> bool:
            nonlocal deadline
            if hurried or self._signalled:
                deadline = min(deadline, time.monotonic() + min(_HURRY, self._grace))
            return time.monotonic() < deadline

        return patient

    @property
    def _signalled(self) -> bool:
        return self.interrupted or self.terminated_at is not None

    def _interrupt(self, *_: object) -> None:
        self.interrupted = True

    def _terminate(self, *_: object) -> None:
        if self.terminated_at is None:
            self.terminated_at = self._loop.now

    def _empty(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.read(self._bell, 4096)
