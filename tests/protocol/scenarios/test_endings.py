"""Preemption, drains, and scripts that stop early."""

import pytest

from paft.protocol import signals
from tests.protocol.scenarios.story import Story


def test_preemption_finishes_the_step_and_stores_it():
    story = Story(2, checkpoint_every=100)
    story.when("forward", 2, 0, story.tell, signals.Preempt())
    story.reads("""
        began after step 0, from scratch, on [0, 1]
        step 1 on 2
        ! Preempt()
        step 2 on 2
        over: preempted
    """)
    assert [step for _, step in story.stored] == [2]


def test_preemption_stores_the_step_of_a_job_with_no_checkpoint_dir_too():
    story = Story(2, checkpoint_every=0)
    story.when("forward", 1, 0, story.tell, signals.Preempt())
    story.reads("""
        began after step 0, from scratch, on [0, 1]
        ! Preempt()
        step 1 on 2
        over: preempted
    """)
    assert [step for _, step in story.stored] == [1]


class Resuming(Story):
    """Its supervisor has room for the replica elsewhere."""

    def over(self, signal):
        if signal.outcome != "preempted" or signal.stops:
            super().over(signal)
            return
        self.tell(None, signals.Resume())
        for life in list(self.lives.values()):
            self.at(self.now, self.end, life, "SIGTERM")


def test_a_preemption_that_is_taken_back_costs_no_step():
    story = Resuming(1, checkpoint_every=100)
    story.when("forward", 2, 0, story.tell, signals.Preempt())
    story.reads("""
        began after step 0, from scratch, on [0]
        step 1 on 1
        ! Preempt()
        step 2 on 1
        ! Resume()
        rolled back after step 2, from memory, on [0]
        step 3 on 1
        step 4 on 1
        over: done
    """)


@pytest.mark.parametrize("how", ["stop", "break"])
def test_a_script_that_stops_in_the_step_of_a_preemption_takes_no_more(how):
    story = Resuming(1, checkpoint_every=100)
    story.endings = {(0, 0): how}
    story.when("forward", 2, 0, story.tell, signals.Preempt())
    story.reads("""
        began after step 0, from scratch, on [0]
        step 1 on 1
        ! Preempt()
        step 2 on 1
        over: preempted
    """)


def test_a_drained_replica_leaves_at_a_step_boundary():
    story = Story(2)
    story.when("forward", 2, 0, story.tell, signals.Retire(2, "maintenance"))
    story.reads("""
        began after step 0, from scratch, on [0, 1]
        step 1 on 2
        ! Retire(life=2, reason='maintenance', undo=False)
        step 2 on 2
        replica 1 lost (drain): maintenance
        step 3 on 1
        replica 1 healed to step 3 from [0]
        step 4 on 2
        over: done
    """)


def test_a_stop_on_one_replica_brings_the_others_back_to_its_step():
    story = Story(3)
    story.endings = {(0, 0): "stop"}
    story.reads("""
        began after step 0, from scratch, on [0, 1, 2]
        step 1 on 3
        step 2 on 3
        replica 1 healed to step 2 from [0]
        replica 2 healed to step 2 from [0]
        over: done
    """)


def test_a_stop_holds_though_the_replica_that_stopped_dies():
    story = Story(2, snapshot_every=1)
    story.endings = {(0, 0): "stop"}
    story.when("vote", 3, 1, lambda _: story.kill(story.lives[1]))
    story.reads("""
        began after step 0, from scratch, on [0, 1]
        step 1 on 2
        step 2 on 2
        ! replica 0 is killed
        replica 0 lost (killed): SIGKILL
        replica 1 lost (rollback): the job rolls back
        replica 0 lost (rollback): the job rolls back
        rolled back after step 1, from memory, on [0, 1]
        step 2 on 2
        over: done
    """)


def test_a_break_on_every_replica_ends_the_job_at_that_step():
    story = Story(2)
    story.endings = {(0, 0): "break", (1, 0): "break"}
    story.reads("""
        began after step 0, from scratch, on [0, 1]
        step 1 on 2
        step 2 on 2
        over: done
    """)


def test_a_break_on_one_replica_brings_the_others_back_to_its_step():
    story = Story(2)
    story.endings = {(0, 0): "break"}
    story.reads("""
        began after step 0, from scratch, on [0, 1]
        step 1 on 2
        step 2 on 2
        replica 1 healed to step 2 from [0]
        over: done
    """)


def test_a_replica_of_which_one_rank_breaks_is_of_no_more_use():
    story = Story(2, size=2)
    story.endings = {(1, 0): "break"}
    story.reads("""
        began after step 0, from scratch, on [0, 1]
        step 1 on 2
        step 2 on 2
        replica 1 lost (drain): only some of its ranks left the loop
        step 3 on 1, retried
        replica 1 healed to step 3 from [0]
        over: done
    """)


def test_a_last_checkpoint_that_cannot_be_stored_fails_the_job():
    story = Story(2, steps=1, checkpoint_every=100)
    story.storage_is_broken = True
    story.reads("""
        began after step 0, from scratch, on [0, 1]
        step 1 on 2
        over: failed the disk is full
    """)


def test_a_replica_that_broke_out_is_not_made_the_leader_and_does_not_store_the_last_state():
    story, storers = Story(2, checkpoint_every=100, snapshot_every=100), []
    story.endings = {(1, 0): "break"}
    story.store = lambda worker, state: storers.append((worker.life.replica, state.step))
    story.run()
    assert storers == [(0, 2)]
    assert [life.workers[0].rank.leads for life in story.lives.values()] == [True, False]


def test_survivors_that_are_too_few_for_good_store_their_state_before_the_job_fails():
    story = Story(2, min_replicas=2, checkpoint_every=100)
    story.when("optimizer", 2, 0, story.tell, signals.Halt("too few replicas are left"))
    story.run()
    assert story.lines[-1] == "over: failed too few replicas are left"
    assert list(story.stored) == [(1, 2)]
