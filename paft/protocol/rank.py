"""A rank's side of the protocol: notices and results go in, actions and reports come out.

Its scripts are generators. The driver does each action that one yields and sends back the result,
or waits until a yielded condition holds. It passes on ``report`` whenever that is ``urgent``.
"""

from collections import deque
from collections.abc import Callable, Generator
from enum import Enum, auto
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import replace

from paft.protocol.history import Request, StateId
from paft.protocol.member import MetricSums, Notice, Planned, RankReport, Ready, Stopping
from paft.protocol.messages import Activity, Claim, Dismiss, Grant, Made, Recorded
from paft.protocol.plans import (
    FinishPlan,
    GroupPlan,
    MergePlan,
    Plan,
    PlanId,
    RestorePlan,
    SavePlan,
    TrainPlan,
)
from paft.protocol.votes import Vote


class Action(Enum):
    """Each is done under the rank's ``plan``."""

    RESTORE = auto()  # load the newest state that can be found, and vote
    HEAL = auto()  # receive the plan's state
    HEAL_AGAIN = auto()  # listen to donors who did not know that this rank has it
    PREPARE = auto()  # at a step boundary: capture, donate and stage the state
    DONATE_AGAIN = auto()  # to the joiners of a new generation
    REWIND = auto()  # undo what an uncommitted step has written
    MERGE = auto()  # sum the sync groups' changes, and vote
    APPLY_MERGE = auto()  # that round is committed
    CLOSE = auto()  # check or store the last state, and vote
    RECALL = auto()  # load the last state of a job that ended before this life began


class Voted(NamedTuple):
    vote: Vote
    sums: MetricSums | None = None


class Trouble(NamedTuple):
    """The group failed. The coordinator will send another plan."""

    text: str


class Fatal(NamedTuple):
    """No restart can mend this."""

    text: str


class Ended(BaseException):
    """The coordinator has ended this rank's part. A loop's ``except Exception`` lets it by."""

    def __init__(self, text: str, *, preempted: bool = False) -> None:
        super().__init__(text)
        self.preempted = preempted


T = TypeVar("T")
Result = Voted | Trouble | Fatal | None
Script = Generator[Action | Callable[[], bool], Result, T]

_NO_PLAN = RestorePlan(0, 0, 0, 0)


