"""One rank's part in the protocol, between steps: restoring, healing, staging and closing."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NoReturn

from paft import events
from paft.checkpoint.errors import CheckpointError, listing
from paft.checkpoint.group import ReplicaRanks
from paft.collectives.transport.group import GroupError
from paft.fleet.messages import PREEMPTED
from paft.protocol.member import MetricSums
from paft.protocol.messages import Keep, Plan, State, StateId, Vote
from paft.training.connection.coordinator import CoordinatorClient, Turn
from paft.training.connection.launcher import LauncherClient
from paft.training.errors import Ended, JobError
from paft.training.recovery.healing import Healing
from paft.training.recovery.saving import Saving
from paft.training.state import digests
from paft.training.state.digests import Digests
from paft.training.state.train_state import TrainState

LONG_WAIT = 3600.0  # seconds allowed for a restore, or the code after a break


class Participant:
    def __init__(
        self,
        membership: CoordinatorClient,
        channel: LauncherClient,
        state: TrainState,
        saving: Saving,
        ranks: ReplicaRanks,
        lead: Callable[[bool], None],
        *,
        exact: bool,
        launched: bool,
    ) -> None:
        self.membership, self.channel, self.ranks = membership, channel, ranks
        self._state, self._saving, self._lead, self._exact = state, saving, lead, exact
        self._launched = launched
        self._healing = Healing(state)
        self._holds: StateId | None = None
        self._digests: Digests | None = None
        self._left_at: StateId | None = None  # the digests are from when the script broke out
        self._reading = False  # a snapshot or a donation reads the parameters in the background
        self.restored = False  # and no step has been committed since
        state.secure = self._finish_reading
        self._stall = 0.0
        self.stopping = False
        self.failure: Exception | None = None  # with which this rank ended the job

    @property
    def step(self) -> int:
        """That of the state which this rank holds."""
        return self._holds[1] if self._holds else 0

    def until_step(self, turn: Turn) -> Turn | None:
        """Follow plans until one is for a step that this rank is ready for, or the job is done."""
        while (plan := turn.plan).kind != "finish":
            if plan.state is None:
                self._restore(plan)
            elif self._enter(turn, plan.state):
                if plan.kind == "train":
                    return turn
                self._close_round(turn, plan.state)
            turn = self._follow(plan)
        self._tell_warnings()
        if plan.outcome == "done":
            self._lead(plan.leads)
            return None
        self._lead(False)
        raise Ended(plan.text or plan.outcome, PREEMPTED if plan.outcome == "preempted" else 1)

    def begin_batches(self, plan: Plan) -> None:
        assert plan.state
        self.membership.note(started=plan.state.step + 1)
        if plan.size == 1:  # there is nobody to compare the staged state with
            self._saving.settle(agreed=True)
        if plan.keep == "storage":
            self.channel.failpoint(plan.state.step, "checkpoint")

    def take_digests(self, plan: Plan) -> None:
        """Before batches write anything."""
        if plan.verify and (plan.size > 1 or plan.capture):
            with self._stalled():
                self._digests = Digests(self._state, exact=self._exact)

    def abandon_step(self, turn: Turn) -> NoReturn:
        """The job has failed in the middle of a step. Help to store the state before it."""
        self.until_step(turn)
        raise Ended("the job ended in the middle of a step")

    def try_to_stop(self, turn: Turn, *, left: bool) -> Turn:
        """Offer to stop at the turn's state. Returns the turn to go on with."""
        plan = turn.plan
        if plan.kind != "train" or not plan.state:
            return turn
        self.membership.report(quit=plan.state.step, left=left)
        if not self.membership.await_stopping(plan.state.step) and not left:
            self.membership.report(quit=None)
            return turn
        while turn.plan.kind == "train":
            turn = self.membership.next_turn()
        return turn

    def leave(self, turn: Turn, keep_last: Keep) -> None:
        """The script has left the loop. What follows may change the model, so take what closing
        needs now."""
        if state := turn.plan.state:
            self.membership.allow(LONG_WAIT)
            self._left_at, self._digests = state.id, Digests(self._state, exact=self._exact)
            self._digests.finish()
            if turn.plan.leads and keep_last:
                self._saving.stage(state, keep_last, stopped=True)
                self._saving.wait_copied()

    def come_back(self) -> None:
        """Another loop goes on with the steps."""
        self._left_at = self._digests = None
        self._saving.settle(agreed=False)
        self.membership.allow(0.0)

    def retry(self, turn: Turn) -> None:
        """Take up a new generation of the step under way."""
        if turn.plan.heals:
            # It healed before the coordinator knew. The donors send again, so it must listen.
            with self.group_errors(turn.plan):
                self._receive(turn, self._healing.receive_again)
        else:
            self._donate(turn)
            self._reading |= self._healing.donating

    @contextmanager
    def group_errors(self, plan: Plan) -> Iterator[None]:
        """A failed group ends this generation's work; the coordinator will send another plan."""
        try:
            yield
        except GroupError as error:
            self.membership.wait()
            self.membership.report(trouble=(plan.id, str(error)))

    def vote(
        self,
        turn: Turn,
        tally: MetricSums | None = None,
        corrupt: Mapping[str, int] | None = None,
        **fields: Any,
    ) -> None:
        """``corrupt`` has this member's digests of values that are known to differ."""
        plan = turn.plan
        self._healing.finish_donating()
        self.membership.work()
        with self._stalled():
            if plan.keep:
                self._saving.wait_copied()
            if self._digests and plan.size > 1:
                self._digests.finish()
        self._reading = False
        digest, differs = 0 if plan.verify else None, ""
        if self._digests and plan.verify and plan.size > 1:
            self.membership.wait()
            digest, differs = self._digests.compare(turn.group)
        if corrupt:
            digest, differs = hash((digest or 0, *corrupt.values())), listing(list(corrupt), most=3)
        self._tell_warnings()
        vote = Vote(
            plan.id,
            digest=digest,
            differs=differs,
            stop=self.stopping,
            uploading=self._saving.uploading,
            unstaged=self._saving.unstaged,
            stall=self._stall,
            snapshot_cost=self._stall + self._saving.copy_seconds if plan.keep else 0.0,
            **fields,
        )
        self.membership.wait()
        self.membership.report(vote=vote, tally=tally)

    def commit(self, plan: Plan) -> None:
        """``plan`` has told of the commit of a step."""
        assert plan.state
        self._holds, self._stall, self._digests, self.restored = plan.state.id, 0.0, None, False
        self._tell_warnings()
        self._healing.release()
        self._saving.settle(agreed=plan.agreed)
        self._saving.hold_gradients()
        self._lead(plan.leads)

    def _follow(self, last: Plan) -> Turn:
        turn = self.membership.next_turn()
        if last.kind == "restore" and turn.plan.state:
            self._holds = None if turn.plan.heals else turn.plan.state.id
        return turn

    def _restore(self, plan: Plan) -> None:
        self.channel.failpoint(0, "restore")
        with self._or_fail(LONG_WAIT):
            found = self._saving.restore(rollback=plan.rollback)
            digest = digests.whole(self._state) if plan.size > 1 else 0
            self.restored = True
            self._tell_warnings()
            self.membership.report(vote=Vote(plan.id, digest, found))

    def _enter(self, turn: Turn, state: State) -> bool:
        """Come to hold the plan's state, and do what is due at its boundary."""
        plan = turn.plan
        if self._holds != state.id:
            if not self._heal(turn):
                return False
            self._holds = state.id
        elif plan.heals:
            self.retry(turn)
        self._saving.adopt(state, leads=plan.leads)
        if plan.capture or plan.joiners:
            self._healing.capture()
        self._donate(turn)
        if plan.kind == "train":
            self._stage(state, plan.keep)
        self._reading = bool(plan.keep or plan.joiners)
        return True

    def _stage(self, state: State, keep: Keep) -> None:
        try:
            self._saving.check()
            if keep:
                with self._stalled():
                    self._saving.stage(state, keep)
        except CheckpointError as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        self.failure = error
        self.membership.report(fatal=str(error))

    def _finish_reading(self) -> None:
        if self._reading:
            self._reading = False
            self._saving.wait_copied()
            if self._healing.donating:
                self.membership.wait()
                with suppress(GroupError):  # the step's reduction will find the group ended
                    self._healing.finish_donating()
                self.membership.work()

    def _tell_warnings(self) -> None:
        while self._state.warnings:
            self.membership.tell(events.Note(self._state.warnings.pop(0)), once=True)

    def _heal(self, turn: Turn) -> bool:
        with self.group_errors(turn.plan):
            self._receive(turn, self._healing.receive)
            self.membership.report(healed=turn.plan.id)
            return self.membership.await_ready(turn.plan)
        return False

    def _receive(self, turn: Turn, receive: Callable[[Turn, Callable[[], None]], None]) -> None:
        assert turn.plan.state
        self.membership.wait()
        receive(turn, partial(self._trip_working, turn.plan.state.step + 1))

    def _trip_working(self, step: int) -> None:
        self.membership.work()
        self.channel.failpoint(step, "heal")
        self.membership.wait()

    def _donate(self, turn: Turn) -> None:
        plan = turn.plan
        self._healing.donate(turn)
        if plan.state and plan.index in plan.donors:
            self.channel.failpoint(plan.state.step + 1, "donate")

    def _close_round(self, turn: Turn, state: State) -> None:
        plan = turn.plan
        if plan.verify and plan.size > 1 and self._left_at != state.id:
            self._digests = Digests(self._state, exact=self._exact)
        if plan.keep:
            # Saving bounds its own waits, by progress. A new process may have the memory for it.
            restarts = self._launched and plan.outcome != "failed"
            with self._or_fail(math.inf, unless=lambda: restarts and self._saving.unstaged):
                self._saving.save_last(state, plan.keep, stopped=plan.outcome == "done")
                self.channel.failpoint(state.step, "checkpoint")
                self._vote_to_close(turn)
        else:
            self._vote_to_close(turn)

    def _vote_to_close(self, turn: Turn) -> None:
        with self.group_errors(turn.plan):
            self.membership.wait()
            self.vote(turn)

    @contextmanager
    def _stalled(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._stall += time.perf_counter() - start

    @contextmanager
    def _or_fail(self, seconds: float, unless: Callable[[], bool] = bool) -> Iterator[None]:
        """For work with storage, which may take long, and whose failure a restart cannot mend."""
        before = self.membership.allow(seconds)
        try:
            yield
        except (CheckpointError, JobError) as error:
            if unless():
                raise
            self._fail(error)
        self.membership.allow(before)
