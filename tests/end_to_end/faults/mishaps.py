"""Preloaded by the fork server, where it does what a test has asked for with a file."""

import errno
import os
import signal
import threading
from pathlib import Path

_fork, _start = os.fork, threading.Thread.start


def fork():
    if Path("no-forks").exists():
        raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))
    return _fork()


def start(thread):
    if Path(f"no-thread-{thread.name}-{os.environ.get('PAFT_REPLICA')}").exists():
        raise RuntimeError("can't start new thread")
    _start(thread)


os.fork, threading.Thread.start = fork, start

for request in sorted(Path().glob("while-importing-*")):
    request.unlink()
    if request.name.endswith("MemoryError"):
        raise MemoryError
    os.kill(os.getpid(), getattr(signal, request.name.rpartition("-")[2]))
