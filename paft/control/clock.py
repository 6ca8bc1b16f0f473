"""A clock that stops when the process does, so that its own stop is not its peers' silence."""

import time

from paft.timing import LONGEST_TICK


class Clock:
    def __init__(self) -> None:
        self.now, self._read = 0.0, time.monotonic()

    def tick(self) -> None:
        before, self._read = self._read, time.monotonic()
        self.now += min(self._read - before, LONGEST_TICK)
