"""What the coordinator knows of each life, and the watch for hangs among them."""

from collections import deque
from dataclasses import dataclass

from paft.events import Cause
from paft.protocol.messages import Status

MIN_TIMEOUT = 30.0
FIRST_TIMEOUT = 600.0  # a life's first step may compile and warm up
FIRST_FACTOR = 4  # the same allowance, for a timeout that the user chose
STEP_FACTOR = 10
LAST_FACTOR = 10  # dropping the last intact replica costs a rollback, so slowness is not enough


@dataclass
class Peer:
    status: Status
    hosts: tuple[str, ...]
    arrived: float
    heard: float
    moved: float
    greeted: float = float("-inf")
    admitted: float = 0.0
    commits: int = 0
    uploading: bool = False

    @property
    def replica(self) -> int:
        return self.status.replica

    def update(self, status: Status, now: float) -> None:
        if status.activity.progress != self.status.activity.progress:
            self.moved = now
        if status.vote:
            self.uploading = status.vote.uploading
        self.status, self.heard = status, now


class HangDetector:
    def __init__(self) -> None:
        self.chosen: float | None = None
        self._steps: deque[float] = deque(maxlen=100)

    def record(self, seconds: float) -> None:
        self._steps.append(seconds)

    @property
    def timeout(self) -> float:
        return self.chosen or max(MIN_TIMEOUT, STEP_FACTOR * max(self._steps, default=0.0))

    @property
    def overdue(self) -> float:
        """How long a step may take before links are tested."""
        return 1.0 + 2 * (self._steps[-1] if self._steps else 1.0)

    def hang(self, peer: Peer, step: int, now: float, *, last: bool) -> Cause | None:
        """Blame a peer that neither moves nor is known to be waiting for others."""
        activity = peer.status.activity
        idle = now - (peer.heard if activity.waiting else peer.moved)
        if idle < (self.chosen or MIN_TIMEOUT):
            return None
        limit = self.timeout * (LAST_FACTOR if last else 1)
        if peer.commits < 2:  # its first step's body comes after its first commit
            limit = max(limit, FIRST_FACTOR * self.chosen if self.chosen else FIRST_TIMEOUT)
        if idle < max(limit, activity.allowance):
            return None
        return Cause(
            "hang",
            f"no progress for {idle:.0f} s",
            step=step,
            microbatch=activity.microbatch,
            samples=activity.samples,
            unnoticed=idle,
        )
