"""When a state is verified, snapshotted and checkpointed, and by whom."""

import statistics
from collections import deque
from collections.abc import Collection, Mapping

from paft.protocol.messages import JobSettings, Keep, Vote

SNAPSHOT_SHARE = 0.01  # of training time
COPY_STALL = 0.05  # of a step: the most for which a copy in every step may hold training
BRIEF_STALL = 0.02  # seconds: on a busy host, listing a small state's tensors may take this long
COPY_TRIES = 8
CHECKED_STEPS = 32  # Before a clean audit, replayed to show that a fault had not begun by then.


class Cadence:
    """Verified snapshots are spaced by their cost. Between them, plain copies are cheaper."""

    def __init__(self) -> None:
        self._last = self._last_copy = float("-inf")
        self._costs: deque[float] = deque(maxlen=3)
        self._copy_costs: deque[float] = deque(maxlen=3)
        self._too_dear = 0  # copies in a row, so that one slow moment does not end them
        self._uploading = False

    def record(self, votes: Collection[Vote], seconds: float, *, verified: bool) -> None:
        """Of a step that took so long."""
        self._uploading = any(vote.uploading for vote in votes)
        saver = max(votes, key=lambda vote: vote.snapshot_cost)
        if cost := saver.snapshot_cost:
            (self._costs if verified else self._copy_costs).append(cost)
        if cost and not verified:
            allowed = max(COPY_STALL * seconds, min(BRIEF_STALL, saver.pace / 4))
            cheap = saver.stall <= allowed and cost <= seconds
            self._too_dear = 0 if cheap else self._too_dear + 1

    def copies(self, settings: JobSettings, now: float) -> bool:
        """Whether a state that is not to be kept otherwise gets an unverified snapshot."""
        cost = statistics.median_low(self._copy_costs or [0.0])
        spaced = (now - self._last_copy) * SNAPSHOT_SHARE >= cost
        if due := settings.snapshot_every is None and (self._too_dear < COPY_TRIES or spaced):
            self._last_copy = now
        return due

    @property
    def _copies_each_step(self) -> bool:
        return bool(self._copy_costs) and self._too_dear < COPY_TRIES

    def keep(self, settings: JobSettings, step: int, now: float) -> Keep:
        """Where the state after ``step`` goes."""
        keep: Keep = ""
        if is_due(step, settings.checkpoint_every):
            keep = "storage"
        elif settings.snapshot_every != 0 and is_due(step, anchors_every(settings)):
            keep = "memory"
        elif settings.snapshot_every is None:
            # One slow snapshot must not put the next a hundred times as far off.
            cost = statistics.median_low(self._costs or [0.0])
            spaced = (now - self._last) * SNAPSHOT_SHARE >= cost
            # It would take the buffer that copies need while another is being uploaded.
            keep = "memory" if spaced and not (self._uploading and self._copies_each_step) else ""
        elif is_due(step, settings.snapshot_every):
            keep = "memory"
        if keep:
            self._last = now
        return keep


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


def savers(
    keep: Keep, leader: int | None, hosts: Mapping[int, tuple[str, ...]], homes: Mapping[int, int]
) -> dict[int, Keep]:
    """The leader stages the state, and so does a replica that is unlikely to be lost with it.

    ``hosts`` gives the host of each rank of the intact replicas, and ``homes`` their buildings.
    """

    def closeness(life: int) -> tuple[bool, int]:
        return homes[life] == homes[first], len(set(hosts[first]).intersection(hosts[life]))

    first = leader if leader is not None and leader in hosts else next(iter(hosts))
    apart = [life for life in hosts if all(map(str.__ne__, hosts[life], hosts[first]))]
    second = min(apart, key=closeness, default=None)
    return {first: keep} if second is None else {first: keep, second: "memory"}
