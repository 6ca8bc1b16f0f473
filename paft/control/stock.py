"""Memory that is used again in the next step. A fresh page costs more than sending its bytes."""

import weakref
from collections import deque

import numpy as np
from numpy.typing import NDArray

Memory = NDArray[np.uint8]

_LEAST = 1 << 20  # bytes; the heap serves smaller buffers well


class Stock:
    """A buffer comes back by itself once nothing refers to it. One thread at a time may take."""

    def __init__(self) -> None:
        self._returned: deque[Memory] = deque()  # by any thread, at any moment
        self._free: list[Memory] = []
        self._idle: list[Memory] = []

    def take(self, nbytes: int) -> Memory:
        if nbytes < _LEAST:
            return np.empty(nbytes, np.uint8)
        self._collect()
        for free in self._idle, self._free:
            fits = [(len(each), at) for at, each in enumerate(free) if 1 <= len(each) / nbytes < 2]
            if fits:
                whole = free.pop(min(fits)[1])
                break
        else:
            whole = np.empty(nbytes, np.uint8)
        # Views of this array refer to it, where those of a slice would refer to the whole.
        lent = np.frombuffer(whole.data[:nbytes], np.uint8)
        weakref.finalize(lent, self._returned.append, whole)
        return lent

    def trim(self) -> None:
        """Free what has lain unused since the last call."""
        self._collect()
        self._idle, self._free = self._free, []

    def _collect(self) -> None:
        while self._returned:
            self._free.append(self._returned.popleft())
