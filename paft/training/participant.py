"""One rank's part in the protocol, between steps: restoring, healing, staging and closing."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

from paft.checkpoint.errors import CheckpointError
from paft.collectives.group import GroupError
from paft.fleet.messages import PREEMPTED
from paft.protocol.member import Tally
from paft.protocol.messages import Keep, Plan, State, StateId, Vote
from paft.training.channel import Channel
from paft.training.errors import Ended, JobError
from paft.training.healing import Healing
from paft.training.membership import Membership, Turn
from paft.training.saving import Saving
from paft.training.trainee import Trainee

LONG_WAIT = 3600.0  # seconds allowed for a restore, the last save, or the code after a break


class Participant:
    def __init__(
        self,
        membership: Membership,
        channel: Channel,
        trainee: Trainee,
        saving: Saving,
        lead: Callable[[bool], None],
    ) -> None:
        self.membership, self.channel = membership, channel
        self._trainee, self._saving, self._lead = trainee, saving, lead
        self._healing = Healing(trainee)
        self._holds: StateId | None = None
        self._digest: tuple[StateId, int] | None = None  # taken when the script broke out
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
            self.channel.trip(plan.state.step, "checkpoint")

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
            self._digest = state.id, self._trainee.digest(whole=False)
            if turn.plan.leads and keep_last:
                self._saving.stage(state, keep_last)
                self._saving.wait_copied()

    def come_back(self) -> None:
        """Another loop goes on with the steps."""
        self._digest = None
        self._saving.settle(agreed=False)
        self.membership.allow(0.0)

    def retry(self, turn: Turn) -> None:
        """Take up a new generation of the step under way."""
        if turn.plan.heals:
            # It healed before the coordinator knew. The donors send again, so it must listen.
            with self.group_errors(turn.plan):
                self._receive(turn, apply=False)
        else:
            self._donate(turn)

    @contextmanager
    def group_errors(self, plan: Plan) -> Iterator[None]:
        """A failed group ends this generation's work; the coordinator will send another plan."""
        try:
            yield
        except GroupError as error:
            self.membership.wait()
            self.membership.report(trouble=(plan.id, str(error)))

    def vote(self, plan: Plan, tally: Tally | None = None, **fields: Any) -> None:
        assert plan.state
        self._healing.finish_donating()
        self.membership.work()
        with self._stalled():
            if plan.keep:
                self._saving.wait_copied()
            digest = self._digest_of(plan.state) if plan.verify and plan.size > 1 else None
        vote = Vote(
            plan.id,
            digest=0 if plan.verify and plan.size == 1 else digest,
            stop=self.stopping,
            uploading=self._saving.uploading,
            stall=self._stall,
            snapshot_cost=self._stall + self._saving.copy_seconds if plan.keep else 0.0,
            **fields,
        )
        self.membership.wait()
        self.membership.report(vote=vote, tally=tally)

    def commit(self, plan: Plan) -> None:
        """``plan`` has told of the commit of a step."""
        assert plan.state
        self._holds, self._stall = plan.state.id, 0.0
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
        self.channel.trip(0, "restore")
        with self._or_fail():
            found = self._saving.restore(rollback=plan.rollback)
            digest = self._trainee.digest(whole=True) if plan.size > 1 else 0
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
        if plan.kind == "train" and plan.keep:
            with self._stalled():
                self._saving.stage(state, plan.keep)
        return True

    def _heal(self, turn: Turn) -> bool:
        with self.group_errors(turn.plan):
            self._receive(turn, apply=True)
            self.membership.report(healed=turn.plan.id)
            return self.membership.await_ready(turn.plan)
        return False

    def _receive(self, turn: Turn, *, apply: bool) -> None:
        assert turn.plan.state
        self.membership.wait()
        midway = partial(self._trip_working, turn.plan.state.step + 1)
        self._healing.receive(turn, midway, apply=apply)

    def _trip_working(self, step: int) -> None:
        self.membership.work()
        self.channel.trip(step, "heal")
        self.membership.wait()

    def _donate(self, turn: Turn) -> None:
        plan = turn.plan
        self._healing.donate(turn)
        if plan.state and plan.index in plan.donors:
            self.channel.trip(plan.state.step + 1, "donate")

    def _close_round(self, turn: Turn, state: State) -> None:
        plan = turn.plan
        if plan.keep:
            with self._or_fail():
                self._saving.save_last(state, plan.keep)
                self.channel.trip(state.step, "checkpoint")
                self._vote_to_close(plan)
        else:
            self._vote_to_close(plan)

    def _vote_to_close(self, plan: Plan) -> None:
        with self.group_errors(plan):
            self.membership.wait()
            self.vote(plan)

    def _digest_of(self, state: State) -> int:
        if self._digest and self._digest[0] == state.id:
            return self._digest[1]
        return self._trainee.digest(whole=False)

    @contextmanager
    def _stalled(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._stall += time.perf_counter() - start

    @contextmanager
    def _or_fail(self) -> Iterator[None]:
        """For work with storage, which may take long, and whose failure a restart cannot mend."""
        before = self.membership.allow(LONG_WAIT)
        try:
            yield
        except (CheckpointError, JobError) as error:
            self.failure = error
            self.membership.report(fatal=str(error))
        self.membership.allow(before)
