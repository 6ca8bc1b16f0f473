"""A member with no coordinator stores the state that it holds, and commits nothing."""

import pytest
from msgspec.structs import replace

from paft.protocol.history import BranchInfo, Cursor, State
from paft.protocol.member import Member, RankReport
from paft.protocol.messages import Claim, Dismiss
from paft.protocol.orphan import Orphan
from paft.protocol.plans import Heal, RestorePlan, TrainPlan
from paft.protocol.settings import JobSettings
from paft.protocol.votes import RestoreVote, SaveVote, TrainVote

STATE = State(BranchInfo("1-a", 1, None, 0), 7, Cursor(14))
RESTORE = RestorePlan(1, 1, 7, 0)
TRAIN = TrainPlan(1, 1, 8, 0, STATE, size=2, count=2, share=(0,))
REPORT = RankReport(0, "host", JobSettings(100, 2, checkpoint_every=50))


def orphaned(plan, report=REPORT):
    """What its rank is told after each of its reports."""
    member = Member(1, 0, 1)
    member.report(report)
    if plan:
        member.hear(RESTORE)
        member.report(replace(report, vote=RestoreVote(RESTORE.id)))
        member.hear(plan)
    orphan = Orphan(member.epoch, "nobody answers", preempted=True)

    def told(**changes):
        notices = member.report(replace(report, **changes))
        while order := orphan.answer(member.status()):
            notices += member.hear(order)
            if isinstance(order, Dismiss):
                break
        return notices

    return member, told


@pytest.mark.parametrize("vote", [None, TrainVote(TRAIN.id)], ids=["computing", "has voted"])
@pytest.mark.parametrize("every", [50, 0], ids=["checkpoint_dir", "none"])
def test_it_stores_the_state_before_the_step_under_way_and_then_leaves(vote, every):
    settings = JobSettings(100, 2, checkpoint_every=every)
    member, told = orphaned(TRAIN, replace(REPORT, settings=settings))
    (planned,) = told(vote=vote)
    save = planned.plan
    assert (save.kind, save.keep, save.state, save.size) == ("save", "storage", STATE, 1)
    assert not save.commits(TRAIN)
    assert not member.hear(replace(TRAIN, number=9)), "the old coordinator is no longer obeyed"
    assert told(vote=vote) == []
    assert told(vote=SaveVote(save.id)) == [Dismiss(2, "nobody answers", planned=True)]


@pytest.mark.parametrize(
    ("plan", "report"),
    [
        (None, REPORT),
        (RESTORE, REPORT),
        (replace(TRAIN, heal=Heal((0,))), REPORT),
    ],
    ids=["never admitted", "restoring", "healing"],
)
def test_with_nothing_to_store_it_just_leaves(plan, report):
    assert [type(notice) for notice in orphaned(plan, report)[1]()] == [Dismiss]


def test_it_does_what_is_left_of_an_evaluation_alone():
    _, told = orphaned(TRAIN)
    told()
    (grant,) = told(claim=Claim("evaluate", 3, 1, 0, version=(1, 5)))
    assert grant.recount
    (grant,) = told(claim=Claim("evaluate", 3, 2, 0, {1: b"b"}, version=grant.version))
    assert grant.items == (0, 2)
    (grant,) = told(claim=Claim("evaluate", 3, 3, 0, {0: b"a", 2: b"c"}, version=grant.version))
    assert grant.results == (b"a", b"b", b"c")
