"""Whether this worker leads, for the code that has no job at hand: trackers and the debugger."""

import os
import sys
from typing import Any

term = 0  # how often it has become the leader
leads = False
_terminal: int | None = None  # under --debug


def follow(now: bool) -> None:
    global leads, term
    term, leads = term + (now and not leads), now
    if _terminal is not None:
        with open(os.devnull) as nothing:  # noqa: PTH123
            os.dup2(_terminal if leads else nothing.fileno(), 0)


def debug() -> None:
    """From the next ``follow``, only the leader has the input, and others pass breakpoints."""
    import pdb

    global _terminal
    _terminal, stop = os.dup(0), pdb.Pdb.set_trace

    def set_trace(self: Any, frame: Any = None, **options: Any) -> None:
        if leads:
            stop(self, frame or sys._getframe(1), **options)

    debugger: Any = pdb.Pdb
    debugger.set_trace = set_trace
