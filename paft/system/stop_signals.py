"""The signals with which schedulers end a job, or warn it. They go to all of its processes."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
# For a parent's ``terminate()``. A second SIGTERM is lost while a scheduler's is still pending.
TERMINATE = signal.SIGRTMIN + 4
SHIELDED = (*STOP_SIGNALS, TERMINATE)


class _Process:
    warned = False


def note_warning(*_: object) -> None:
    """A training process handles the stop signals with this."""
    _Process.warned = True


def is_warned() -> bool:
    return _Process.warned


def forget_warning() -> None:
    """A forked child calls this, as its parent's warning and handler do not apply to it."""
    _Process.warned = False
    for number in STOP_SIGNALS:
        if signal.getsignal(number) is note_warning:
            signal.signal(number, signal.SIG_DFL)


@contextmanager
def masked(how: int) -> Iterator[None]:
    """Block or unblock the stop signals in this thread, and in the processes it starts."""
    before = signal.pthread_sigmask(how, SHIELDED)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