class Rank:
    """One thread may call ``hear`` and read ``report`` while another runs the scripts."""

    def __init__(self, report: RankReport, *, leads: bool) -> None:
        self.report, self.urgent = report, False
        self.plan: Plan = _NO_PLAN
        self.leads = leads
        self.sums: MetricSums | None = None  # of the step that ``plan`` commits
        self.holds: StateId | None = None
        self.dismissal: Dismiss | None = None
        self._plans: deque[Planned] = deque()
        self._ready: Ready | None = None
        self._stopping: Stopping | None = None
        self._grant: Grant | None = None
        self._claims, self._recorded = 0, ""
        self.plans_heard = 0
        self._wants_to_stop = self._has_left = False
        self._allowance = 0.0

    @property
    def superseded(self) -> bool:
        return bool(self._plans)

    @property
    def group_plan(self) -> GroupPlan:
        """The plan, at a moment when it must be one from a committed state."""
        assert isinstance(self.plan, GroupPlan)
        return self.plan

    def hear(self, notice: Notice) -> None:
        match notice:
            case _ if self.dismissal:
                pass
            case Planned():
                self._plans.append(notice)
                self.plans_heard += 1
            case Ready():
                self._ready = notice
            case Stopping():
                self._stopping = notice
            case Grant():
                self._grant = notice
            case Recorded():
                self._recorded = notice.name
            case Dismiss():
                self.dismissal = notice

    def take(self, result: Result) -> None:
        match result:
            case Voted(vote, sums):
                self.wait()
                stop = self._wants_to_stop or (self._has_left and self._is_preempted)
                self._say(vote=replace(vote, stop=stop), sums=sums)
            case Trouble(text):
                self.wait()
                self._say(trouble=(self.plan.id, text))
            case Fatal(text):
                self._say(fatal=text)

    def sent(self) -> None:
        self.urgent = False

    def stop(self) -> None:
        self._wants_to_stop = True

    def roll_back(self, step: int, skip: int, microbatches: int = 0) -> None:
        """The job comes to rest as for ``stop``, and then the coordinator decides."""
        branch = self.group_plan.state.branch.name
        self._say(request=Request("script", branch, step, skip, microbatches=microbatches))
        self.stop()

    def begin_batches(self) -> None:
        self.report = replace(self.report, started=self.plan.step, place=2 * self.plan.step)

    def checked(self) -> None:
        """Its replayed gradient is its witness's."""
        if self.report.unchecked:
            self._say(unchecked=False)

    def release(self) -> None:
        """It has left its task, so others may take what it was granted."""
        self.report = replace(self.report, claim=None)

    def note_shelf(self, address: str) -> None:
        self.report = replace(self.report, shelf=address)

    def note_item(self, seconds: float) -> None:
        """It has computed an item of a map."""
        if self.holds:
            made = self.report.made
            before = made.seconds if made and made.state == self.holds else 0.0
            self.report = replace(self.report, made=Made(self.holds, before + seconds))

    def note_change(self) -> None:
        """The script has changed the model since it broke out of its loop."""
        self.report = replace(self.report, changed=True)

    def close(self) -> None:
        """The script leaves the job's block, so nobody need wait for it at a task."""
        self._say(claim=None, closed=True)

    # What the coordinator's search for hangs goes by.

    def work(self, microbatch: int | None = None, samples: tuple[int, ...] = ()) -> None:
        progress = self.report.activity.progress + 1
        activity = Activity(progress, False, self._allowance, microbatch, samples)
        self.report = replace(self.report, activity=activity)

    def wait(self) -> None:
        """From here on this rank waits for others, so a hang is not its fault."""
        self.report = replace(self.report, activity=Activity(self.report.activity.progress + 1))

    def allow(self, seconds: float) -> float:
        """Ask for time without progress. Returns what was allowed before."""
        before, self._allowance, self.urgent = self._allowance, seconds, True
        self.work()
        return before

    # Scripts.

    def next_step(self) -> Script[bool]:
        """Come to hold the state from which the next step starts. False if the job is done."""
        self._leave_body()
        if first := self.plan is _NO_PLAN:
            yield from self._next_plan()
        elif self._wants_to_stop:
            yield from self._offer_to_stop(left=False)
        if not (yield from self._until_step()):
            return False
        self.leads = self.group_plan.leads if first else self.leads
        self.report = replace(self.report, entered=self.plan.step, place=2 * self.plan.step - 1)
        return True

    def outcome(self) -> Script[bool]:
        """After ``take`` of a reduction: whether the step is committed, and not to be retried."""
        last = self.plan
        yield from self._next_plan()
        plan = self.plan
        if isinstance(plan, GroupPlan) and plan.commits(last):
            # If another replica stopped before this step, it will bring this one back.
            self.holds = None if plan.heals else plan.state.id
            self.leads = plan.leads and not plan.heals
            return True
        yield from self._try_again()
        return False

    def await_record(self) -> Script[None]:
        """After ``roll_back``: until the request can outlive this replica, or the job ends."""
        request = self.report.request
        assert request

        def ends() -> bool:
            return any(isinstance(each.plan, SavePlan | FinishPlan) for each in list(self._plans))

        yield from self._await(lambda: self._recorded == request.name or ends())

    def leave(self) -> Script[None]:
        """The script has broken out of its loop: close the job."""
        self._leave_body()
        self._has_left = True
        yield from self._offer_to_stop(left=True)
        while (yield from self._until_step()):  # a round that it took for the last was not
            yield from self._offer_to_stop(left=True)

    def give_up(self, *, fatal: str = "", mismatch: str = "") -> Script[None]:
        """Never vote again. A mismatch ends this replica, and anything fatal the job."""
        self._say(fatal=fatal, mismatch=mismatch)
        while not isinstance(self.plan, FinishPlan):
            yield from self._next_plan()
        raise Ended(self.plan.text or fatal or mismatch)

    def claim(self, claim: Claim) -> Script[Grant]:
        """Hand in what is done of a task that all members share, and get more, or its results."""
        # Before the batches of a step, a map lets joiners heal and a failed job end.
        follows = claim.given and claim.place % 2 and not claim.lasting
        while (grant := (yield from self._ask(claim, self.plan.id if follows else None))).plan:
            while self.plan.id != grant.plan:
                yield from self._next_plan()
                yield from self._try_again()
        self.leads |= grant.leads
        return grant

    def _ask(self, claim: Claim, plan: PlanId | None) -> Script[Grant]:
        serial = self._claims = self._claims + 1
        self._say(claim=replace(claim, serial=serial, plan=plan))
        yield from self._await(lambda: self._grant is not None and self._grant.serial == serial)
        assert self._grant
        return self._grant

    def _try_again(self) -> Script[None]:
        """Go on with the step under a new plan."""
        plan = self.plan
        if not isinstance(plan, TrainPlan):  # the job has failed: help to store the state before it
            yield Action.REWIND
            yield from self._until_step()
            raise Ended("the job ended in the middle of a step")
        if not plan.attempt:
            self.take((yield Action.HEAL_AGAIN if plan.heals else Action.DONATE_AGAIN))

    def _leave_body(self) -> None:
        self.report = replace(self.report, place=self.report.place + 1)

    def _until_step(self) -> Script[bool]:
        while not isinstance(plan := self.plan, FinishPlan):
            if isinstance(plan, RestorePlan):
                self._forget()
                self.take((yield Action.RESTORE))
            elif (yield from self._hold(plan)):
                self.take((yield Action.PREPARE))
                if isinstance(plan, TrainPlan):
                    return True
                self.take((yield Action.MERGE if isinstance(plan, MergePlan) else Action.CLOSE))
            yield from self._next_plan()
            if isinstance(plan, MergePlan) and self.plan.commits(plan):
                yield Action.APPLY_MERGE
            if isinstance(plan, RestorePlan) and isinstance(self.plan, GroupPlan):
                self.holds = None if self.plan.heals else self.plan.state.id
        self.leads = plan.leads and plan.outcome == "done"
        if plan.recall is not None and (not self.holds or self.holds[1] != plan.recall):
            self.holds = None
            yield Action.RECALL
        if plan.outcome != "done":
            raise Ended(plan.text or plan.outcome, preempted=plan.outcome == "preempted")
        return False

    def _forget(self) -> None:
        """A rollback undoes the wishes of the steps that it undoes."""
        self.holds, self._stopping, self._wants_to_stop = None, None, False
        self.report = replace(self.report, entered=0, started=0, quit=None, request=None)
        self.checked()  # it restores a state, with the gradient that was kept for it

    def _hold(self, plan: GroupPlan) -> Script[bool]:
        """False if another plan comes before all the replica's ranks have the state."""
        if self.holds == plan.state.id:
            if plan.heals:
                self.take((yield Action.HEAL_AGAIN))
            return True
        if failure := (yield Action.HEAL):
            self.take(failure)
            return False
        ready = Ready(self.plan.id)
        self._say(healed=self.plan.id, unchecked=True)
        yield from self._await(lambda: self._ready == ready or self.superseded)
        self.holds = plan.state.id if self._ready == ready else self.holds
        return self._ready == ready

    @property
    def _is_preempted(self) -> bool:
        return isinstance(self.plan, SavePlan) and self.plan.outcome == "preempted"

    def _offer_to_stop(self, *, left: bool) -> Script[None]:
        """A rank that is still in its loop goes on if another of its replica has."""
        if left and isinstance(self.plan, MergePlan):  # it may have changed the model since
            self._say(quit=self.plan.step, left=True)
            while isinstance(self.plan, MergePlan):
                yield from self._next_plan()
        if not isinstance(self.plan, TrainPlan):
            return
        step = self.plan.step - 1
        self._say(quit=step, left=left)
        yield from self._await(lambda: self._stopping is not None and self._stopping.step >= step)
        together = self._stopping == Stopping(step, True)
        while isinstance(self.plan, TrainPlan) and (left or (together and not self.plan.last)):
            yield from self._next_plan()
        if isinstance(self.plan, TrainPlan):
            self._say(quit=None)

    def _next_plan(self) -> Script[None]:
        yield from self._await(lambda: self.superseded)
        planned = self._plans.popleft()
        self.plan, self.sums = planned.plan, planned.sums

    def _await(self, done: Callable[[], bool]) -> Script[None]:
        self.wait()
        yield lambda: self.dismissal is not None or done()
        if order := self.dismissal:
            raise Ended(f"this replica is out of the job: {order.reason}", preempted=order.planned)
        self.work()

    def _say(self, **changes: Any) -> None:
        self.report, self.urgent = replace(self.report, **changes), True
