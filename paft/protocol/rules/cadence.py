"""When a state is verified, snapshotted and checkpointed."""

import statistics
from collections import deque
from collections.abc import Collection

from paft.protocol.history import Keep
from paft.protocol.settings import JobSettings
from paft.protocol.votes import TrainVote

SNAPSHOT_SHARE = 0.01  # of training time
SNAPSHOT_STALL = 0.05  # of a step: the most for which one in every step may hold training
BRIEF_STALL = 0.02  # seconds: on a busy host, listing a small state's tensors may take this long
SNAPSHOT_TRIES = 8
CHECKED_STEPS = 32  # Before a clean audit, replayed to show that a fault had not begun by then.


class Cadence:
    """A snapshot is taken in every step while that is cheap. Otherwise they are spaced by the time
    for which one holds training up, so that a longer copy in the background costs no steps."""

    def __init__(self) -> None:
        self._last = float("-inf")
        self._delays: deque[float] = deque(maxlen=3)
        self._too_costly = 0  # snapshots in a row, so that one slow moment does not end them
        self._told = 1

    def record(self, votes: Collection[TrainVote], seconds: float) -> None:
        """Of a step that took so long."""
        saver = max(votes, key=lambda vote: vote.snapshot_cost)
        if saver.snapshot_cost:
            # On a GPU the optimizer waits for what is left of the copy, and the host sees no stall.
            self._delays.append(delay := max(saver.stall, saver.snapshot_cost - seconds))
            allowed = max(SNAPSHOT_STALL * seconds, min(BRIEF_STALL, saver.pace / 4))
            self._too_costly = 0 if delay <= allowed else self._too_costly + 1

    def steps_at_risk(self, settings: JobSettings, seconds: float) -> int | None:
        """How many such steps a rollback would repeat, if that has halved or doubled."""
        steps = 1 + int(self._pause / seconds) if seconds else 1
        steps = min(steps, settings.checkpoint_every or steps)
        if settings.snapshot_every is not None or self._told / 2 < steps < self._told * 2:
            return None
        self._told = steps
        return steps

    @property
    def _pause(self) -> float:
        """Between snapshots. One slow one must not put the next a hundred times as far off."""
        is_cheap = self._too_costly < SNAPSHOT_TRIES
        return 0.0 if is_cheap else statistics.median_low(self._delays) / SNAPSHOT_SHARE

    def keep(self, settings: JobSettings, step: int, now: float) -> Keep:
        """Where the state after ``step`` goes."""
        keep: Keep = ""
        is_rested = settings.snapshot_every is None and now - self._last >= self._pause
        if is_due(step, settings.checkpoint_every):
            keep = "storage"
        elif is_snapshot_due(settings, step) or is_rested:
            keep = "memory"
        if keep:
            self._last = now
        return keep


def is_snapshot_due(settings: JobSettings, step: int) -> bool:
    """Whether the settings ask for it. Any other is left out while uploads hold the buffers."""
    periods = anchors_every(settings), settings.snapshot_every or 0
    return settings.snapshot_every != 0 and any(is_due(step, every) for every in periods)


def is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def anchors_every(settings: JobSettings) -> int:
    """Without storage, the snapshots of these steps are what an audit can roll back to."""
    every = 0 if settings.checkpoint_every else settings.audit_every
    return every and every * -(-CHECKED_STEPS // every)


def ladder(step: int, every: int) -> set[int]:
    """Multiples of ``every`` at doubling distances. One that drops out never comes back."""
    spans = (every << level for level in range((step // every).bit_length()))
    return {(step // span - back) * span for span in spans for back in (0, 1)}
