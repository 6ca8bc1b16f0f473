"""Keeps a round going: starts the first, mends one that has lost members, or rolls back."""

from collections.abc import Callable

from paft import events
from paft.events import Cause
from paft.protocol.commits import Commits
from paft.protocol.course import Course
from paft.protocol.messages import Status
from paft.protocol.peers import HangDetector
from paft.protocol.planning import Planner
from paft.protocol.recovery import Ending, Resumed
from paft.protocol.roster import Effect, Roster, Send
from paft.protocol.rounds import Round
from paft.protocol.stalls import Stalls

GATHER_AT_LAUNCH = 30.0  # seconds to wait for replicas that are starting, once one is ready
GATHER_AT_ROLLBACK = 2.0
LAST_HEAL = 2.0  # seconds for a joiner to show that it had everything when its last donor died
SHORT_HANDED = 3600.0  # seconds to wait for --min-replicas


class History:
    def __init__(
        self,
        epoch: int,
        course: Course,
        roster: Roster,
        effects: list[Effect],
        name_branch: Callable[[], str],
    ) -> None:
        self._course, self._roster, self._effects = course, roster, effects
        self._watch = HangDetector()
        self._stalls = Stalls(roster, self._watch, effects)
        self._planner = Planner(epoch, course, roster)
        self._commits = Commits(course, roster, self._planner, self._watch, effects, name_branch)
        self._last_loss: Cause | None = None
        self._short_since: float | None = None
        self._orphaned_since: float | None = None
        self.preempted = False

    def take(self, life: int, status: Status, now: float) -> None:
        roster, round_ = self._roster, self._roster.round
        if not round_ or life not in round_.shares:
            return
        if status.fatal:
            self._course.fail(status.fatal)
            return
        plan = round_.plans.get(life)
        holds = round_.state is not None and status.holds == round_.state.id
        if holds and life in round_.joiners:
            self._healed(life, round_, now)
        if holds and round_.kind == "train" and status.split:
            self._course.end(Ending(round_.step))
            roster.dismiss(life, Cause("drain", "only some of its ranks left the loop"), now)
            if not roster.intact():
                self._course.end(Ending(round_.step - 1))
        elif holds and round_.kind == "train" and status.quit:
            self._course.end(Ending(round_.step))
            round_.remove(life, now)
            roster.parked.add(life)
        elif plan and status.vote and status.vote.plan == plan.id:
            round_.votes[life] = status.vote
        elif plan and status.trouble and status.heard == plan.id:
            self._stalls.troubled(status.trouble, now)

    def resume(self, resumed: Resumed, now: float) -> None:
        round_ = resumed.round
        self._roster.round, self._roster.parked = round_, resumed.parked
        self._commits.take_over(round_)
        if resumed.parked:
            self._course.end(Ending(round_.step))
        if round_.voted and not self._is_short(round_, resumed.planned):
            self._commits.commit(round_, now)
        else:
            round_.void(now)

    def watch(self, now: float) -> None:
        self._watch.chosen = self._course.config.hang_timeout
        if self._roster.round:
            self._roster.dismiss_hung(self._watch, now)
            self._stalls.check(now)

    def advance(self, now: float) -> None:
        course, roster = self._course, self._roster
        if (round_ := roster.round) and round_.voted and not self._is_short(round_):  # noqa: SIM102
            if self._commits.commit(round_, now):
                self._stalls.committed()
                self._last_loss = None
        self._count_losses()
        if self.preempted and not course.over:
            course.end(Ending(roster.round.step if roster.round else 0, "preempted"))
        if roster.round:
            self._mend(roster.round, now)
        if roster.round is None:
            self._start(now)
        if round_ := roster.round:
            self._reinforce(round_, now)
            if round_.intact and not round_.plans:
                self._planner.issue(round_)
                self._effects += [Send(life, plan) for life, plan in round_.plans.items()]
                self._stalls.issued(now)

    def _count_losses(self) -> None:
        for cause in self._roster.losses:
            if cause.microbatch is not None:
                self._course.strike(cause)
            elif cause.kind != "rollback":
                self._last_loss = cause  # all replicas meet it at once, so a rollback counts it
                if text := self._course.strikes.add_to_streak(cause):
                    self._course.end(Ending((cause.step or 1) - 1, "failed", text))
        self._roster.losses.clear()

    def _mend(self, round_: Round, now: float) -> None:
        """Go on with whoever holds the state, or give it up."""
        roster, ending = self._roster, self._course.ending
        if round_.state is None:
            roster.round = round_ if round_.shares else None
        elif round_.intact or roster.parked:
            self._orphaned_since = None
            doomed = bool(ending and ending.outcome == "failed" and ending.step < round_.step)
            if round_.kind == "train" and (doomed or not round_.intact):
                self._course.end(Ending(round_.state.step))
                self._planner.abandon(round_, now)
        else:
            self._orphaned_since = self._orphaned_since or now
            hopeful = any(not roster.peers[life].status.trouble for life in round_.shares)
            if hopeful and now - self._orphaned_since < LAST_HEAL:
                return
            roster.dismiss_all(now)
            roster.round = self._orphaned_since = None
            if self._last_loss:
                self._course.strike(self._last_loss)
                self._last_loss = None

    def _start(self, now: float) -> None:
        """Have the waiting replicas restore the newest state that they can find."""
        course, roster = self._course, self._roster
        settings, ending, config = course.settings, course.ending, course.config
        ready = [life for life in roster.newcomers() if life not in course.farewells]
        if ending and ending.outcome != "done":
            if course.over:
                course.bid_farewell(ready)
            elif not (course.began and settings and settings.checkpoint_every):
                course.finish(roster.replicas(ready))  # there is nothing to store
            if course.over:
                return
        if not settings or not ready or (course.over and roster.intact()):
            return
        if config.replicas > settings.microbatches:
            course.fail(
                f"{config.replicas} replicas cannot share {settings.microbatches} microbatches a "
                "step: use fewer replicas, a larger batch_size or a smaller microbatch_size"
            )
            return
        waited = now - min(roster.peers[life].arrived for life in ready)
        patience = GATHER_AT_ROLLBACK if course.began else GATHER_AT_LAUNCH
        if course.over or len(ready) >= config.expected or waited >= patience:
            course.over = False
            roster.round = Round(0, "restore", None, now, {}, rollback=course.began)
            roster.round.shares = dict.fromkeys(ready[: settings.microbatches], ())

    def _is_short(self, round_: Round, members: int = 0) -> bool:
        """Below --min-replicas a step is computed, but not committed."""
        few = (members or len(round_.shares)) < self._course.config.min_replicas
        return few and round_.kind == "train" and not self._course.ending

    def _reinforce(self, round_: Round, now: float) -> None:
        if self._is_short(round_) and round_.intact:
            self._planner.reinforce(round_, now)
        needed, present = self._course.config.min_replicas, len(round_.shares)
        if not self._is_short(round_):
            self._short_since = None
        elif self._short_since is None:
            self._short_since = now
            self._effects.append(events.Waiting(round_.step, present, needed))
        elif now - self._short_since >= SHORT_HANDED:
            text = f"waited {SHORT_HANDED:.0f} s for {needed} replicas, and had {present}"
            self._course.end(Ending(round_.step - 1, "failed", text))

    def _healed(self, life: int, round_: Round, now: float) -> None:
        assert round_.state
        peer = self._roster.peers[life]
        round_.joiners.discard(life)
        round_.healed.add(life)
        self._effects.append(
            events.Healed(peer.replica, life, round_.state.step, round_.donors, now - peer.admitted)
        )
