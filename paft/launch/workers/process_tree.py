"""Ties between a process and its descendants, so that none is left behind."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence

import psutil

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_LIBC = ctypes.CDLL(None)


def spawn(
    module: str,
    arguments: Iterable[object],
    output: Sequence[int | None],
    descriptors: Sequence[int],
    environment: dict[str, str] | None = None,
    stdin: int | None = subprocess.DEVNULL,
) -> subprocess.Popen[bytes]:
    """Run a module of paft in a session of its own. No file in the user's folder can shadow it."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *map(str, arguments)],
        stdin=stdin,
        stdout=output[0],
        stderr=output[1],
        pass_fds=descriptors,
        env=environment,
        start_new_session=True,
    )


def close_all(descriptors: Iterable[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def die_with(parent: int) -> None:
    _LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def wake_with_death_of_parent() -> None:
    """Have this process continued when its parent dies, so that it cleans up if stopped."""
    _LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGCONT)


def is_stopped(child: int) -> bool:
    try:
        return os.waitid(os.P_PID, child, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
    except ChildProcessError:  # it has just ended
        return False


def adopt_orphans() -> None:
    """Descendants whose parents die become this process's children, and so stay in its sight."""
    _LIBC.prctl(_PR_SET_CHILD_SUBREAPER, 1)


def signal_group(leader: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, number)


def end_descendants(patience: float = 10.0) -> None:
    """Kill and reap every descendant. Each round brings up the children of the last."""
    deadline = time.monotonic() + patience
    while (descendants := psutil.Process().children(recursive=True)) and (
        time.monotonic() < deadline
    ):
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(descendants, timeout=0.05)
