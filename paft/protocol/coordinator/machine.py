"""The coordinator's side of the protocol: statuses, signals and time go in, effects come out.

Call ``receive`` and ``observe`` for what has arrived, then ``advance``. Store ``record()``, and
check that the epoch still holds, before acting on the effects.
"""

from collections.abc import Callable, Iterator

from paft import events
from paft.events import Cause
from paft.protocol import signals
from paft.protocol.coordinator import diloco, dismissals, recovery, rollbacks, tasks
from paft.protocol.coordinator.audits import Audits
from paft.protocol.coordinator.commits import Commits
from paft.protocol.coordinator.hangs import HangDetector
from paft.protocol.coordinator.planning import Planner
from paft.protocol.coordinator.rounds import Round
from paft.protocol.coordinator.state import CoordinatorState, Effect, Peer, Send
from paft.protocol.messages import BEFORE_LOOP, Dismiss, Greeting, Status
from paft.protocol.plans import FinishPlan
from paft.protocol.rules import agreement
from paft.timing import (
    GATHER_AT_LAUNCH,
    GATHER_AT_ROLLBACK,
    GREETING_INTERVAL,
    HANG_CHECK,
    LAST_HEAL,
    SHORT_HANDED,
)


class Coordinator:
    def __init__(
        self,
        epoch: int,
        record: recovery.ProtocolRecord,
        now: float,
        name_branch: Callable[[], str],
    ) -> None:
        self._state, self._name_branch = CoordinatorState(epoch, record), name_branch
        self._tasks = tasks.Tasks()
        self._learn_afresh()
        self._born = self._answered = self._watched = now
        self._greeted: dict[int, float] = {}
        self._short_since: float | None = None
        self._orphaned_since: float | None = None
        self._preempted = self._told_missing = False
        self._warned: set[int] = set()

    @property
    def settled(self) -> bool:
        """The job is over, and all who are present have heard so."""
        plans = self._state.final_plans
        return self._state.over and all(
            life in plans and peer.status.heard == plans[life].id
            for life, peer in self._state.peers.items()
        )

    def record(self) -> recovery.ProtocolRecord:
        return self._state.record()

    def receive(self, status: Status, now: float) -> None:
        state, life = self._state, status.life
        if life in state.gone:
            state.emit(Send(life, Dismiss(state.epoch, "it is no longer a member")))
        elif status.epoch < state.epoch:
            # What it said before it promised to obey this epoch may be out of date.
            state.emit(Send(life, Greeting(state.epoch)))
        elif status.epoch > state.epoch:
            return  # it obeys a later coordinator
        elif status.place == BEFORE_LOOP:
            state.emit(*self._tasks.take(state, status, now))
            self._greet(life, now)
        elif status.job in state.earlier:
            state.emit(*self._tasks.take(state, status, now))
            last = state.earlier[status.job]
            plan = FinishPlan(state.epoch, state.generation, 0, status.job, recall=last)
            state.emit(Send(life, plan))
        elif not self._is_at_job(status):
            self._greet(life, now)
        elif peer := self._peer(status, now):
            peer.update(status, now)
            if status.warned and life not in self._warned:
                self._warned.add(life)
                state.emit(signals.Warned(life))
            if state.round and life in state.round.shares:
                self._take(state.round, status, now)
            if life in state.peers:
                state.emit(*self._tasks.take(state, status, now))
            due = state.final_plans.get(life) or (state.round and state.round.plans.get(life))
            if due and due.id != status.heard:
                state.emit(Send(life, due))
            else:
                self._greet(life, now)

    def observe(self, signal: signals.ToProtocol, now: float) -> None:
        self._state.observe(signal, now)
        if isinstance(signal, signals.Preempt | signals.Resume):
            self._preempted = isinstance(signal, signals.Preempt)
        if isinstance(signal, signals.Audible) and signal.life in self._state.awaited:
            self._answered = now
        if isinstance(signal, signals.RollBack):
            rollbacks.from_operator(self._state, signal)
        if isinstance(signal, signals.Severed) and not self._state.awaited:
            self._dismiss(dismissals.severed(self._state, signal.pairs), now)

    def fail(self, text: str) -> None:
        """End the job at once."""
        self._state.fail(text)

    def advance(self, now: float) -> list[Effect]:
        state = self._state
        if state.config.replicas and state.awaited:
            self._take_over(now)
        if state.config.replicas and not state.awaited:
            self._dismiss(dismissals.silent(state, now), now)
            if now - self._watched >= HANG_CHECK:
                self._watched = now
                if state.round:
                    self._dismiss(self._hangs.hung(state.round, now), now)
                    self._dismiss(self._hangs.stalled(state.round, now), now)
            self._keep_a_round_going(now)
        return state.take_effects()

    def _learn_afresh(self) -> None:
        audits = Audits(self._state)
        self._planner, self._hangs = Planner(self._state, audits), HangDetector(self._state)
        self._commits = Commits(self._state, self._planner, audits, self._name_branch)

    def _is_at_job(self, status: Status) -> bool:
        """The next job begins when the leader gets there, so that what it does between is done."""
        state = self._state
        done = state.over and state.ending and state.ending.outcome == "done"
        first = not (state.settings or state.earlier)
        if status.job != state.job and (first or (done and status.life == state.leader)):
            state.begin_job(status.job)
            self._learn_afresh()
        return status.job == state.job

    def _greet(self, life: int, now: float) -> None:
        if now - self._greeted.get(life, -GREETING_INTERVAL) >= GREETING_INTERVAL:
            self._greeted[life] = now
            self._state.emit(Send(life, Greeting(self._state.epoch)))

    def _dismiss(self, decided: Iterator[dismissals.Dismissal], now: float) -> None:
        for life, cause, replica in decided:
            self._state.dismiss(life, cause, now, replica)

    def _peer(self, status: Status, now: float) -> Peer | None:
        """The sender's record, if it may be in the job and this status is its latest."""
        state, life = self._state, status.life
        if peer := state.peers.get(life):
            return peer if status.sequence > peer.status.sequence else None
        if status.heard is not None and life not in state.awaited and life not in state.final_plans:
            state.dismiss(life, Cause("fenced", "it missed a commit"), now, status.replica)
            return None
        if not status.introduction:
            return None
        settings = status.introduction.settings
        if what := agreement.difference(state.settings or settings, settings):
            if state.began:  # the job is as it was launched, so it goes on without this one
                state.dismiss(life, Cause("error", f"it differs: {what}"), now, status.replica)
                return None
            state.end(0, "failed", f"replica {status.replica} differs: {what}")
        return state.meet(status, now)

    def _take(self, round_: Round, status: Status, now: float) -> None:
        state, life = self._state, status.life
        if status.fatal:
            state.fail(status.fatal)
            return
        if status.mismatch:
            self._refuse(round_, status, now)
            return
        round_.note_check(life, unchecked=status.unchecked)
        plan = round_.plans.get(life)
        holds = round_.state is not None and status.holds == round_.state.id
        if holds and life in round_.joiners and status.heard and status.heard[2] == round_.number:
            state.emit(round_.heal(life, status.replica, now))
        rollbacks.from_script(state, round_, status)
        may_stop = holds and round_.kind == "train" and not state.groups.independent
        if may_stop and status.split:
            dismissals.drop_split(state, round_, status, now)
        elif may_stop and status.quit:
            state.set_aside(life, now)
        elif plan and status.vote and status.vote.plan == plan.id:
            round_.vote(life, status.vote)
        elif plan and status.trouble and status.heard == plan.id:
            self._hangs.troubled(status.trouble, now)

    def _refuse(self, round_: Round, status: Status, now: float) -> None:
        """Its replayed gradient differs. Nothing more is stored if no replica can go on."""
        state = self._state
        if state.is_last(status.life):
            state.fail(status.mismatch)
        elif state.is_opening(round_):  # no step has shown yet which of the two is right
            state.fail(f"replica {status.replica} differs: {status.mismatch}")
        else:
            state.dismiss(status.life, Cause("differs", status.mismatch, step=round_.step), now)

    def _take_over(self, now: float) -> None:
        """Go on from what the stored members say. Whoever is left out is fenced for good."""
        state = self._state
        statuses = {life: state.peers[life].status for life in state.awaited if life in state.peers}
        absent = [life for life in state.awaited if life not in statuses and life not in state.gone]
        resumed = recovery.resume(statuses, now)
        deadline = recovery.deadline(resumed, absent, state.silent, self._born, self._answered)
        if absent and now < deadline:
            return
        for life in absent:
            cause = Cause("fenced", "it did not report to the new coordinator")
            cause = state.silent[life][0].cause if life in state.silent else cause
            state.dismiss(life, cause, now, state.awaited[life])
        kept = {*resumed.round.shares, *resumed.stopped} if resumed else set()
        for life, status in statuses.items():
            if life not in kept and status.heard is not None:
                cause = Cause("fenced", "it held no current state when the coordinator changed")
                state.dismiss(life, cause, now)
        state.stop_awaiting()
        if not resumed:
            return
        round_ = resumed.round
        state.open(round_, resumed.stopped)
        self._commits.take_over(round_)
        for status in statuses.values():  # or a member's stop would count without its reason
            rollbacks.from_script(state, round_, status)
        if state.leader in absent and state.settings and state.settings.checkpoint_every:
            state.store_again()  # it may have been storing a checkpoint
        state.end_with_stopped()
        # Until a step is cleared, an absent member's gradient may be wrong, and nobody applies it.
        audited = round_.kind == "train" and state.settings and state.settings.audit_every
        unchecked = audited and not round_.cleared
        if round_.state and round_.state.rollbacks != state.rollbacks:
            state.dismiss_all(now)  # it had decided to go back
        elif round_.voted and not unchecked and not self._is_short(round_, resumed.planned):
            self._commit(round_, now)
        else:
            round_.void(now)

    def _keep_a_round_going(self, now: float) -> None:
        state = self._state
        if state.round and state.round.voted and not self._is_short(state.round):
            self._commit(state.round, now)
        tasks.undo_spoiled(state, now)
        state.count_losses()
        if self._preempted and not state.over:
            state.end(state.round.step if state.round else 0, "preempted")
        if state.round:
            self._mend(state.round, now)
        if state.round is None:
            self._start(now)
        if round_ := state.round:
            self._reinforce(round_, now)
            if round_.intact and not round_.plans:
                self._planner.issue(round_)
                self._hangs.issued(now)

    def _commit(self, round_: Round, now: float) -> None:
        if self._commits.commit(round_, now):
            self._hangs.committed(round_, now)

    def _mend(self, round_: Round, now: float) -> None:
        """Go on with whoever holds the state, or give it up."""
        state = self._state
        if state.groups.independent and round_.state and round_.intact:
            diloco.mend(state, round_, now)
        if round_.intact or state.stopped:
            ending = state.ending
            self._orphaned_since = None
            doomed = bool(ending and ending.outcome == "failed" and ending.step < round_.step)
            if round_.kind == "train" and (doomed or not round_.intact):
                state.abandon_step(now)
            return
        self._orphaned_since = self._orphaned_since or now
        hopeful = any(not state.peers[life].status.trouble for life in round_.shares)
        if not hopeful or now - self._orphaned_since >= LAST_HEAL:
            state.give_up_round(now)
            self._orphaned_since = None

    def _start(self, now: float) -> None:
        """Have the waiting replicas restore the newest state that they can find."""
        state = self._state
        settings, ending, config = state.settings, state.ending, state.config
        ready = [life for life in state.newcomers() if life not in state.final_plans]
        if ending and ending.outcome != "done":
            if state.over:
                state.send_final_plans(ready)
            elif not (state.began and settings and settings.last_keep):
                state.finish(state.replicas(ready))  # there is nothing to store
            if state.over:
                return
        if not settings or not ready or (state.over and state.intact()):
            return
        if config.replicas > settings.most:
            state.fail(
                f"{config.replicas} replicas cannot share {settings.microbatches} microbatches a "
                "step: use fewer replicas, a larger batch_size, a smaller microbatch_size or "
                "more microbatches"
            )
            return
        waited = now - min(state.peers[life].arrived for life in ready)
        patience = GATHER_AT_ROLLBACK if state.began else GATHER_AT_LAUNCH
        if missing := state.groups.say_missing(ready):
            self._await_groups(missing, waited)
            return
        expected = config.replicas if state.groups.is_counting else config.expected
        if state.over or len(ready) >= expected or waited >= patience:
            self._told_missing = False
            ready = ready[: settings.most]
            state.open(
                Round(0, "restore", None, now, dict.fromkeys(ready, ()), rollback=state.began)
            )

    def _await_groups(self, text: str, waited: float) -> None:
        if waited >= SHORT_HANDED:
            self._state.fail(f"waited {SHORT_HANDED:.0f} s for {text}")
        elif waited >= GATHER_AT_ROLLBACK and not self._told_missing:
            self._told_missing = True
            self._state.note(f"waiting for {text}")

    def _is_short(self, round_: Round, members: int = 0) -> bool:
        """Below --min-replicas a step is computed, but not committed."""
        few = (members or len(round_.shares)) < self._state.config.min_replicas
        return few and round_.kind == "train" and not self._state.ending

    def _reinforce(self, round_: Round, now: float) -> None:
        state = self._state
        wanted = self._is_short(round_) or self._tasks.has_work_for_joiners(state, round_)
        if wanted and round_.intact and state.settings:
            places = state.settings.most if not state.settings.shrink else round_.count
            places = max(max(places, state.config.min_replicas) - len(round_.shares), 0)
            waiting = state.newcomers()
            out = state.groups.stranded(round_.kind, round_.state, round_.intact, waiting)
            admitted = [life for life in waiting if life not in out][:places]
            round_.admit(admitted, now, is_retry=self._is_short(round_))
        needed, present = state.config.min_replicas, len(round_.shares)
        if not self._is_short(round_):
            self._short_since = None
        elif self._short_since is None:
            self._short_since = now
            state.emit(events.Waiting(round_.step, present, needed))
        elif now - self._short_since >= SHORT_HANDED:
            text = f"waited {SHORT_HANDED:.0f} s for {needed} replicas, and had {present}"
            state.end(round_.step - 1, "failed", text)
