"""How a new coordinator takes over: what the last one wrote down, and what the members say."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from msgspec import Struct

from paft.events import Outcome
from paft.protocol.coordinator.rounds import Round
from paft.protocol.history import Request, Rollback
from paft.protocol.messages import Status
from paft.protocol.plans import CheckPlan, GroupPlan, TrainPlan
from paft.protocol.settings import JobSettings
from paft.timing import WAIT_FOR_ALL, WAIT_FOR_ANY


class Ending(Struct, frozen=True):
    """The job closes once it holds this step."""

    step: int
    outcome: Outcome = "done"
    text: str = ""
    stops: bool = False  # it is preempted, and its script has stopped it too


class ProtocolRecord(Struct, frozen=True):
    """Stored before any plan that depends on it is sent. It changes with membership, not steps.

    Whoever is not in ``members`` was dismissed and stays fenced, and those in it are at most one
    commit apart. So two coordinators cannot go on with two halves of a job.
    """

    members: tuple[tuple[int, int], ...] = ()  # life, replica
    leader: int | None = None
    settings: JobSettings | None = None
    ending: Ending | None = None
    began: bool = False
    over: bool = False  # the members were told to finish
    strikes: tuple[tuple[int, int | None, int], ...] = ()
    job: int = 0
    earlier: dict[int, int] = {}  # the last step of each job that the script ran before
    requests: tuple[Request, ...] = ()
    rollbacks: tuple[Rollback, ...] = ()
    buildings: tuple[str, ...] = ()  # their names, by number
    parts: int = 0  # their number at the first launch
    released: bool = False  # the job was over once, so only one replica may come back
    launch: tuple[int, int] = (0, 0)  # the serial and the step of this launch's first state


@dataclass(frozen=True)
class Resumed:
    round: Round  # if all its members have voted, the last coordinator may have committed it
    stopped: set[int]  # stopped at the round's state
    planned: int  # members of its last plan, some of whom may be gone


def resume(statuses: Mapping[int, Status], now: float) -> Resumed | None:
    """The round that the reachable members are in, or None if none of them holds state.

    A member that cannot be reached may have heard a commit. Then all the others had voted, so
    committing whenever they have gives one history.
    """
    plans = {life: s.plan for life, s in statuses.items() if isinstance(s.plan, GroupPlan)}
    holders = [life for life in plans if statuses[life].holds]
    if not holders:
        return None
    newest = max((plans[life] for life in holders), key=lambda plan: (plan.number, plan.id))
    step = newest if isinstance(newest, TrainPlan) else None
    sets_aside = step and not step.sites.independent
    quitters = {life for life in holders if statuses[life].quit and sets_aside}
    current = {life for life in holders if statuses[life].holds == newest.state.id}
    # One that is a round behind has voted, and its next plan tells it of the commit.
    behind = {life for life in holders if newest.commits(plans[life])}
    members = [
        life
        for life in holders
        if life not in quitters and (life in current or (life in behind and statuses[life].vote))
    ]
    here = {life for life in members if plans[life].number == newest.number}
    shares = {k: plan.share for k in here if isinstance(plan := plans[k], TrainPlan)}
    round_ = Round(
        newest.number,
        newest.kind,
        newest.state,
        now,
        {life: shares.get(life, ()) for life in members},
        count=step.count if step else 0,
        missing=step.missing if step else (),
        # Their step was taken after another member had stopped, and counts for nothing.
        joiners={k: now for k in members if k in behind & current and plans[k].kind == "train"},
        unchecked={life for life in members if statuses[life].unchecked},
        savers={life: plans[life].keep for life in here},
        writers=tuple(dict.fromkeys(each for life in members for each in plans[life].writers)),
        verify=newest.verify,
        capture=newest.capture,
        agreed=newest.agreed,
        audit=bool(step and step.audit),
        cleared=bool(step and step.cleared),
        lists=isinstance(newest, CheckPlan) and newest.lists,
        last=bool(step and step.last),
    )
    for life in here:
        if (vote := statuses[life].vote) and vote.plan == newest.id:
            round_.vote(life, vote)
    return Resumed(round_, quitters & current, newest.size)


def deadline(
    resumed: Resumed | None,
    absent: Collection[int],
    silent: Collection[int],
    born: float,
    answered: float,
) -> float:
    """Until when to wait for the members that have not reported.

    ``answered`` is when a member's silence last ended, or else the coordinator's birth.
    """
    if not resumed or all(life in silent for life in resumed.round.shares):
        return answered + WAIT_FOR_ANY
    return born if all(life in silent for life in absent) else born + WAIT_FOR_ALL
