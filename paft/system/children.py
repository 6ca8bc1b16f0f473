"""Keeps a process's ``multiprocessing`` children alive through a signal that a scheduler sends
to them all, because it needs them to finish its step.

They are born with the stop signals blocked, and a thread takes those. A handler would not do:
torch replaces it in loader workers, and Python does not tell it who sent the signal.
"""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial, wraps
from multiprocessing import current_process
from multiprocessing.process import BaseProcess
from multiprocessing.resource_tracker import ResourceTracker
from multiprocessing.util import register_after_fork
from typing import Any

import psutil

from paft.system import threads
from paft.system.stop_signals import SHIELDED, STOP_SIGNALS, TERMINATE, forget_warning, masked

_POLL_SECONDS = 0.2
_WAKE = signal.SIGURG  # which does nothing by default


_plain: dict[tuple[type, str], object] = {}  # the methods that are replaced


def shield() -> None:
    """Shield every child that ``multiprocessing`` starts from now on."""
    if _plain:
        return
    start, terminate = BaseProcess.start, BaseProcess.terminate

    @wraps(start)
    def with_guard(process: Any) -> None:
        process._config["paft"] = _Guard()  # no subclass leaves that out of its pickle
        start(process)

    @wraps(terminate)
    def through_guard(process: Any) -> None:
        if getattr(process._config.get("paft"), "parent", None) != os.getpid():
            terminate(process)
        elif process.exitcode is None:
            with suppress(ProcessLookupError):
                os.kill(process.pid, TERMINATE)

    for kind, name, method in (
        (BaseProcess, "start", with_guard),
        (BaseProcess, "terminate", through_guard),
        (ResourceTracker, "ensure_running", ResourceTracker.ensure_running),
    ):
        _plain[kind, name] = getattr(kind, name)
        setattr(kind, name, masked(signal.SIG_BLOCK)(method))


def unshield() -> None:
    while _plain:
        (kind, name), method = _plain.popitem()
        setattr(kind, name, method)


@cache
def _mask_during(kind: type, method: str, how: int) -> None:
    setattr(kind, method, masked(how)(getattr(kind, method)))


class _Guard:
    """A child gets this with its ``Process``, by fork or by pickle, and then shields itself."""

    def __init__(self) -> None:
        self.parent = os.getpid()

    def __reduce__(self) -> tuple[Callable[[int], None], tuple[int]]:
        return _guard, (self.parent,)


def _after_fork(_: object) -> None:
    if guard := current_process()._config.get("paft"):  # type: ignore[attr-defined]
        _guard(guard.parent)


register_after_fork(_Guard, _after_fork)


def _guard(parent: int) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, SHIELDED)
    forget_warning()
    if signal.getsignal(_WAKE) == signal.SIG_DFL:
        signal.signal(_WAKE, lambda *_: None)
    inherited: dict[int, object] = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    threads.start("paft-shield", partial(_take_signals, parent, inherited))
    shield()
    _mask_during(subprocess.Popen, "__init__", signal.SIG_UNBLOCK)  # a program has no such thread


def _take_signals(parent: int, inherited: dict[int, object]) -> None:
    """Ignore signals from outside until the parent exits, unless the child has a handler."""
    put_off = False
    while True:
        if put_off:
            got = signal.sigtimedwait(SHIELDED, _POLL_SECONDS)
        else:
            got = signal.sigwaitinfo(SHIELDED)
        if got:
            number = signal.SIGTERM if got.si_signo == TERMINATE else got.si_signo
            handler = signal.getsignal(number)
            asked = callable(handler) and handler is not inherited[number]
            if asked or got.si_pid in (parent, os.getpid()):
                _deliver(number, asked=asked)
            else:
                put_off = True
        elif _is_gone(parent):
            put_off = False
            _deliver(signal.SIGTERM, asked=False)


def _deliver(number: int, *, asked: bool) -> None:
    data = sys.modules.get("torch.utils.data")
    if number == signal.SIGTERM and not asked and data and data.get_worker_info():
        os._exit(0)  # as torch's handler does for the parent's signal
    with masked(signal.SIG_UNBLOCK):
        signal.raise_signal(number)
    # Python runs handlers on the main thread, which may be asleep in a system call.
    signal.pthread_kill(threading.main_thread().ident or 0, _WAKE)


def _is_gone(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return True
