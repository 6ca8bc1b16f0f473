"""What happens once every member of a round has voted."""

from collections.abc import Callable
from typing import Any

from paft import events
from paft.events import Cause
from paft.protocol import signals
from paft.protocol.coordinator import dismissals
from paft.protocol.coordinator.planning import Planner
from paft.protocol.coordinator.rounds import Round
from paft.protocol.coordinator.state import CoordinatorState
from paft.protocol.messages import BranchInfo, State, Vote
from paft.protocol.rules import agreement


class Commits:
    def __init__(
        self, state: CoordinatorState, planner: Planner, name_branch: Callable[[], str]
    ) -> None:
        self._state, self._planner, self._name_branch = state, planner, name_branch
        self._unverified: set[int] = set()
        self._reached: State | None = None

    def take_over(self, round_: Round) -> None:
        self._reached, self._unverified = round_.state, set(round_.shares)

    def commit(self, round_: Round, now: float) -> bool:
        """Open the next round, or finish. False if the members' states disagree."""
        state = self._state
        verdict = agreement.judge(round_.votes if round_.state else {}, self._unverified)
        if verdict.odd:
            keys = max(vote.differs for vote in round_.votes.values())
            text = "its state differs from its peers'" + (f" in {keys}" if keys else "")
            for life in state.in_order(verdict.odd):
                state.dismiss(life, Cause("corrupt", text, step=round_.step), now)
            if verdict.spread:
                state.dismiss_all(now)
            return False
        self._unverified = set(round_.shares) if round_.state and not verdict.agreed else set()
        if round_.state is None:
            self._begin_branch(round_, now)
        elif round_.kind == "train" and self._is_past_the_end(round_):
            state.choose_leader(sorted(state.stopped))
            back = round_.state
            state.open(self._planner.next_round(round_, back, now, joiners=round_.shares))
        elif round_.kind == "train":
            self._commit_step(round_, round_.state, now, agreed=verdict.agreed)
        elif round_.kind == "check":
            state.open(self._planner.next_round(round_, round_.state, now))
        else:
            self._finish(round_)
        state.committed()
        return True

    def _is_past_the_end(self, round_: Round) -> bool:
        """A loop cannot be left in the middle of a step, so its members take it, and heal back."""
        ending = self._state.ending
        return bool(ending and ending.outcome == "done" and ending.step < round_.step)

    def _open_after(self, last: Round, vote: Vote, now: float, **fields: Any) -> None:
        assert self._reached
        if vote.room == 0:
            self._state.end(self._reached.step)
        self._state.open(
            self._planner.next_round(last, self._reached, now, room=vote.room, **fields)
        )

    def _begin_branch(self, round_: Round, now: float) -> None:
        state, reached = self._state, self._reached
        preferred = sorted(round_.shares, key=lambda life: life != state.leader)
        found, same = agreement.newest({life: round_.votes[life] for life in preferred})
        serial = max(found.latest_serial, reached.branch.serial if reached else 0) + 1
        parent = found.branch.name if found.branch else None
        branch = BranchInfo(self._name_branch(), serial, parent, found.step)
        lost = max(0, reached.step - found.step) if reached else 0
        holders = [life for life in round_.shares if life in same]
        replicas = list(state.replicas(holders).values())
        state.emit(events.Began(found.step, branch.name, found.source, replicas, state.began, lost))
        state.choose_leader(holders)
        self._reached = State(branch, found.step, found.cursor)
        self._open_after(round_, round_.votes[holders[0]], now, joiners=set(round_.shares) - same)

    def _commit_step(self, round_: Round, before: State, now: float, *, agreed: bool) -> None:
        state = self._state
        if agreed and round_.savers:
            state.strikes.forget_before(before.step)
        cursor = before.cursor.after(round_.count, round_.missing)
        self._reached = State(before.branch, round_.step, cursor)
        self._account(round_, now)
        if any(vote.stop for vote in round_.votes.values()):
            state.end(round_.step)
        for life, cause, _ in dismissals.retired(state, now):
            round_.release(life)
            state.dismiss(life, cause, now)
        members = list(round_.shares)
        state.choose_leader([life for life in members if life not in state.retiring] or members)
        self._open_after(round_, round_.votes[min(round_.votes)], now, agreed=agreed)

    def _finish(self, round_: Round) -> None:
        state = self._state
        state.end(round_.step)
        assert state.ending
        state.emit(events.Finished(round_.step, state.ending.outcome))
        state.choose_leader([life for life in round_.shares if not state.peers[life].status.left])
        state.finish(state.replicas(round_.shares))

    def _account(self, round_: Round, now: float) -> None:
        state, votes, step = self._state, round_.votes, round_.step
        state.emit(
            events.Committed(
                step,
                replicas=len(votes),
                microbatches=round_.count - len(round_.missing),
                seconds=now - round_.opened,
                retries=round_.retries,
                joiners=len(round_.healed),
                stall=max(vote.stall for vote in votes.values()),
            )
        )
        if round_.failed_at is not None:
            state.emit(events.Retried(step, len(votes), now - round_.failed_at))
        for life in votes:
            if state.peers[life].count_commit() == 1:
                state.emit(signals.Contributed(life))
        for life, ratio in self._planner.record(votes).items():
            slow = events.Slow(state.peers[life].replica, step, ratio)
            state.emit(slow, signals.Lagging(life, votes[life].slowest))
