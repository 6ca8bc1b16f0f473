"""Replicas whose gradients differ."""

import math
import random
from itertools import count

import pytest

from paft.protocol import signals
from paft.protocol.coordinator import rollbacks
from paft.protocol.coordinator.audits import Audits
from paft.protocol.history import Rollback
from paft.protocol.rank import Rank
from paft.protocol.votes import Found, Gradient, Measure
from tests.protocol.features import Featured
from tests.protocol.scenarios.story import Story
from tests.protocol.simulation import check, found_in

SOUND = Measure(1.0, 1.0, 0)


class Audited(Story):
    """``measure(life, step)`` is what a life makes of any microbatch of that step."""

    def __init__(self, replicas, measure, *, oldest=0, **settings):
        super().__init__(replicas, **{"audit_every": 1, "checkpoint_every": 2} | settings)
        self.measure, self.oldest, self.pledges = measure, oldest, set()

    def compute(self, worker, position, thorough):
        return Gradient(position, ((self.measure(worker.life, worker.rank.plan.step),),))

    def check_holder(self, worker, plan):
        self.pledges |= set(plan.owed)

    def kept(self, worker):
        return tuple(sorted({step for _, step in self.stored if step >= self.oldest}))

    def newest(self, worker):
        undone = worker.rank.plan.rollbacks
        found, value = found_in(
            {
                (serial, step): state
                for (serial, step), state in self.stored.items()
                if not any(serial < each.serial and step > each.step for each in undone)
            }
        )
        return (Found("nothing") if found.source == "scratch" and worker.value else found), value

    def told(self, part):
        return [line for line in self.lines if part in line]


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("sound", [1, 5])
def test_one_finite_gradient_beats_four_that_are_not(sound, value):
    def measure(life, step):
        faulty = step > 1 and life.number <= 5 and life.number != sound
        return Measure(value, value, 1) if faulty else Measure(1e3 if step == 2 else 1.0, 1.0, 0)

    story = Audited(5, measure)
    story.run()
    accused = {int(line.split()[1]) for line in story.told("(miscomputed)")}
    assert (accused, story.lines[-1]) == (set(range(5)) - {sound - 1}, "over: done")


def test_a_batch_that_is_nan_on_every_replica_accuses_nobody():
    story = Audited(5, lambda life, step: Measure(math.nan, 0, life.number) if step == 2 else SOUND)
    story.run()
    assert (story.told(" lost "), story.lines[-1]) == ([], "over: done")


def test_two_replicas_that_keep_differing_stop_the_job_at_a_state_from_before():
    story = Audited(
        2, lambda life, step: Measure(1, 1, life.replica) if step > 38 else SOUND, steps=50
    )
    story.run()
    assert not story.told("step 39 on")
    assert "no two agreed on 3 tries" in story.lines[-1]
    assert max(story.stored)[1] <= 37 - 32


@pytest.mark.parametrize(
    ("exact", "noise", "ending"),
    [(False, 1e-6, "done"), (True, 1e-6, "as exact=True needs"), (False, 0.5, "as audit_every")],
)
def test_noise_stops_a_job_that_is_exact_or_whose_audits_it_blinds(exact, noise, ending):
    digests, dice = count(), random.Random(0)
    story = Audited(3, lambda *_: Measure(1 + noise * dice.random(), 1, next(digests)), exact=exact)
    story.run()
    assert ending in story.lines[-1]
    assert (bool(story.told("step 1 on")), story.told(" lost ")) == (ending == "done", [])


def test_a_job_that_has_kept_nothing_from_before_a_fault_stores_its_state_and_stops():
    def measure(life, step):
        return Measure(1, 1, 1) if life.number == 2 and step > 40 else SOUND

    story = Audited(3, measure, oldest=36, steps=50)
    story.run()
    assert "any step after 7, and nothing before step 36 is kept" in story.lines[-1]
    assert (max(story.stored), story.pledges) == ((1, 41), {Rollback(2, 7, None)})


def test_a_step_whose_commit_only_a_lost_member_heard_is_not_taken_again():
    def receive_order(life, order):
        if order.epoch > 1 or getattr(order, "step", 0) != 3:
            hear(life, order)
        elif life.replica == 1:
            hear(life, order)
            story.kill_coordinator(life)
            story.at(story.now + 0.5, story.kill, life)

    story = Audited(3, lambda *_: SOUND)
    hear, story.receive_order = story.receive_order, receive_order
    story.run()
    assert story.told("step 2 on") == ["step 2 on 3", "step 2 on 2"]  # each coordinator's word
    assert (story.told("rolled back"), story.lines[-1]) == ([], "over: done")


def test_a_step_that_a_lost_member_voted_for_is_taken_again_unless_it_was_cleared():
    def measure(life, step):
        return Measure(1e6, 1, 1) if (life.number, step) == (2, 2) else SOUND

    story = Audited(3, measure)
    story.when("commit", 2, 1, story.kill_coordinator)
    story.when("commit", 2, 1, lambda life: story.at(story.now + 0.5, story.kill, life))
    story.run()
    assert (story.told("step 2 on"), story.lines[-1]) == (["step 2 on 2, retried"], "over: done")


