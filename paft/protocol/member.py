"""A replica's side of the protocol: many ranks' reports go in, one status comes out."""

import math
from collections.abc import Sequence

import msgspec
from msgspec import Struct

from paft.protocol.history import Request, StateId
from paft.protocol.messages import (
    Activity,
    Claim,
    Dismiss,
    Grant,
    Introduction,
    Made,
    Order,
    Recorded,
    Status,
)
from paft.protocol.plans import GroupPlan, Plan, PlanId, RestorePlan
from paft.protocol.settings import JobSettings
from paft.protocol.votes import Vote, pool


class MetricSums(Struct, frozen=True):
    """A step's sums over all replicas: of the microbatches' weights and of each metric."""

    weight: float = 0.0
    weighted: bool = False  # the script gave weights
    metrics: dict[str, tuple[float, float]] = {}  # weighted sum, sum of weights
    disputed: bool = False  # some batches must run again, to show how their writes add up


class RankReport(Struct, frozen=True, tag=True, omit_defaults=True):
    """All that one rank has to say."""

    rank: int
    host: str
    settings: JobSettings
    model: str = ""  # a fingerprint of its shard
    entered: int = 0  # the last step whose body it entered
    started: int = 0  # the last step whose batches it began
    healed: PlanId | None = None
    trouble: tuple[PlanId, str] | None = None
    vote: Vote | None = None
    sums: MetricSums | None = None
    quit: int | None = None  # it would stop after this step
    left: bool = False  # and it has broken out of the loop, so it cannot go on
    changed: bool = False  # the model, since then
    fatal: str = ""
    unchecked: bool = False
    mismatch: str = ""
    warned: bool = False
    activity: Activity = Activity()
    place: int = 0
    claim: Claim | None = None
    shelf: str = ""
    made: Made | None = None
    request: Request | None = None
    site: str = ""
    closed: bool = False


class Planned(Struct, frozen=True, tag=True):
    """Every rank gets the same plans in the same order, so all compute the same microbatches."""

    plan: Plan
    sums: MetricSums | None = None  # of the step that this plan commits


class Ready(Struct, frozen=True, tag=True):
    """All ranks have healed."""

    plan: PlanId


class Stopping(Struct, frozen=True, tag=True):
    """Whether all ranks stop after the step, or some have begun the next."""

    step: int
    together: bool


Notice = Planned | Ready | Stopping | Dismiss | Grant | Recorded


