"""Notices the moment at which a script leaves the step loop before its end, and how."""

import dis
import inspect
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Generic, TypeVar

T = TypeVar("T")

# The instructions with which a loop drops its iterator at a `break`, a `return` or its end.
_ORDERLY = {"POP_TOP", "POP_ITER", "FOR_ITER", "END_FOR"}


class Watched(Generic[T]):
    """An iterator that calls ``left(raised)`` when a ``for`` over it is left.

    Each loop gets a generator of its own, which is closed even if the script, or a progress bar,
    still holds this object.
    """

    def __init__(self, items: Iterator[T], left: Callable[[bool], None]) -> None:
        self._items, self._left = items, left

    def __next__(self) -> T:
        return next(self._items)

    def __iter__(self) -> Iterator[T]:
        for item in self._items:
            try:
                yield item
            except GeneratorExit:
                self._left(_is_unwinding())
                raise


def _is_unwinding() -> bool:
    """A closing generator is not told why, so look at what the loop's frame is executing."""
    frame: FrameType | None = sys._getframe(1).f_back
    while frame and dis.opname[frame.f_code.co_code[frame.f_lasti]] not in _ORDERLY:
        if not frame.f_code.co_flags & inspect.CO_GENERATOR:
            return True
        frame = frame.f_back  # a wrapper, which is being closed too
    return False
