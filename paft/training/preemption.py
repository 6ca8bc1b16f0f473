"""Keeps a training process alive through a scheduler's signal, so that it can store its step."""

import atexit
import re
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from paft.system.stop_signals import STOP_SIGNALS, note_warning


@contextmanager
def listening(*, for_good: bool) -> Iterator[None]:
    """A signal that the script handles itself is left to it.

    The handlers stay if the script exits from the job. More signals may come then, also to a
    process that had none: torchrun sends one to each when the first has exited.
    """
    main = threading.current_thread() is threading.main_thread()
    taken = [number for number in STOP_SIGNALS if main and _is_free(number)]
    for number in taken:
        signal.signal(number, note_warning)
    try:
        yield
    except SystemExit:
        for_good = True
        raise
    finally:
        if not for_good:
            _replace_handlers(taken, signal.SIG_DFL)


def _replace_handlers(numbers: Iterable[int], action: signal.Handlers) -> None:
    for number in numbers:
        if signal.getsignal(number) is note_warning:
            signal.signal(number, action)


# Python gives up its handlers before it closes the script's files.
atexit.register(_replace_handlers, STOP_SIGNALS, signal.SIG_IGN)


def _is_free(number: int) -> bool:
    """Python does not see a handler in C. One for SIGTERM is a library's, and would end the
    process. One for another signal is the script's wish, such as ``faulthandler.register``."""
    found = re.search(rb"^SigCgt:\s*(\w+)", Path("/proc/self/status").read_bytes(), re.MULTILINE)
    caught = found and int(found[1], 16) >> (number - 1) & 1
    return signal.getsignal(number) == signal.SIG_DFL and (number == signal.SIGTERM or not caught)
