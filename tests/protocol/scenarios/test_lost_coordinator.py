"""A new coordinator learns from the members what became of the step in doubt."""

import pytest

from tests.protocol.scenarios.story import Story


def test_a_step_for_which_all_had_voted_commits():
    story = Story(2, steps=3)
    story.when("commit", 2, 1, story.kill_coordinator)
    story.reads("""
        began after step 0, from scratch, on [0, 1]
        step 1 on 2
        ! the coordinator dies
        step 2 on 2
        step 3 on 2
        over: done
    """)


def test_a_step_that_was_not_voted_on_is_retried():
    story = Story(2, steps=3)
    story.when("forward", 2, 1, story.kill_coordinator)
    story.when("forward", 2, 1, story.stand_still, 3)
    story.reads("""
        began after step 0, from scratch, on [0, 1]
        step 1 on 2
        ! replica 1 stands still
        ! the coordinator dies
        step 2 on 2, retried
        step 3 on 2
        over: done
    """)


def test_a_member_that_does_not_report_is_fenced():
    story = Story(2, steps=3)
    story.when("forward", 2, 1, story.kill_coordinator)
    story.when("forward", 2, 1, lambda life: setattr(life, "cut_off", True))
    story.reads("""
        began after step 0, from scratch, on [0, 1]
        step 1 on 2
        ! the coordinator dies
        replica 1 lost (fenced): it did not report to the new coordinator
        step 2 on 1
        step 3 on 1
        over: done
    """)


def test_a_step_that_was_short_of_replicas_does_not_commit_with_the_new_coordinator():
    story = Story(2, min_replicas=2, steps=2)
    story.when("forward", 2, 1, lambda _: setattr(story, "restart_seconds", 5))
    story.when("forward", 2, 1, story.kill)
    story.when("forward", 2, 0, story.kill_coordinator, 2)
    story.reads("""
        began after step 0, from scratch, on [0, 1]
        step 1 on 2
        ! replica 1 is killed
        replica 1 lost (killed): SIGKILL
        step 2 waits, with 1 of 2
        ! the coordinator dies
        step 2 waits, with 1 of 2
        replica 1 healed to step 1 from [0]
        step 2 on 2, retried
        over: done
    """)


@pytest.mark.parametrize(("first", "second"), [(20, 20), (28, 10)])
def test_the_wait_for_the_last_intact_member_begins_again_when_its_host_answers(first, second):
    def twice(life):
        story.cut(life, first)
        story.at(story.now + first + 0.001, story.cut, life, second)

    story = Story(1, steps=3)
    story.when("forward", 2, 0, story.kill_coordinator)
    story.when("forward", 2, 0, twice)
    story.run()
    assert not [line for line in story.lines if "lost" in line or "rolled back" in line]
    assert story.lines[-2:] == ["step 3 on 1", "over: done"]


def test_the_last_intact_member_is_not_awaited_for_ever():
    story = Story(1, steps=3)
    story.when("forward", 3, 0, story.kill_coordinator)
    story.when("forward", 3, 0, story.cut_off, 40)
    story.run()
    assert "replica 0 lost (host): silent" in story.lines
    assert any(line.startswith("rolled back") for line in story.lines)
    assert story.lines[-2:] == ["step 3 on 1", "over: done"]


def test_a_rollback_that_only_the_new_coordinator_heard_of_outlives_the_member_that_asked():
    def ask_and_die(life):
        story.endings = {(1, 0): (0, 0)}
        story.at(story.now + 0.5, story.endings.clear)
        story.at(story.now + 1.7, story.kill, life)

    story = Story(2, steps=5)
    story.paces, story.kept = {0: 1}, lambda _: ()
    story.when("optimizer", 2, 1, story.kill_coordinator)
    story.when("optimizer", 2, 1, ask_and_die)
    story.run()
    assert [each.step for each in story.record.rollbacks] == [0]
    assert story.lines[-2:] == ["step 5 on 2", "over: done"]
