"""The futures of a `Checkpointer`'s saves, and the time that its caller spends waiting on them."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future


class Waits:
    def __init__(self, on_wait: Callable[[], None]) -> None:
        self._on_wait = on_wait
        self._before = 0.0
        self._since: float | None = None

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        self._on_wait()
        self._since = started = time.monotonic()
        try:
            yield
        finally:
            self._since, self._before = None, self._before + time.monotonic() - started

    def reset(self) -> None:
        self._before = 0.0

    def has_waited(self, seconds: float) -> bool:
        """Whether the caller is waiting now, and has for so long in all."""
        if self._since is None and getattr(threading, "_SHUTTING_DOWN", False):
            self._since = time.monotonic()  # The interpreter waits for a script that did not close.
        since = self._since
        return since is not None and self._before + time.monotonic() - since > seconds


class Outcome(Future[None]):
    """Notes whether its result was asked for, so that an error is raised once and never lost."""

    def __init__(self, waits: Waits) -> None:
        super().__init__()
        self._waits = waits
        self.seen = False
        self.set_running_or_notify_cancel()

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        with contextlib.nullcontext() if self.done() else self._waits.waiting():
            error = super().exception(timeout)
        self.seen = True
        return error
