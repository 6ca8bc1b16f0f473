"""Deaths, freezes, hangs and cut links, as docs/faults.md tells them."""

from paft.protocol import signals
from tests.protocol.scenarios.story import FOR_EVER, Story


def test_survivors_retry_the_step_and_the_lost_replica_heals():
    story = Story(3)
    story.when("forward", 2, 1, story.kill)
    story.reads("""
        began after step 0, from scratch, on [0, 1, 2]
        step 1 on 3
        ! replica 1 is killed
        replica 1 lost (killed): SIGKILL
        step 2 on 2, retried
        replica 1 healed to step 2 from [0, 2]
        step 3 on 3
        step 4 on 3
        over: done
    """)


def test_a_shrunk_step_leaves_the_lost_microbatches_to_the_next():
    story = Story(3, shrink=True)
    story.when("forward", 2, 1, story.kill)
    story.reads("""
        began after step 0, from scratch, on [0, 1, 2]
        step 1 on 3
        ! replica 1 is killed
        replica 1 lost (killed): SIGKILL
        step 2 on 2, with 4 microbatches, retried
        replica 1 healed to step 2 from [0, 2]
        step 3 on 3
        step 4 on 3
        over: done
    """)


def test_with_no_intact_replica_the_job_rolls_back_to_its_snapshot():
    story = Story(2)
    story.when("forward", 4, 0, story.kill_all)
    story.reads("""
        began after step 0, from scratch, on [0, 1]
        step 1 on 2
        step 2 on 2
        step 3 on 2
        ! replica 0 is killed
        ! replica 1 is killed
        replica 0 lost (killed): SIGKILL
        replica 1 lost (killed): SIGKILL
        rolled back after step 2, from memory, on [0, 1]
        step 3 on 2
        step 4 on 2
        over: done
    """)


def test_a_silent_host_is_dropped_and_stays_fenced_when_it_is_back():
    story = Story(2)
    story.when("forward", 2, 1, story.cut_off, 5)
    story.when("forward", 4, 0, story.stand_still, 25)
    story.reads("""
        began after step 0, from scratch, on [0, 1]
        step 1 on 2
        ! replica 1 is cut off for 5 s
        replica 1 lost (host): silent
        step 2 on 1, retried
        step 3 on 1
        ! replica 0 stands still
        step 4 on 1
        replica 1 healed to step 4 from [0]
        over: done
    """)


def test_the_last_intact_replica_gets_time_to_thaw():
    story = Story(1, steps=2)
    story.when("forward", 2, 0, story.cut_off, 25)
    story.reads("""
        began after step 0, from scratch, on [0]
        step 1 on 1
        ! replica 0 is cut off for 25 s
        step 2 on 1
        over: done
    """)


def test_a_rank_that_hangs_is_blamed_and_not_the_one_that_waits_for_it():
    story = Story(2)
    story.when("forward", 3, 0, story.stand_still, FOR_EVER)
    story.reads("""
        began after step 0, from scratch, on [0, 1]
        step 1 on 2
        step 2 on 2
        ! replica 0 stands still
        replica 0 lost (hang): no progress for 30 s
        step 3 on 1, retried
        replica 0 healed to step 3 from [1]
        step 4 on 2
        over: done
    """)


def test_work_that_has_asked_for_time_is_no_hang():
    story = Story(2)
    story.when("optimizer", 3, 0, story.stand_still, 200, 300)
    story.reads("""
        began after step 0, from scratch, on [0, 1]
        step 1 on 2
        step 2 on 2
        step 3 on 2
        ! replica 0 stands still
        step 4 on 2
        over: done
    """)


def test_the_last_intact_replica_may_stand_still_ten_times_as_long():
    story = Story(1)
    story.when("forward", 3, 0, story.stand_still, 290)
    story.reads("""
        began after step 0, from scratch, on [0]
        step 1 on 1
        step 2 on 1
        ! replica 0 stands still
        step 3 on 1
        step 4 on 1
        over: done
    """)


def test_of_two_replicas_that_cannot_reach_each_other_one_sits_out():
    story = Story(3)
    story.when("forward", 2, 0, story.tell, signals.Severed(((1, 2),)))
    story.reads("""
        began after step 0, from scratch, on [0, 1, 2]
        step 1 on 3
        ! Severed(pairs=((1, 2),))
        replica 1 lost (link): cannot reach replica 0
        step 2 on 2, retried
        replica 1 healed to step 2 from [0, 2]
        step 3 on 3
        step 4 on 3
        over: done
    """)


