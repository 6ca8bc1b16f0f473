"""What happens once every member of a round has voted."""

from collections.abc import Callable, Mapping
from typing import Any

from paft import events
from paft.events import Cause
from paft.protocol import signals
from paft.protocol.coordinator import dismissals, rollbacks
from paft.protocol.coordinator.audits import Audits
from paft.protocol.coordinator.planning import Planner
from paft.protocol.coordinator.rounds import Round
from paft.protocol.coordinator.state import CoordinatorState
from paft.protocol.history import BranchInfo, State
from paft.protocol.rules import agreement, replays
from paft.protocol.votes import Found, GroupVote, MergeVote, RestoreVote, SaveVote, TrainVote, Vote


class Commits:
    def __init__(
        self,
        state: CoordinatorState,
        planner: Planner,
        audits: Audits,
        name_branch: Callable[[], str],
    ) -> None:
        self._audits = audits
        self._crossed = 0  # bytes of merges, which count for the next step
        self._state, self._planner, self._name_branch = state, planner, name_branch
        self._unverified: set[int] = set()
        self._joined: set[int] = set()  # their first update here was that of the last step
        self._reached: State | None = None

    def take_over(self, round_: Round) -> None:
        self._reached, self._unverified = round_.state, set(round_.shares)

    def commit(self, round_: Round, now: float) -> bool:
        """Open the next round, or finish. False if the members' states or gradients disagree."""
        state = self._state
        if (agreed := self._compare(round_, now)) is None:
            return False
        counts = round_.kind == "train" and not self._is_past_the_end(round_)
        audited = counts and state.settings and state.settings.audit_every
        if audited and not self._audits.pass_(round_, now):
            return False
        self._unverified = set(round_.shares) if round_.state and not agreed else set()
        self._joined = set(round_.healed) if counts else set()
        if round_.state is None:
            return self._begin_branch(round_, now)
        state.groups.record(votes := round_.votes_of(GroupVote))
        if diverged := max(vote.diverged for vote in votes.values()):
            state.end(round_.step, "failed", diverged)
        if counts:
            self._commit_step(round_, round_.state, now, agreed=agreed)
        elif round_.kind == "train":
            state.choose_leader(state.in_loop(sorted(state.stopped)))
            back = round_.state
            state.open(self._planner.next_round(round_, back, now, joiners=round_.shares))
        elif round_.kind == "save" and not state.requests and state.is_closing(round_.step):
            self._finish(round_)
        else:
            self._go_on(round_, now)
        state.committed()
        return True

    def _compare(self, round_: Round, now: float) -> bool | None:
        """Whether all digests agreed. None if members were dismissed for theirs."""
        state, votes = self._state, round_.votes_of(GroupVote)
        verdicts = [
            agreement.judge({life: votes[life] for life in own}, self._unverified)
            for own in state.groups.split(votes)
        ]
        if odd := [life for verdict in verdicts for life in verdict.odd]:
            keys = max(vote.differs for vote in votes.values())
            where = f" in {keys}" if keys else ""
            if strays := self._strays(votes):
                for life in state.in_order(strays):
                    text = replays.STRAYED.format(where)
                    state.dismiss(life, Cause("differs", text, step=round_.step), now)
                return None
            text = f"its state differs from its peers'{where}"
            for life in state.in_order(odd):
                state.dismiss(life, Cause("corrupt", text, step=round_.step), now)
            if any(verdict.spread for verdict in verdicts):
                state.dismiss_all(now)
            return None
        return all(verdict.agreed for verdict in verdicts)

    def _strays(self, votes: Mapping[int, GroupVote]) -> list[int]:
        """Those that joined in the last step and alone differ now. Their gradients were checked."""
        strays = []
        for own in self._state.groups.split(votes):
            digests = {votes[life].digest for life in own if life not in self._joined}
            if len(digests) != 1:
                return []
            strays += [life for life in own if votes[life].digest not in digests]
        return strays

    def _go_on(self, round_: Round, now: float) -> None:
        """After a round that takes no step."""
        state, votes = self._state, round_.votes
        self._crossed += sum(vote.crossed for vote in round_.votes_of(MergeVote).values())
        if any(vote.stop for vote in votes.values()):
            state.end(round_.step)
        if round_.kind == "save" and state.requests and state.requests[0].decided:
            state.answer()
        elif round_.lists and state.requests and rollbacks.decide(state, round_, now):
            return
        self._open_after(round_, votes[min(votes)], now)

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

    def _begin_branch(self, round_: Round, now: float) -> bool:
        """A new name for what follows, so that no state of the abandoned steps can pass for it."""
        state, reached = self._state, self._reached
        preferred = sorted(round_.shares, key=lambda life: life != state.leader)
        cast = round_.votes_of(RestoreVote)
        votes = {life: cast[life] for life in preferred}
        if refusal := state.groups.refusal(votes):
            state.fail(refusal)
            return False
        went_back = state.groups.limit or state.rollbacks
        chosen = None if state.groups.missing(votes) else state.groups.choose(votes)
        if not chosen:
            state.note(state.groups.say_limit())
        if not chosen or chosen[0].source == "nothing":
            state.dismiss_all(now)
            return False
        found, same = chosen
        if state.groups.independent and state.groups.released and not state.is_closing(found.step):
            state.fail("the last state was lost after the job had ended; give it a checkpoint_dir")
            return False
        state.inherit(found.rollbacks)
        state.groups.begin_branch(found, votes)
        serials = found.latest_serial, reached.branch.serial if reached else 0
        serial = max([max(serials) + 1, *(each.serial for each in state.rollbacks)])
        # An empty name says that the run is not new, though it begins from scratch.
        parent = found.branch.name if found.branch else "" if went_back else None
        branch = BranchInfo(self._name_branch(), serial, parent, found.step)
        holders = [life for life in round_.shares if life in same]
        state.begin_branch(serial, found.step)
        self._announce(branch, found, holders)
        state.choose_leader(holders)
        self._reached = State(branch, found.step, found.cursor, state.rollbacks)
        self._open_after(round_, round_.votes[holders[0]], now, joiners=set(round_.shares) - same)
        state.committed()
        return True

    def _announce(self, branch: BranchInfo, found: Found, holders: list[int]) -> None:
        state, why = self._state, {}
        lost = max(0, self._reached.step - found.step) if self._reached else 0
        replicas = list(state.replicas(holders).values())
        if state.requests and (request := state.requests[0]).decided:
            reason = "miscomputed" if request.by == "audit" else "asked"
            why = dict[str, Any](reason=reason, skipped=request.skip)
        began = found.step, branch.name, found.source, replicas, state.began, lost
        state.emit(events.Began(*began, **why))
        if not state.began:
            state.note(state.groups.say_at_launch())

    def _commit_step(self, round_: Round, before: State, now: float, *, agreed: bool) -> None:
        state = self._state
        if agreed and round_.savers:
            state.strikes.forget_before(before.step)
        self._reached = before.after(round_.count, round_.missing)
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
        state.add_to_ending(max(vote.rescued for vote in round_.votes_of(SaveVote).values()))
        if any(vote.stop for vote in round_.votes.values()):
            state.note_stop()
        assert state.ending
        state.note(state.groups.say_at_end(round_.shares))
        state.emit(events.Finished(round_.step, state.ending.outcome))
        state.choose_leader(state.in_loop(round_.shares))
        state.finish(state.replicas(round_.shares))

    def _account(self, round_: Round, now: float) -> None:
        state, votes, step = self._state, round_.votes_of(TrainVote), round_.step
        state.emit(
            events.Committed(
                step,
                replicas=len(votes),
                microbatches=round_.count - len(round_.missing),
                seconds=now - round_.opened,
                retries=round_.retries,
                joiners=len(round_.healed),
                stall=max(vote.stall for vote in votes.values()),
                crossed=self._crossed + sum(vote.crossed for vote in votes.values()),
                audit=max(vote.replaying for vote in votes.values()),
                capped=max(vote.capped for vote in votes.values()),
                **state.maps.account(round_, now, state.config.replicas),
            )
        )
        self._crossed = 0
        if round_.failed_at is not None:
            state.emit(events.Retried(step, len(votes), now - round_.failed_at))
        for life in votes:
            if state.peers[life].count_commit() == 1:
                state.emit(signals.Contributed(life))
        for life, ratio in self._planner.record(round_, now).items():
            slow = events.Slow(state.peers[life].replica, step, ratio)
            state.emit(slow, signals.Lagging(life, votes[life].slowest))