class Member:
    def __init__(
        self, life: int, replica: int, size: int, job: int = 0, kept: dict[str, Claim] | None = None
    ) -> None:
        """``kept`` has the results of tasks, and may outlive one connection."""
        self._life, self._replica, self._size, self._job = life, replica, size, job
        self._kept = {} if kept is None else kept
        self._reports: dict[int, RankReport] = {}
        self._sequence = self._answered = 0
        self._doing = Grant(0, 0)  # the coordinator's last
        self._holds: StateId | None = None
        self._ready: PlanId | None = None
        self._stopping: Stopping | None = None
        self._plan: Plan | None = None
        self.epoch = 0

    def hear(self, order: Order) -> list[Notice]:
        # Once it has told a coordinator its vote, no earlier one may decide that round for it.
        if order.epoch < self.epoch:
            return []
        self.epoch = order.epoch
        if isinstance(order, Dismiss | Recorded):
            return [order]
        if isinstance(order, Grant):
            return self._hear_grant(order)
        if not isinstance(order, Plan) or order.job != self._job:
            return []
        if self._plan and order.id <= self._plan.id:
            return []
        last, vote = self._plan, self._vote()
        commits = bool(last and vote and order.commits(last))
        if isinstance(order, RestorePlan):
            self._holds = self._stopping = None
        elif isinstance(order, GroupPlan):
            state = order.state.id
            if commits and order.heals:
                self._holds = None  # it applies a step that counts for nothing
            elif state != self._holds:
                # The fence: a newer state comes only from a sum that it voted for, or a heal.
                if not (order.heals or commits):
                    return [Dismiss(order.epoch, "this replica missed a commit")]
                self._holds = None if order.heals else state
            for claim in list(self._kept.values()):
                if claim.is_stale(self._job, state):
                    del self._kept[claim.task]
        self._plan = order
        sums = [report.sums for report in self._in_order() if report.sums]
        return [Planned(order, _pool_sums(sums) if commits and sums else None), *self._redirect()]

    def report(self, report: RankReport) -> list[Notice]:
        self._reports[report.rank] = report
        notices = self._answer_lone_claims() or self._redirect()
        plan, reports = self._plan, self._reports.values()
        if isinstance(plan, GroupPlan) and self._ready != plan.id == report.healed:  # noqa: SIM102
            if all(each.healed == plan.id for each in reports):
                self._holds, self._ready = plan.state.id, plan.id
                notices.append(Ready(plan.id))
        step = min((each.quit for each in reports if each.quit is not None), default=None)
        if isinstance(plan, RestorePlan):
            return notices  # some may still speak of the steps that are undone
        if step is not None and (not self._stopping or self._stopping.step < step):
            together = all(each.quit == step for each in reports)
            # A rank that can go on does so as soon as another might be waiting for it.
            left = any(each.left for each in reports)
            reached = (
                each.started if left and not (each.claim and each.quit is None) else each.entered
                for each in reports
            )
            if together or max(reached) > step:
                self._stopping = Stopping(step, together)
                notices.append(self._stopping)
        return notices

    def status(self) -> Status | None:
        """None until every rank has reached the loop."""
        if len(self._reports) < self._size:
            return None
        self._sequence += 1
        plan, reports, stopping = self._plan, self._reports.values(), self._stopping
        stranger = plan is None or plan.epoch < self.epoch
        left = any(each.left and each.quit is not None for each in reports)
        troubles = dict(each.trouble for each in reports if each.trouble)
        return Status(
            self._life,
            self._replica,
            self._sequence,
            self.epoch,
            heard=plan.id if plan else None,
            holds=self._holds,
            vote=self._vote(),
            trouble=troubles.get(plan.id, "") if plan else "",
            quit=stopping is not None and stopping.together,
            left=left,
            split=left and stopping is not None and not stopping.together,
            changed=any(each.changed for each in reports),
            fatal=next((each.fatal for each in reports if each.fatal), ""),
            unchecked=any(each.unchecked for each in reports),
            mismatch=next((each.mismatch for each in reports if each.mismatch), ""),
            warned=any(each.warned for each in reports),
            activity=self._activity(),
            job=self._job,
            place=min(each.place for each in reports),
            claim=self._claim(),
            shelf=self._reports[0].shelf,
            made=self._reports[0].made,
            request=next((each.request for each in reports if each.request), None),
            closed=self._reports[0].closed,
            kept=tuple(self._kept.values()) if stranger else (),
            introduction=self._introduction() if stranger else None,
            plan=plan if stranger else None,
        )

    def news(self) -> object:
        """Changes when the status should go out at once, and not with the next heartbeat."""
        reports = self._reports.values()
        vote = self._vote()
        return (
            len(reports) == self._size,
            vote and vote.plan,
            self._ready,
            self._stopping,
            any(each.closed for each in reports if not each.rank),
            {each.request for each in reports} - {None},
            {each.claim and each.claim.serial for each in reports} - {None},
            {(each.trouble, each.fatal, each.left, each.activity.allowance) for each in reports},
            {(each.unchecked, each.mismatch) for each in reports},
        )

    def _answer_lone_claims(self) -> list[Notice]:
        """Outside the loop a rank may be alone at a task, as when only it broke out."""
        reports = self._reports.values()
        for claim in (each.claim for each in reports if each.claim and each.claim.lasting):
            past = (each.closed or each.place > claim.place >= 0 for each in reports)
            if claim.serial > self._answered and any(past):
                self._answered = claim.serial
                return [Grant(self.epoch, claim.serial)]
        return []

    def _redirect(self) -> list[Notice]:
        """All ranks take up a new plan between the same two items."""
        plan, claim = self._plan, self._claim()
        if not (plan and claim and claim.open) or claim.plan in (None, plan.id):
            return []
        self._answered = claim.serial
        return [Grant(self.epoch, claim.serial, plan=plan.id)]

    def _hear_grant(self, grant: Grant) -> list[Notice]:
        if not (claim := self._claim()) or not claim.open or claim.serial != grant.serial:
            return []
        if grant.task not in ("", claim.task):
            return []
        self._answered, self._doing = grant.serial, grant
        for task in grant.freed:
            self._kept.pop(task, None)
        if grant.results and not grant.sources:
            results = dict(enumerate(grant.results))
            self._kept[claim.task] = msgspec.structs.replace(claim, results=results)
        return [grant]

    def _in_order(self) -> list[RankReport]:
        return [self._reports[rank] for rank in sorted(self._reports)]

    def _vote(self) -> Vote | None:
        plan, reports = self._plan, self._reports.values()
        if not plan or not all(each.vote and each.vote.plan == plan.id for each in reports):
            return None
        return pool([report.vote for report in self._in_order() if report.vote])

    def _claim(self) -> Claim | None:
        """It is open once every rank has made it."""
        claims = [report.claim for report in self._in_order() if report.claim]
        if not claims:
            return None
        first = min(claims, key=lambda claim: claim.serial)
        if (
            first.serial <= self._answered
            or sum(c.serial == first.serial for c in claims) < self._size
        ):
            doing = self._doing.items if self._doing.task == first.task else ()
            return msgspec.structs.replace(first, results={}, copies={}, open=False, doing=doing)
        return msgspec.structs.replace(first, fetched=all(claim.fetched for claim in claims))

    def _activity(self) -> Activity:
        """A rank that is inside a collective looks busy, but has begun more of them."""
        each = [report.activity for report in self._reports.values()]
        busy = {r: x.activity for r, x in self._reports.items() if not x.activity.waiting}
        fewest = min((activity.collectives for activity in busy.values()), default=0)
        behind = [rank for rank, activity in busy.items() if activity.collectives == fewest]
        return msgspec.structs.replace(
            busy[behind[0]] if behind else each[0],
            rank=behind[0] if len(behind) == 1 else None,
            progress=sum(activity.progress for activity in each),
            allowance=max(activity.allowance for activity in each),
        )

    def _introduction(self) -> Introduction:
        reports = self._in_order()
        settings = reports[0].settings
        models = tuple((f"the model on rank {each.rank}", each.model) for each in reports)
        return Introduction(
            msgspec.structs.replace(settings, described=settings.described + models),
            tuple(report.host for report in reports),
            reports[0].site,
        )


def _pool_sums(sums: Sequence[MetricSums]) -> MetricSums:
    """Ranks average their gradients, so their weights are averaged too.

    A rank that gave no weights, such as an early pipeline stage, takes those of the others.
    """
    weights = [each.weight for each in sums if each.weighted] or [sums[0].weight]
    metrics: dict[str, tuple[float, float]] = {}
    for each in sums:
        for name, (total, weight) in each.metrics.items():
            before = metrics.get(name, (0.0, 0.0))
            metrics[name] = before[0] + total, before[1] + weight
    disputed = any(each.disputed for each in sums)
    return MetricSums(math.fsum(weights) / len(weights), metrics=metrics, disputed=disputed)
