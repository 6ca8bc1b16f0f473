"""Members that stand still, and rounds that fail or stand still although every member lives."""

from collections import Counter, deque
from collections.abc import Iterator

from paft.events import Cause
from paft.protocol import signals
from paft.protocol.coordinator.dismissals import Dismissal, most_expendable
from paft.protocol.coordinator.rounds import Round
from paft.protocol.coordinator.state import CoordinatorState, Peer
from paft.timing import FIRST_HANG_TIMEOUT, HOST_SILENCE, MIN_HANG_TIMEOUT, REGROUP_PAUSE

FIRST_FACTOR = 4  # the same allowance, for a timeout that the user chose
STEP_FACTOR = 10
LAST_FACTOR = 10  # dropping the last intact replica costs a rollback, so slowness is not enough
HEAL_FACTOR = 10  # no data moves while a joiner makes room for the state, or loads it
TRIES = 4


class HangDetector:
    """Data that arrives counts as a member's progress, so a slow transfer is no hang."""

    def __init__(self, state: CoordinatorState) -> None:
        self._state = state
        self._steps: deque[float] = deque(maxlen=100)
        self._tries = 0
        self._issued = self._probed = 0.0
        self._trouble: tuple[float, str] | None = None

    def issued(self, now: float) -> None:
        self._issued, self._probed, self._trouble = now, now, None

    def committed(self, round_: Round, now: float) -> None:
        self._tries = 0
        if round_.kind == "train" and round_.failed_at is None:
            self._steps.append(now - round_.opened)

    def troubled(self, text: str, now: float) -> None:
        self._trouble = self._trouble or (now, text)

    def hung(self, round_: Round, now: float) -> Iterator[Dismissal]:
        """Blame a member that neither moves nor is known to be waiting for others."""
        for life in self._state.members():
            peer = self._state.peers[life]
            activity = peer.status.activity
            idle = now - (peer.heard if activity.waiting else peer.moved)
            least = self._state.config.hang_timeout or MIN_HANG_TIMEOUT
            if now - peer.heard > HOST_SILENCE:  # its host may be silent, which has its own limit
                least = max(least, self._state.config.host_timeout)
            if idle >= least and idle >= self._limit(peer, last=self._state.is_last(life)):
                where = activity.rank, None, round_.step, activity.microbatch, activity.samples
                text = f"no progress for {idle:.0f} s"
                yield Dismissal(life, Cause("hang", text, *where, unnoticed=idle))

    def stalled(self, round_: Round, now: float) -> Iterator[Dismissal]:
        """Regroup a bounded number of times, and then make the group smaller."""
        if not round_.plans or round_.voted or round_.kind == "restore":
            return
        since, what = self._trouble or (now, "")
        failed = now - since >= REGROUP_PAUSE * 2**self._tries
        overdue = now - self._probed >= 1.0 + 2 * (self._steps[-1] if self._steps else 1.0)
        if len(round_.shares) > 1 and (failed or overdue):
            self._probed = now
            self._state.emit(signals.Overdue(tuple(round_.shares)))
        patience = max(self._timeout, MIN_HANG_TIMEOUT) * (HEAL_FACTOR if round_.joiners else 1)
        peers = (self._state.peers[life] for life in round_.shares)
        if not failed and (
            now - self._issued < patience
            or any(p.moved > now - patience or not p.status.activity.waiting for p in peers)
        ):
            return
        self._tries += 1
        round_.void(now)
        what = what if failed else f"all waited for {patience:.0f} s"
        if self._tries < TRIES:
            self._state.note(f"step {round_.step}: every replica lives, but {what}; regrouping")
        elif (victim := most_expendable(self._state, Counter(list(round_.shares)))) is not None:
            self._tries = 0
            yield Dismissal(victim, Cause("link", f"regrouped {TRIES} times: {what}"))

    @property
    def _timeout(self) -> float:
        adapted = max(MIN_HANG_TIMEOUT, STEP_FACTOR * max(self._steps, default=0.0))
        return self._state.config.hang_timeout or adapted

    def _limit(self, peer: Peer, *, last: bool) -> float:
        limit = self._timeout * (LAST_FACTOR if last else 1)
        chosen = self._state.config.hang_timeout
        if peer.commits < 2:  # its first step's body comes after its first commit
            limit = max(limit, FIRST_FACTOR * chosen if chosen else FIRST_HANG_TIMEOUT)
        if not chosen and (maps := self._state.maps).is_at_item(peer.status.life):
            limit = max(limit, STEP_FACTOR * maps.longest or FIRST_HANG_TIMEOUT)
        return max(limit, peer.status.activity.allowance)
