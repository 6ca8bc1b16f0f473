"""What happens once every member of a round has voted."""

from collections.abc import Callable

from paft import events
from paft.events import Cause
from paft.protocol import signals
from paft.protocol.course import Course
from paft.protocol.messages import Branch, State
from paft.protocol.peers import HangDetector
from paft.protocol.planning import Planner
from paft.protocol.recovery import Ending
from paft.protocol.roster import Effect, Roster
from paft.protocol.rounds import Round
from paft.protocol.rules import agreement


class Commits:
    def __init__(
        self,
        course: Course,
        roster: Roster,
        planner: Planner,
        watch: HangDetector,
        effects: list[Effect],
        name_branch: Callable[[], str],
    ) -> None:
        self._course, self._roster, self._planner = course, roster, planner
        self._watch, self._effects, self._name_branch = watch, effects, name_branch
        self._unverified: set[int] = set()
        self._reached: State | None = None

    def take_over(self, round_: Round) -> None:
        self._reached, self._unverified = round_.state, set(round_.shares)

    def commit(self, round_: Round, now: float) -> bool:
        """Open the next round, or finish. False if the members' states disagree."""
        if round_.state is None:
            self._begin_branch(round_, now)
            return True
        verdict = agreement.judge(round_.votes, self._unverified)
        if verdict.odd:
            keys = max(vote.differs for vote in round_.votes.values())
            text = "its state differs from its peers'" + (f" in {keys}" if keys else "")
            cause = Cause("corrupt", text, step=round_.step)
            for life in self._roster.in_order(set(verdict.odd)):
                self._roster.dismiss(life, cause, now)
            if verdict.spread:
                self._roster.dismiss_all(now)
            return False
        self._unverified = set() if verdict.agreed else set(round_.shares)
        if round_.kind == "train":
            self._commit_step(round_, round_.state, now, agreed=verdict.agreed)
        elif round_.kind == "check":
            self._planner.open(round_, round_.state, list(round_.shares), now)
        else:
            self._finish(round_)
        return True

    def _begin_branch(self, round_: Round, now: float) -> None:
        course, reached = self._course, self._reached
        found, same = agreement.newest(round_.votes)
        serial = max(found.latest_serial, reached.branch.serial if reached else 0) + 1
        parent = found.branch.name if found.branch else None
        branch = Branch(self._name_branch(), serial, parent, found.step)
        lost = max(0, reached.step - found.step) if reached else 0
        holders = [life for life in round_.shares if life in same]
        replicas = list(self._roster.replicas(holders).values())
        self._effects.append(
            events.Began(found.step, branch.name, found.source, replicas, course.began, lost)
        )
        course.began, self._unverified = True, set()
        course.choose_leader(holders)
        self._reached = State(branch, found.step, found.cursor)
        joiners = set(round_.shares) - same
        self._planner.open(round_, self._reached, list(round_.shares), now, joiners=joiners)

    def _commit_step(self, round_: Round, before: State, now: float, *, agreed: bool) -> None:
        course, roster = self._course, self._roster
        if agreed and round_.keepers:
            course.strikes.forget_before(before.step)
        cursor = before.cursor.after(round_.count, round_.missing)
        self._reached = State(before.branch, round_.step, cursor)
        self._account(round_, now)
        if any(vote.stop for vote in round_.votes.values()):
            course.end(Ending(round_.step))
        members = roster.retire(course.config.min_replicas, now)
        course.choose_leader([life for life in members if life not in roster.retiring] or members)
        self._planner.open(round_, self._reached, members, now, agreed=agreed)

    def _finish(self, round_: Round) -> None:
        course, roster = self._course, self._roster
        course.end(Ending(round_.step))
        assert course.ending
        self._effects.append(events.Finished(round_.step, course.ending.outcome))
        course.choose_leader([life for life in round_.shares if not roster.peers[life].status.left])
        course.finish(roster.replicas(round_.shares))

    def _account(self, round_: Round, now: float) -> None:
        peers, votes, step = self._roster.peers, round_.votes, round_.step
        self._effects.append(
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
        if round_.failed_at is None:
            self._watch.record(now - round_.opened)
        else:
            self._effects.append(events.Retried(step, len(votes), now - round_.failed_at))
        for life in votes:
            peers[life].commits += 1
            if peers[life].commits == 1:
                self._effects.append(signals.Contributed(life))
        for life, ratio in self._planner.record(votes).items():
            self._effects += [events.Slow(peers[life].replica, step, ratio), signals.Lagging(life)]
