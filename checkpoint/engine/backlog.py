"""How uploads are getting on: when to give up waiting for them, and when to say so again."""

from .. import timing
from ..errors import CheckpointError


class Backlog:
    """It has no clock of its own. Slow work is waited for; work that keeps failing is not."""

    def __init__(self) -> None:
        self.failure: CheckpointError | None = None  # The last, if nothing was stored since.
        self._since: float | None = None  # From when a state has been waiting to be stored.
        self._progressed = self._reminded = 0.0
        self._failing: tuple[float, float] | None = None  # The first failed try, and the last.

    def began(self, now: float) -> None:
        if self._since is None:
            self._since = self._progressed = self._reminded = now

    def progressed(self, now: float) -> None:
        self._progressed = now

    def failed(self, now: float, error: CheckpointError) -> None:
        self.failure = error
        self._failing = (self._failing[0] if self._failing else now), now

    def stored(self, now: float) -> None:
        self.failure = self._since = self._failing = None
        self._progressed = now

    def start_waiting(self, now: float) -> None:
        self._progressed, self._failing = now, None

    def patience_left(self, now: float, timeout: float) -> float:
        """A try that makes progress may finish, but tries may not fail for over `timeout`."""
        if self._failing and self._failing[1] - self._failing[0] > timeout:
            return 0.0
        return self._progressed + timeout - now

    @property
    def cause(self) -> str:
        return str(self.failure or "storage or another rank does not answer")

    def reminder(self, now: float) -> str | None:
        if self._since is None or now - self._reminded < timing.REMINDER_INTERVAL:
            return None
        if self.failure is None and now - self._progressed < timing.REMINDER_INTERVAL:
            return None
        self._reminded = now
        return (
            f"no checkpoint has been stored for {now - self._since:.0f} s, so a crash would lose "
            f"the steps since the last one: {self.cause}"
        )