def test_a_group_that_keeps_failing_is_made_smaller():
    story = Story(2, steps=2)
    story.when("forward", 2, 0, story.break_groups)
    story.when("optimizer", 2, 0, lambda _: setattr(story, "group_failures", 0))
    story.reads("""
        began after step 0, from scratch, on [0, 1]
        step 1 on 2
        ! connections between replicas fail
        step 2: every replica lives, but connection reset; regrouping
        step 2: every replica lives, but connection reset; regrouping
        step 2: every replica lives, but connection reset; regrouping
        replica 1 lost (link): regrouped 4 times: connection reset
        step 2 on 1, retried
        replica 1 healed to step 2 from [0]
        over: done
    """)


def test_another_death_in_a_retry_is_another_retry():
    story = Story(3, steps=3)
    story.when("forward", 2, 1, story.kill)
    story.when("vote", 2, 2, story.kill)
    story.reads("""
        began after step 0, from scratch, on [0, 1, 2]
        step 1 on 3
        ! replica 1 is killed
        replica 1 lost (killed): SIGKILL
        ! replica 2 is killed
        replica 2 lost (killed): SIGKILL
        step 2 on 1, retried
        replica 1 healed to step 2 from [0]
        replica 2 healed to step 2 from [0]
        step 3 on 3
        over: done
    """)


def test_a_joiner_that_dies_as_it_heals_starts_again():
    story = Story(2)
    story.when("forward", 2, 1, story.kill)
    story.when("heal", 3, 1, story.kill)
    story.reads("""
        began after step 0, from scratch, on [0, 1]
        step 1 on 2
        ! replica 1 is killed
        replica 1 lost (killed): SIGKILL
        step 2 on 1, retried
        ! replica 1 is killed
        replica 1 lost (killed): SIGKILL
        step 3 on 1, retried
        replica 1 healed to step 3 from [0]
        step 4 on 2
        over: done
    """)


def test_a_joiner_whose_donor_dies_heals_from_the_others():
    story = Story(3)
    story.when("forward", 2, 2, story.kill)
    story.when("heal", 3, 2, lambda _: story.kill(story.lives[1]))
    story.reads("""
        began after step 0, from scratch, on [0, 1, 2]
        step 1 on 3
        ! replica 2 is killed
        replica 2 lost (killed): SIGKILL
        step 2 on 2, retried
        ! replica 0 is killed
        replica 0 lost (killed): SIGKILL
        replica 2 healed to step 2 from [1]
        step 3 on 2, retried
        replica 0 healed to step 3 from [1, 2]
        step 4 on 3
        over: done
    """)


def test_the_death_of_the_last_donor_is_a_rollback():
    story = Story(2, steps=3)
    story.when("forward", 2, 1, story.kill)
    story.when("optimizer", 2, 0, story.kill)
    story.reads("""
        began after step 0, from scratch, on [0, 1]
        step 1 on 2
        ! replica 1 is killed
        replica 1 lost (killed): SIGKILL
        step 2 on 1, retried
        ! replica 0 is killed
        replica 0 lost (killed): SIGKILL
        replica 1 lost (rollback): the job rolls back
        rolled back after step 0, from scratch, on [0]
        step 1 on 1
        replica 1 healed to step 1 from [0]
        step 2 on 2
        step 3 on 2
        over: done
    """)


def test_a_replica_that_dies_in_a_rollback_heals_later():
    story = Story(2)
    story.when("forward", 4, 0, story.kill_all)
    story.when("forward", 4, 0, lambda _: story.when("restore", 0, 1, story.kill))
    story.reads("""
        began after step 0, from scratch, on [0, 1]
        step 1 on 2
        step 2 on 2
        step 3 on 2
        ! replica 0 is killed
        ! replica 1 is killed
        replica 0 lost (killed): SIGKILL
        replica 1 lost (killed): SIGKILL
        ! replica 1 is killed
        replica 1 lost (killed): SIGKILL
        rolled back after step 2, from memory, on [0]
        step 3 on 1
        replica 1 healed to step 3 from [0]
        step 4 on 2
        over: done
    """)