def test_a_cleared_step_is_judged_anew_when_a_survivor_takes_over_a_lost_share():
    def measure(life, step):
        is_retry = story.told("is killed")
        return Measure(1e6, 1, 1) if (life.number, step) == (1, 2) and is_retry else SOUND

    def receive_order(life, order):
        if life.number == 4 and getattr(order, "cleared", False) and order.step == 2:
            story.kill(life)
        else:
            hear(life, order)

    story = Audited(4, measure)
    hear, story.receive_order = story.receive_order, receive_order
    story.run()
    assert len(story.told("replica 0 lost (miscomputed)")) == 1


def alone(errs, wrong, *, size=1, **settings):
    """``errs(life, n)`` is asked for the nth computation in step 3 of the replica's last rank."""
    story, turns = Audited(1, None, **settings), count()
    story.size = size

    def compute(worker, position, thorough):
        asked = worker.rank.plan.step == 3 and worker.index == size - 1
        measure = wrong() if asked and errs(worker.life.number, next(turns)) else SOUND
        return Gradient(position, ((measure,),))

    story.compute = compute
    story.run()
    return story


def scattered(by, dice=random.Random(0)):  # noqa: B008
    return lambda: Measure(1 + by * dice.random(), 1 + by * dice.random(), dice.getrandbits(60))


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize(
    "wrong", [lambda: Measure(math.nan, 0, 1), lambda: Measure(1e6, 1, 1), scattered(0.1)]
)
def test_a_lone_replica_that_errs_now_and_then_is_dropped_and_its_steps_undone(wrong, exact):
    story = alone(lambda life, n: life == 1 and n % 2 == 0, wrong, exact=exact)
    assert len(story.told("when it is repeated")) == 1
    assert (story.told("not deterministic"), story.lines[-1]) == ([], "over: done")
    assert [each.step for each in story.record.rollbacks] == [0]


@pytest.mark.parametrize("exact", [False, True])
def test_a_lone_replicas_last_bit_is_an_error_only_where_bits_are_promised(exact):
    story = alone(lambda life, n: life == 1 and n == 6, scattered(1e-7), size=2, exact=exact)
    assert len(story.told("(miscomputed)")) == exact
    assert len(story.told("gradients on rank 1, so the kernels")) == (not exact)
    assert story.lines[-1] == "over: done"


@pytest.mark.parametrize("noise", [1e-6, 1e-2])
def test_a_lone_replicas_noise_accuses_no_slot(noise):
    for seed in range(20):
        story = alone(lambda *_: True, scattered(noise, random.Random(seed)))
        assert (story.told(" lost "), story.lines[-1]) == ([], "over: done")


def test_a_lone_replica_that_errs_again_after_its_restart_stops_the_job_at_an_earlier_state():
    story = alone(lambda life, n: n % 2 == 0, scattered(0.1), size=2)
    assert len(story.told("(miscomputed)")) == 1
    assert "step 3: replica 0 disagrees with itself again on rank 1" in story.lines[-1]
    assert max(story.stored)[1] == 0


def test_a_spike_that_a_lone_replica_repeats_is_put_down_to_the_data():
    story = alone(lambda *_: True, lambda: Measure(1e6, 1, 1), size=2)
    assert len(story.told("norm 1e+06, which comes from rank 1, in all of 4 computations")) == 1
    assert (story.told(" lost "), story.lines[-1]) == ([], "over: done")


def test_the_simulation_catches_a_lone_replica_that_is_not_held_to_its_own_results(monkeypatch):
    monkeypatch.setattr(Audits, "_acquits", lambda *_: True)
    with pytest.raises(AssertionError, match="disagreed with itself"):
        check((seed for seed in range(500) if Featured(seed).flaky), Featured)


def test_the_simulation_catches_a_verdict_that_is_not_in_storage(monkeypatch):
    monkeypatch.setattr(rollbacks, "owed", lambda *_: ())
    with pytest.raises(AssertionError, match="a verdict is not in storage"):
        check((seed for seed in range(200) if not Featured(seed).askers), Featured)


def test_the_simulation_catches_a_roll_back_that_returns_before_it_is_recorded(monkeypatch):
    monkeypatch.setattr(Rank, "await_record", lambda self: (yield from ()))
    with pytest.raises(AssertionError, match="not one rollback"):
        check((seed for seed in range(1000) if Featured(seed).askers), Featured)


def test_a_joiner_that_differs_after_a_rollback_past_the_launchs_start_is_refused_alone():
    (earlier := Audited(3, lambda life, step: SOUND, steps=8)).run()
    story = Audited(3, lambda life, step: SOUND, steps=12)
    story.stored = earlier.stored
    story.when("forward", 10, 0, story.tell, signals.RollBack("theirs", 2, 0))
    story.when("forward", 5, 1, story.kill)
    story.when("heal", 6, 1, story.differing.add)
    story.run()
    assert story.told("after step")[0].startswith("began after step 8")
    assert story.told("(differs)") == ["replica 1 lost (differs): its gradient differs"]
    assert story.lines[-1] == "over: done"
