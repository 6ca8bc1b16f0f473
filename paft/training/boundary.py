"""What happens to a job's state between steps: it is restored, healed, compared and kept."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

from paft.checkpoint.internal import CheckpointError, listing
from paft.collectives.transport.group import GroupError
from paft.faults.kinds import Phase
from paft.protocol.coordinator import rollbacks
from paft.protocol.history import StateId, start_after
from paft.protocol.plans import CheckPlan, FinishPlan, GroupPlan, RestorePlan, SavePlan, TrainPlan
from paft.protocol.rank import Action, Fatal, Result, Voted
from paft.protocol.votes import CheckVote, MergeVote, RestoreVote, SaveVote, TrainVote
from paft.timing import LONG_WAIT
from paft.training.connection.coordinator import CoordinatorClient
from paft.training.errors import JobError
from paft.training.features.points import Feature
from paft.training.recovery.checkpointing import Checkpointing
from paft.training.recovery.divergence import Divergence
from paft.training.recovery.healing import Healing
from paft.training.setup import Setup
from paft.training.state import digests
from paft.training.state.digests import Digests


class Boundary:
    def __init__(
        self,
        setup: Setup,
        coordinator: CoordinatorClient,
        saves: Checkpointing,
        features: Sequence[Feature],
    ) -> None:
        self._setup, self._state, self._source = setup, setup.state, setup.source
        self._coordinator, self._rank = coordinator, coordinator.rank
        self._saves, self._features = saves, features
        self._healing = Healing(setup.state, coordinator)
        self._divergence = Divergence(setup.state, setup.ranks)
        self._digests: Digests | None = None
        self._left_at: StateId | None = None  # the digests are from when the script broke out
        self._staged_at_break = False
        self._reading = False  # a snapshot or a donation reads the parameters in the background
        self._stall = 0.0
        self.failure: Exception | None = None  # with which this rank ended the job
        setup.state.finish_reading = self._finish_reading

    def do(self, action: Action) -> Result:
        match action, self._rank.plan:
            case Action.RESTORE, RestorePlan() as plan:
                self._reached("restore", 0)
                return self._or_fail(partial(self._restore, plan), LONG_WAIT)
            case Action.HEAL | Action.HEAL_AGAIN, GroupPlan() as plan:
                self._heal(plan, again=action is Action.HEAL_AGAIN)
            case Action.PREPARE, GroupPlan() as plan:
                return self._prepare(plan)
            case Action.DONATE_AGAIN, GroupPlan() as plan:
                self._donate(plan)
                self._reading |= self._healing.donating
                return self._pledge(plan)
            case Action.REWIND, _:
                self._setup.work.rewind()
            case Action.MERGE, GroupPlan() as plan:
                return self._merge(plan)
            case Action.APPLY_MERGE, GroupPlan() as plan:
                self._healing.release()
                if any(feature.apply_merge(plan.state.step) for feature in self._features):
                    self._saves.changed()
            case Action.CLOSE, CheckPlan() | SavePlan() as plan:
                return self._close(plan)
            case Action.RECALL, FinishPlan() as plan:
                self._recall(plan)
        return None

    # The state that a step begins from is compared and kept while its batches run.

    def begin_batches(self, plan: TrainPlan) -> None:
        self._rank.begin_batches()
        if not self._divergence.lets_keep(plan):
            self._saves.settle(agreed=False)
        if plan.keep == "storage":
            self._reached("checkpoint", plan.state.step)

    def take_digests(self, plan: TrainPlan) -> None:
        """Before batches write anything."""
        if plan.verify and (plan.size > 1 or plan.capture or plan.audit):
            with self._stalled():
                self._digests = self._digests_now()

    def reading_weights(self, plan: TrainPlan) -> AbstractContextManager[None]:
        """For their digest, while the block sums the gradients."""
        return self._digests.reading_weights() if self._digests and plan.size > 1 else nullcontext()

    def vote(self, plan: TrainPlan, corrupt: Mapping[str, int], **fields: Any) -> TrainVote:
        """``corrupt`` has this member's digests of values that are known to differ."""
        saves, common = self._saves, self._compare(plan, alone=plan.audit)
        if corrupt:
            common["digest"] = hash((common["digest"] or 0, *corrupt.values()))
            common["differs"] = common["differs"] or listing(list(corrupt), most=3)
        # The commit would confirm the staged state too, but all may die before they hear of it.
        # An audit may yet find the gradient wrong that is kept with it.
        if not (common["differs"] or fields.get("gradients")):
            saves.settle(agreed=True)
        with self._stalled():
            if plan.keep:
                saves.checkpointer.wait_copied()
        self._reading = False
        common["uploading"] = saves.uploading
        return TrainVote(
            **common,
            unstaged=saves.checkpointer.unstaged,
            nbytes=saves.checkpointer.nbytes,
            stall=self._stall,
            snapshot_cost=self._stall + saves.checkpointer.copy_seconds if plan.keep else 0.0,
            **fields,
        )

    def committed(self) -> None:
        self._stall, self._digests = 0.0, None
        self._healing.release()
        self._saves.settle(agreed=self._rank.group_plan.agreed)
        self._saves.hold_gradients()

    def interrupted(self, plan: TrainPlan) -> None:
        """A bare process ends with its exception, so it stores a state that has no gradient yet."""
        if not self._setup.env.spec and plan.size == 1 and self._rank.report.started == plan.step:
            self._saves.settle(agreed=True)

    # A script that leaves its loop, or asks to go back.

    def leave(self) -> None:
        """What follows a break may change the model, so take what closing needs now."""
        plan, last_keep = self._rank.plan, self._setup.settings.last_keep
        if self._rank.holds and isinstance(plan, GroupPlan):
            self._coordinator.allow(LONG_WAIT)
            self._left_at, self._digests = plan.state.id, self._digests_now()
            self._digests.finish()
            self._divergence.look(plan.state.step)
            self._staged_at_break = bool(plan.leads and last_keep)
            if self._staged_at_break:
                self._saves.stage(plan, last_keep, stopped=True)
                self._saves.checkpointer.wait_copied()

    def pin(self) -> None:
        self._healing.pin()

    def come_back(self) -> None:
        self._healing.release()
        self._left_at = self._digests = None
        self._saves.settle(agreed=False)
        self._coordinator.allow(0.0)

    def pledge_request(self) -> None:
        report, state = self._rank.report, self._rank.group_plan.state
        assert report.request
        with self._coordinator.allowing(LONG_WAIT):
            self._saves.pledge(rollbacks.owed(report.settings, [report.request], state))

    def rescue(self, plan: TrainPlan, *, updated: bool) -> str:
        """Store the state that this step began from. Return how to go on from it."""
        self._setup.work.rewind()
        self._coordinator.allow(LONG_WAIT)
        header, state = (plan.epoch, 0, 0, plan.job), plan.state
        back = RestorePlan(*header, sites=plan.sites, rollback=True, rollbacks=state.rollbacks)
        if updated and self._saves.restore(back).step != state.step:
            return ""
        return self._saves.rescue(plan)

    def _restore(self, plan: RestorePlan) -> Voted:
        self._healing.release()
        self._digests, source = None, self._source
        found = self._saves.restore(plan)
        if not plan.rollback:
            source.verify(plan.index, plan.size)
        self._setup.work.survey_next_step()
        with source.seed.noted({}):
            digest = digests.whole(self._state) ^ source.seed.digest if plan.size > 1 else 0
        start = start_after(found.step, found.cursor, plan.rollbacks or found.rollbacks)
        room = None if found.source == "nothing" else source.most(found.step, start)
        return Voted(RestoreVote(plan.id, digest, room, found=found))

    def _recall(self, plan: FinishPlan) -> None:
        step, back = plan.recall or 0, RestorePlan(plan.epoch, 0, 0, plan.job, rollback=True)
        if self._saves.restore(back).step < step:
            raise JobError(
                f"an earlier job of this script ended at step {step}, and this host has no copy of "
                "that state to restart from; give that job a checkpoint_dir"
            )

    def _heal(self, plan: GroupPlan, *, again: bool) -> None:
        def midway() -> None:
            self._rank.work()
            self._reached("heal", plan.state.step + 1)
            self._rank.wait()

        self._rank.wait()
        self._healing.receive(midway, again=again)
        for feature in self._features:
            feature.after_heal()

    def _prepare(self, plan: GroupPlan) -> Result:
        self._saves.adopt(plan)
        if failure := self._pledge(plan):
            return failure
        if plan.capture or plan.heal.joiners:
            self._healing.capture()
        self._donate(plan)
        try:
            if isinstance(plan, TrainPlan):
                self._saves.checkpointer.check()
                if plan.keep:
                    with self._stalled():
                        self._saves.stage(plan, plan.keep, last=False)
        except CheckpointError as error:
            return self._fail(error)
        finally:
            self._reading = bool(plan.keep or plan.heal.joiners)
        return None

    def _donate(self, plan: GroupPlan) -> None:
        if self._healing.donate():
            self._reached("donate", plan.state.step + 1)

    def _pledge(self, plan: GroupPlan) -> Result:
        """One rank notes the rollbacks that are owed: the first of the first intact member."""
        if not plan.owed or self._rank.report.rank:
            return None
        if plan.index != min(set(range(plan.size)).difference(plan.heal.joiners)):
            return None
        return self._or_fail(lambda: self._saves.pledge(plan.owed), LONG_WAIT)

    def _merge(self, plan: GroupPlan) -> Voted:
        self._rank.wait()
        crossed = sum(feature.merge(plan, self._coordinator.group) for feature in self._features)
        room = self._source.most(plan.state.step, plan.state.start)
        return Voted(MergeVote(**self._compare(plan), room=room, crossed=crossed))

    def _close(self, plan: CheckPlan | SavePlan) -> Result:
        def vote() -> Voted:
            if isinstance(plan, SavePlan):
                rescued = self._save_last(plan)
                return Voted(SaveVote(**self._compare(plan), room=room, rescued=rescued))
            kept = saves.kept(state) if plan.lists else ()
            restarts = plan.lists and saves.can_restart(state.step, kept)
            return Voted(
                CheckVote(**self._compare(plan), room=room, kept=kept, can_restart=restarts)
            )

        saves, state = self._saves, plan.state
        room = self._source.most(state.step, state.start)
        if plan.verify and plan.size > 1 and self._left_at != state.id:
            self._digests = self._digests_now()
        at_break = self._digests if self._left_at == state.id else None
        stages_late = plan.keep and not self._staged_at_break
        if stages_late and at_break and at_break.finish() != self._digests_now().finish():
            raise JobError(  # a restart can mend this
                f"the leader was lost before it had stored step {state.step}, and this "
                "replica's script has changed the state since its break"
            )
        if not (plan.keep or (isinstance(plan, CheckPlan) and plan.lists)):
            return vote()
        # Saving bounds its own waits, by progress. A new process may have the memory for it.
        failed = isinstance(plan, SavePlan) and plan.outcome == "failed"
        may_restart = bool(self._setup.env.spec) and not failed
        return self._or_fail(vote, math.inf, lambda: may_restart and saves.checkpointer.unstaged)

    def _save_last(self, plan: SavePlan) -> str:
        """Return how to go on, if the job has no folder of its own."""
        saves, left = self._saves, self._left_at == plan.state.id
        if not left:
            self._divergence.look(plan.step)
        if not self._divergence.lets_close(plan):
            saves.finish_upload()  # the last finite state may be on its way
        elif plan.keep == "storage" and not saves.has_folder:
            return "" if left else saves.rescue(plan)  # a script that broke out may have gone on
        elif plan.keep:
            saves.save_last(plan, plan.keep, stopped=plan.outcome == "done")
            self._reached("checkpoint", plan.step)
        return ""

    def _compare(self, plan: GroupPlan, *, alone: bool = False) -> dict[str, Any]:
        """The fields of every vote. ``alone``: a member with no peer gives its digest too."""
        self._rank.wait()
        self._healing.finish_donating()
        self._rank.work()
        with self._stalled():
            if self._digests and plan.size > 1:
                self._digests.finish()
        digest, differs = 0 if plan.verify else None, ""
        if self._digests and plan.verify and (plan.size > 1 or alone):
            self._rank.wait()
            digest, differs = self._digests.compare(self._coordinator.group, plan.sync_group)
            self._rank.work()
        return {
            "plan": plan.id,
            "digest": digest,
            "differs": differs,
            "diverged": self._divergence.verdict,
            "uploading": self._saves.uploading,
            "stored": self._saves.stored if plan.sites.independent else None,
        }

    def _digests_now(self) -> Digests:
        return Digests(self._state, exact=self._setup.settings.exact)

    def _finish_reading(self) -> None:
        if self._reading:
            self._reading = False
            self._saves.checkpointer.wait_copied()
            if self._healing.donating:
                self._rank.wait()
                with suppress(GroupError):  # the step's reduction will find the group ended
                    self._healing.finish_donating()
                self._rank.work()

    def _or_fail(
        self, action: Callable[[], Result], seconds: float, unless: Callable[[], bool] = bool
    ) -> Result:
        """For work with storage, which may take long, and whose failure a restart cannot mend."""
        with self._coordinator.allowing(seconds):
            try:
                return action()
            except (CheckpointError, JobError) as error:
                if unless():
                    raise
                return self._fail(error)

    def _fail(self, error: Exception) -> Fatal:
        self.failure = error
        return Fatal(str(error))

    def _reached(self, phase: Phase, step: int) -> None:
        for feature in self._features:
            feature.reached(phase, step)

    @contextmanager
    def _stalled(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._stall += time.perf_counter() - start
