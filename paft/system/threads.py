"""Threads whose failure is never silent."""

import mmap
import os
import threading
import traceback
from collections.abc import Callable
from typing import NoReturn

from paft.system.shortage import summary

_ROOM = 16 << 20  # a stack, and the thread's first frames


class ThreadError(Exception):
    """One of paft's threads could not start, or has failed. This process cannot go on."""

    def __init__(self, thread: str, cause: BaseException) -> None:
        super().__init__(f"the thread {thread} failed: {summary(cause)}")
        self.__cause__ = cause


def start(
    name: str, run: Callable[[], None], on_failure: Callable[[ThreadError], None] | None = None
) -> threading.Thread:
    """Start a daemon. If it raises, and ``on_failure`` is None or raises too, the process exits."""

    def guarded() -> None:
        try:
            try:
                run()
            except BaseException as error:
                if on_failure is None:
                    raise
                on_failure(error if isinstance(error, ThreadError) else ThreadError(name, error))
        except BaseException:
            _exit_with_traceback()

    try:
        # Thread.start() waits for ever if the thread gets a stack and then no memory for a frame.
        mmap.mmap(-1, _ROOM, flags=mmap.MAP_PRIVATE).close()
        thread = threading.Thread(target=guarded, name=name, daemon=True)
        thread.start()
    except (OSError, RuntimeError, MemoryError) as error:
        raise ThreadError(name, error) from error
    return thread


def _exit_with_traceback() -> NoReturn:
    try:
        os.write(2, traceback.format_exc().encode(errors="backslashreplace"))
    finally:
        os._exit(1)
