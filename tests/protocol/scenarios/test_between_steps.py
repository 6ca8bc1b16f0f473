"""Short steps, and work that replicas share between steps."""

from tests.protocol.scenarios.story import Story


def test_an_epoch_ends_in_a_step_that_has_fewer_microbatches_than_replicas():
    story = Story(3, steps=3)
    story.epoch_length = 7
    story.when("forward", 2, 0, story.kill)
    story.reads("""
        began after step 0, from scratch, on [0, 1, 2]
        step 1 on 3
        ! replica 0 is killed
        replica 0 lost (killed): SIGKILL
        step 2 on 2, with 1 microbatches, retried
        replica 0 healed to step 2 from [1, 2]
        step 3 on 3
        over: done
    """)


def test_others_take_over_what_a_lost_replica_was_to_evaluate():
    story = Story(2, steps=1)
    story.tasks = {1: [(4, False)]}
    story.when("task", 1, 0, story.kill)
    story.reads("""
        began after step 0, from scratch, on [0, 1]
        step 1 on 2
        ! replica 0 is killed
        replica 0 lost (killed): SIGKILL
        replica 1 does item 1
        replica 1 does item 0
        replica 1 does item 2
        replica 1 does item 3
        replica 0 healed to step 1 from [1]
        over: done
    """)


def test_what_is_done_once_is_the_leaders_to_do():
    story = Story(3, steps=1)
    story.tasks = {1: [(1, True)]}
    story.when("optimizer", 1, 0, story.stand_still, 5)
    story.reads("""
        began after step 0, from scratch, on [0, 1, 2]
        step 1 on 3
        ! replica 0 stands still
        replica 0 does item 0 as the leader
        over: done
    """)


def test_if_the_leader_dies_over_it_another_leads_and_does_it():
    story = Story(3, steps=1)
    story.tasks = {1: [(1, True)]}
    story.when("task", 1, 0, story.kill)
    story.reads("""
        began after step 0, from scratch, on [0, 1, 2]
        step 1 on 3
        ! replica 0 is killed
        replica 0 lost (killed): SIGKILL
        replica 1 does item 0 as the leader
        replica 0 healed to step 1 from [1, 2]
        over: done
    """)
