"""Maps before a step's batches. A joiner is back a second after its replica was killed."""

from collections import Counter

import pytest

from paft import events
from paft.protocol.coordinator.recovery import ProtocolRecord
from paft.protocol.coordinator.state import CoordinatorState
from paft.protocol.coordinator.tasks import Tasks
from paft.protocol.messages import BEFORE_LOOP, Claim, Given, Status
from tests.protocol.scenarios.story import FOR_EVER, Story


class Mapping(Story):
    """Step 2 maps some items of a second each."""

    def __init__(self, replicas, items, **options):
        super().__init__(replicas, steps=2, **options)
        self.maps, self.lengths = {1: [1], 2: [items]}, dict.fromkeys(range(items), 1.0)
        self.made, self.commits, self.odd = [], {}, {}

    def start(self, replica):
        self.restart_seconds = 1.0 if self.dead else 0.0
        super().start(replica)

    def did(self, worker, task, item):
        if worker.rank.plan.step == 2 and not worker.index:
            self.made.append((worker.life.number, item))

    def count(self, life, items):
        return items + (life.number in self.odd and items > 1)

    def healed(self, worker):
        pass

    def act(self, effect):
        if isinstance(effect, events.Committed):
            self.commits[effect.step] = effect
        super().act(effect)

    def at_its_item(self, number, replica, then, *arguments):
        seen = Counter()

        def count(life):
            seen[replica] += 1
            return then(life, *arguments) if seen[replica] == number else 0

        self.when("task", 2, replica, count, times=number)

    @property
    def repeated(self):
        return len(self.made) - len({item for _, item in self.made})


@pytest.mark.parametrize("size", [1, 2])
def test_a_kill_costs_no_finished_item_and_the_joiner_takes_items_of_the_same_map(size):
    story = Mapping(3, 24, size=size)
    story.at_its_item(3, 1, story.kill)
    story.reads("""
        began after step 0, from scratch, on [0, 1, 2]
        step 1 on 3
        ! replica 1 is killed
        replica 1 lost (killed): SIGKILL
        replica 1 healed to step 1 from [0, 2]
        step 2 on 3, retried
        over: done
    """)
    made = Counter(life for life, _ in story.made)
    assert (story.repeated, made[2]) == (0, 2)
    assert made[4] >= 3


def test_nor_does_the_loss_of_a_replica_together_with_the_coordinator():
    story = Mapping(3, 24)
    story.lengths[0] = 9.0  # which is under way throughout
    story.at_its_item(3, 1, lambda life: story.kill_coordinator(life) or story.kill(life))
    story.run()
    assert "! the coordinator dies" in story.lines
    assert (len(story.made), story.repeated) == (24, 0)


def test_a_step_accounts_for_generating_waiting_and_lost_items():
    story = Mapping(2, 4)
    story.lengths[0] = 9.0
    story.run()
    step = story.commits[2]
    assert (step.generating, step.waiting) == pytest.approx((6.0, 3.0), abs=0.1)
    assert step.redone == step.absent == 0

    story = Mapping(2, 4)
    story.lengths[0] = story.lengths[1] = 9.0
    story.at_its_item(1, 1, lambda life: story.at(story.now + 4, story.kill, life))
    story.run()
    step = story.commits[2]
    assert (step.generating, step.redone) == pytest.approx((10.0, 2.0), abs=0.1)
    parts = step.generating + step.waiting + step.redone + step.absent
    assert step.absent > 0.5
    assert 0 < step.seconds - parts < 1, "the rest is the batches"


def test_an_item_that_raises_everywhere_stops_the_job_and_is_named():
    story = Mapping(4, 12)

    def poison(life):
        if life.member.status().claim.doing == (5,):
            story.raises(life, microbatch=None)

    story.when("task", 2, None, poison, times=99)
    story.run()
    assert sum("raises" in line for line in story.lines) == 3
    assert "failed 3 times in item 5 of job.map: ValueError" in story.lines[-1]


def test_a_slow_item_is_waited_for_and_a_hung_one_is_found():
    story = Story(2)
    story.maps, story.lengths = {3: [4], 4: [4]}, {0: 40.0}
    story.when("task", 4, 1, story.stand_still, FOR_EVER)
    story.run()
    assert [line[:21] for line in story.lines if "lost" in line] == ["replica 1 lost (hang)"]
    assert story.lines[-1] == "over: done"


def test_replicas_with_different_numbers_of_items_stop_the_job():
    story = Mapping(2, 4)
    story.odd = {2}
    story.run()
    assert "failed replica 1 calls job.map with 5 items, and another with 4" in story.lines[-1]


def test_a_joiner_with_other_items_is_refused_and_the_others_go_on():
    story = Mapping(2, 12)
    story.odd = {3}
    story.at_its_item(1, 1, story.kill)
    story.run()
    assert any("(differs): replica 1 calls job.map with 13 items" in each for each in story.lines)
    assert story.lines[-1] == "over: done"


def test_a_step_does_not_count_if_a_joiner_that_made_results_is_refused():
    story = Mapping(2, 12)
    story.healed = lambda worker: story.differing.add(worker.life)
    story.at_its_item(1, 1, story.kill)
    story.run()
    assert "failed a restarted replica has made results of job.map, but" in story.lines[-1]
    assert list(story.commits) == [1]
    assert max(story.stored)[1] == 1


def test_nor_if_a_replica_that_made_results_has_a_wrong_state():
    story = Mapping(3, 6, snapshot_every=1)
    story.at_its_item(1, 1, story.flip_a_bit)
    story.run()
    assert any(line.startswith("rolled back") for line in story.lines)
    assert story.lines[-1] == "over: done"


def test_a_map_before_the_loop_never_waits_for_weights_that_no_replica_has():
    state, tasks = CoordinatorState(1, ProtocolRecord()), Tasks()

    def granted(life, basis, **more):
        given = Given(2, 0, basis)
        claim = Claim("map", 2, 1, BEFORE_LOOP, given=given, lasting=True, leads=life == 1, **more)
        status = Status(life, life, 1, 1, place=BEFORE_LOOP, claim=claim)
        return [each.order.items for each in tasks.take(state, status, 0.0)]

    assert granted(1, basis=11, open=False) == []  # only its rank 1 is there, with other shards
    assert granted(1, basis=10) == [(0,)]
    assert granted(2, basis=20) == []
    state.gone.add(1)
    assert granted(2, basis=20) == [(0,)]
