import pytest
from msgspec.structs import replace

from paft.protocol.coordinator import recovery
from paft.protocol.coordinator.audits import Audits
from paft.protocol.coordinator.buildings import Buildings
from paft.protocol.coordinator.machine import Coordinator
from paft.protocol.coordinator.rounds import Round
from paft.protocol.coordinator.state import CoordinatorState, Peer
from paft.protocol.member import Member
from paft.protocol.rank import Rank
from tests.protocol.features import Featured
from tests.protocol.scenarios.story import Story
from tests.protocol.simulation import World, check

SCHEDULES = range(2000)


def where(suits):
    return (seed for seed in range(20_000) if suits(Featured(seed)))


def test_the_invariants_hold_and_the_job_finishes_under_2000_schedules():
    check(SCHEDULES)


@pytest.mark.slow
def test_diloco_audits_and_rollbacks_end_as_without_faults_under_500_schedules():
    check(range(500), Featured)


def test_it_catches_members_that_obey_a_former_coordinator(monkeypatch):
    hear = Member.hear

    def obey(self, order):
        if order.epoch < self.epoch and getattr(order, "state", None) and self._plan:
            order = replace(order, epoch=self.epoch, generation=self._plan.generation)
        return hear(self, order)

    monkeypatch.setattr(Member, "hear", obey)
    with pytest.raises(AssertionError):
        check(range(5000), Featured)


def test_it_catches_an_audit_that_undoes_nothing(monkeypatch):
    monkeypatch.setattr(Audits, "_undo", lambda *_: None)
    with pytest.raises(AssertionError, match="a fault changed the result"):
        check(where(lambda w: w.settings.audit_every and w.bad_life and w.replicas > 1), Featured)


@pytest.mark.slow
def test_it_catches_a_building_that_heals_from_another(monkeypatch):
    monkeypatch.setattr(Buildings, "stranded", lambda *_: [])
    with pytest.raises(AssertionError, match=r"two histories|a fault changed the result"):
        check(where(lambda w: w.settings.outer_every and w.replicas > w.buildings > 1), Featured)


def test_the_job_finishes_when_the_leader_dies_at_the_end_and_another_misses_its_final_plan():
    check([72240])


def test_a_seed_replays_exactly(capsys):
    World(7, verbose=True).run()
    first = capsys.readouterr().out
    World(7, verbose=True).run()
    assert "FAULT" in first
    assert capsys.readouterr().out == first


def test_it_catches_a_commit_by_majority(monkeypatch):
    def majority(self):
        needed = len(self.shares) // 2 + 1 if self.kind == "train" else len(self.shares)
        return bool(self.shares) and len(self.votes) >= needed

    monkeypatch.setattr(Round, "voted", property(majority))
    with pytest.raises(AssertionError, match=r"stale replica|does not hold its sum"):
        check(SCHEDULES)


@pytest.mark.slow
def test_it_catches_retrying_a_step_in_doubt(monkeypatch):
    resume = recovery.resume

    def forget_votes(statuses, now):
        if resumed := resume(statuses, now):
            resumed.round.votes.clear()
        return resumed

    monkeypatch.setattr(recovery, "resume", forget_votes)
    with pytest.raises(AssertionError, match="two histories"):
        check(range(20_000))


def test_it_catches_a_broken_fence(monkeypatch):
    receive = Coordinator.receive

    def welcome_back(self, status, now):
        state = self._state
        step = state.round and state.round.kind == "train" and state.round
        stale = step and status.holds and status.holds[1] < step.state.step - 1
        if status.life in state.gone and stale and len(step.shares) < step.count:
            state.gone.remove(status.life)
            state.peers[status.life] = Peer(status, ("host",), now, now, now)
            state.groups.meet(status.life, "", state.settings)
            state.round.shares[status.life] = ()  # as if it were intact
            state.round.void(now)
        else:
            receive(self, status, now)

    monkeypatch.setattr(Coordinator, "receive", welcome_back)
    story = Story(2)  # in few random schedules does a dropped replica come back in time
    story.when("forward", 2, 1, story.cut_off, 5)
    story.when("forward", 4, 0, story.stand_still, 25)
    with pytest.raises(AssertionError, match="stale replica"):
        story.run()


def test_it_catches_dropping_the_last_intact_replica(monkeypatch):
    monkeypatch.setattr(CoordinatorState, "is_last", lambda self, life: False)
    with pytest.raises(AssertionError, match="last intact"):
        check(SCHEDULES)


def test_it_catches_a_rank_that_does_not_heal(monkeypatch):
    def hold(self, plan):
        self.holds = plan.state.id
        yield from ()
        return True

    monkeypatch.setattr(Rank, "_hold", hold)
    with pytest.raises(AssertionError, match="stale replica"):
        check(SCHEDULES)
