"""Keeps a training process and its loader workers alive through a scheduler's signal."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.util import register_after_fork

from torch.utils.data import get_worker_info

from paft.system import threads
from paft.system.stop_signals import STOP_SIGNALS


class _Process:
    warned = False


def is_warned() -> bool:
    return _Process.warned


@contextmanager
def listening(*, for_good: bool) -> Iterator[None]:
    """A signal that the script handles itself is left to it.

    The handlers stay once one has run: more signals may come while the script exits.
    """
    main = threading.current_thread() is threading.main_thread()
    taken = [each for each in STOP_SIGNALS if main and signal.getsignal(each) == signal.SIG_DFL]
    for number in taken:
        signal.signal(number, _warn)
    try:
        yield
    finally:
        for number in () if for_good or _Process.warned else taken:
            if signal.getsignal(number) is _warn:
                signal.signal(number, signal.SIG_DFL)


def shield() -> None:
    """In a child: obey SIGTERM only from the parent, which still needs it to finish the step.

    A handler would not do, as torch replaces it in loader workers, and is not told the sender.
    """
    if signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]):
        if signal.getsignal(signal.SIGTERM) is _warn:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        for number in STOP_SIGNALS[1:]:
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, _warn)
        threads.start("paft-shield", _obey_parent)


def _warn(*_: object) -> None:
    _Process.warned = True


def _obey_parent() -> None:
    while True:
        if signal.sigwaitinfo([signal.SIGTERM]).si_pid not in (os.getppid(), os.getpid()):
            continue
        if get_worker_info():  # as torch's handler does
            os._exit(0)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        signal.raise_signal(signal.SIGTERM)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _after_fork(_: object) -> None:
    if any(signal.getsignal(number) is _warn for number in STOP_SIGNALS):
        shield()


register_after_fork(_Process, _after_fork)
