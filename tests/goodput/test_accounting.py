import random
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from paft import events
from paft.errors import UserError
from paft.goodput import accounting
from paft.goodput.accounting import Accountant, account
from tests.goodput.logs import Log, with_a_kill


def parts(report):
    return {part: round(seconds, 3) for part, seconds in report.parts.items() if seconds > 5e-4}


def costs(report):
    return [round(loss.cost_seconds, 3) for loss in report.interruptions]


def test_an_undisturbed_run_loses_only_its_start_its_checkpoints_and_its_end(tmp_path):
    log = Log(tmp_path).launch().commit(3.0).commit(count=8).commit(1.25, stall=0.25)
    log.finish(saving=0.5, ending=1.0)
    report = account(tmp_path)
    assert parts(report) == {"productive": 10, "startup": 4, "checkpoint": 0.75, "ending": 1}
    assert (report.state, report.step, report.goodput) == ("done", 10, approx(10 / 15.75))
    assert (report.interruptions, report.mtbi_slot_hours) == ([], None)


def test_a_kill_costs_its_retry_its_short_handed_steps_and_its_healing(tmp_path):
    with_a_kill(tmp_path).finish()
    report = account(tmp_path)
    assert parts(report) == {
        "productive": 24,
        "startup": 2,
        "retry": 0.5,
        "short_handed": 1,
        "healing": 0.25,
    }
    [loss] = report.interruptions
    assert (loss.cause, loss.text, loss.slot, loss.step) == ("killed", "SIGKILL", "0/1", 11)
    assert (loss.cost_seconds, loss.rejoin_seconds) == approx((1.75, 5.25))
    assert report.mtbi_slot_hours == approx(3 * 27.75 / 3600)
    measured = report.costs
    assert (measured.step_seconds, measured.stall_seconds) == approx((1, 0.5))
    assert (measured.rejoin_seconds, measured.rollback_seconds) == (approx(5.25), None)


def test_replicas_that_freeze_together_share_one_detection_and_one_retry(tmp_path):
    log = Log(tmp_path).launch().commit(count=5)
    log.lose(1, after=10.5, kind="frozen", unnoticed=10).lose(2, kind="frozen", unnoticed=10)
    log.commit(13, replicas=1, retries=1).heal(1).heal(2).commit(joiners=2).commit(count=5).finish()
    report = account(tmp_path)
    assert parts(report) == {"productive": 12, "startup": 2, "detection": 10, "retry": 2}
    assert costs(report) == [6, 6]


def test_overlapping_losses_share_only_the_time_that_both_were_out(tmp_path):
    log = Log(tmp_path).launch().commit(count=5)
    log.lose(1).commit(2, replicas=2, retries=1).commit(1.5, count=2, replicas=2)
    log.lose(2).commit(4, replicas=1, retries=1).commit(3, replicas=1)
    log.heal(1).commit(1.5, replicas=2, joiners=1).commit(1.5, replicas=2).finish()
    report = account(tmp_path)
    assert costs(report) == [1 + 1 + 1 + 0.5, 3 + 1 + 0.5]
    assert report.interruptions[1].rejoin_seconds is None


def test_a_loss_that_names_no_slot_is_given_the_replicas_only_one(tmp_path):
    log = Log(tmp_path).launch().commit()
    log.add(events.ReplicaLost(2, log.lives[2], 2, events.Cause("hang", "no progress"), True))
    assert account(tmp_path).interruptions[0].slot == "0/2"


def test_a_drain_costs_time_but_is_no_interruption(tmp_path):
    log = Log(tmp_path).launch().commit(count=5).lose(1, kind="drain", member=False)
    log.commit(1.5, count=2, replicas=2).heal(1).commit(joiners=1).commit(count=5).finish()
    report = account(tmp_path)
    assert parts(report) == {"productive": 13, "startup": 2, "short_handed": 1}
    assert (report.interruptions, report.causes) == ([], {})


def test_waiting_for_the_minimum_of_replicas_is_running_short_handed(tmp_path):
    log = Log(tmp_path).launch().commit(count=5).lose(1, after=0.5)
    log.add(events.Waiting(step=6, replicas=2, needed=3)).heal(1, after=20)
    log.commit(21, retries=1, joiners=1).commit(count=5).finish()
    report = account(tmp_path)
    assert parts(report) == {"productive": 11, "startup": 2, "short_handed": 20}
    assert costs(report) == [20]


def test_steps_redone_after_a_rollback_count_once(tmp_path):
    log = Log(tmp_path).launch().commit(count=14).lose(0, after=0.5).lose(1).lose(2)
    log.begin(10, after=2).commit(1.5).commit(count=9).finish()
    report = account(tmp_path)
    assert parts(report) == {"productive": 20, "startup": 2, "rollback": 3, "lost_work": 4}
    assert (report.step, report.commits, report.lost_steps, report.rollbacks) == (20, 24, 4, 1)
    assert costs(report) == [2.333] * 3
    assert all(loss.rolled_back for loss in report.interruptions)
    assert (report.costs.rollback_seconds, report.costs.rejoin_seconds) == (approx(3), None)


def test_a_rollback_that_no_replica_is_blamed_for_is_one_interruption(tmp_path):
    log = Log(tmp_path).launch().commit(count=8)
    for replica in range(3):
        log.lose(replica, kind="rollback")
    log.begin(5, after=1).commit(count=5).finish()
    report = account(tmp_path)
    assert [(loss.cause, loss.replica) for loss in report.interruptions] == [("rollback", None)]
    assert costs(report) == [4]


def test_a_rollback_far_into_a_long_history_takes_back_what_those_steps_took(tmp_path):
    log = Log(tmp_path).launch().commit(1.0, count=5000).commit(2.0, count=15_000)
    log.lose(0).begin(4001, after=0).finish()
    assert account(tmp_path).parts["productive"] == approx(4001, abs=1.5)


def test_a_relaunch_after_a_crash_is_charged_the_gap_the_start_and_the_lost_steps(tmp_path):
    log = Log(tmp_path).launch().commit(count=13)
    assert account(tmp_path).state == "crashed"
    log.launch(after=60, step=10).commit(count=10).finish()
    report = account(tmp_path)
    assert parts(report) == {"productive": 20, "startup": 4, "lost_work": 3, "between_launches": 60}
    assert [(loss.cause, loss.text) for loss in report.interruptions] == [
        ("relaunch", "the launch crashed")
    ]
    assert (costs(report), report.launches) == ([65], 2)
    assert report.slot_hours == approx(3 * 27 / 3600)


@pytest.mark.parametrize(("exit_code", "state"), [(130, "stopped"), (1, "failed")])
def test_a_launch_that_ends_in_the_loop_loses_the_step_under_way(tmp_path, exit_code, state):
    Log(tmp_path).launch().commit(count=3).add(events.RunEnded(exit_code=exit_code), after=0.5)
    report = account(tmp_path)
    assert (report.state, parts(report)["lost_work"]) == (state, 0.5)


def test_a_launch_after_a_finished_one_loses_nothing_and_the_gap_is_not_counted(tmp_path):
    Log(tmp_path).launch().commit(count=5).finish().launch(after=9999).commit(count=3).finish()
    report = account(tmp_path)
    assert parts(report) == {"productive": 8, "startup": 4}
    assert report.interruptions == []


def test_a_run_that_sigterm_ended_before_it_could_store_a_step_was_preempted(tmp_path):
    Log(tmp_path).launch().commit(count=2).add(events.RunEnded(exit_code=143))
    assert account(tmp_path).state == "preempted"


def test_a_relaunch_on_fewer_replicas_has_its_own_step_time(tmp_path):
    log = Log(tmp_path).launch().commit(count=20).finish("preempted", exit_code=143)
    assert account(tmp_path).state == "preempted"
    log.replicas = 1
    log.launch(step=20).commit(3, count=4).finish()
    assert parts(account(tmp_path)) == {"productive": 32, "startup": 4}


def test_a_disturbed_step_is_measured_against_its_neighbours_when_steps_drift(tmp_path):
    log = Log(tmp_path).launch().commit(1, count=200).commit(5, count=40)
    log.lose(1).commit(7, replicas=2, retries=1).heal(1).commit(5, joiners=1)
    log.commit(5, count=40).commit(9, count=200).finish()
    assert costs(account(tmp_path)) == [2]


def test_one_long_evaluation_nearby_does_not_hide_a_stall(tmp_path):
    log = Log(tmp_path).launch().commit(count=8).commit(300).lose(1)
    log.commit(3, replicas=2, retries=1).finish()
    assert costs(account(tmp_path)) == [2]


def test_a_fault_before_any_undisturbed_step_is_measured_against_later_ones(tmp_path):
    log = Log(tmp_path).launch().commit().lose(1).commit(4, replicas=2, retries=1)
    log.heal(1).commit(joiners=1).commit(count=3).finish()
    assert costs(account(tmp_path)) == [3]


def test_short_handed_steps_that_are_no_slower_cost_nothing_despite_noise(tmp_path):
    noise = random.Random(0)
    log = Log(tmp_path).launch().commit(count=20).lose(1).commit(replicas=2, retries=1)
    for _ in range(400):
        log.commit(noise.uniform(0.5, 1.4), replicas=2)
    log.finish()
    assert account(tmp_path).parts["short_handed"] < 5  # the slow steps alone exceed by 35 s


def test_a_job_that_never_had_all_its_replicas_is_scaled_to_full_strength(tmp_path):
    Log(tmp_path, replicas=4).launch().commit(2, count=11, replicas=2).finish()
    report = account(tmp_path)
    assert (parts(report)["productive"], report.undisturbed_steps) == (11, 0)


def test_steps_that_grow_longer_in_a_long_short_handed_stretch_are_not_all_blamed_on_it(tmp_path):
    log = Log(tmp_path).launch().commit(count=20).lose(1).commit(1.5, replicas=2, retries=1)
    log.commit(6, count=3000, replicas=2).finish()
    assert account(tmp_path).goodput == approx(2 / 3, abs=0.01)


def test_a_shrunken_step_is_credited_with_the_microbatches_that_it_had(tmp_path):
    log = Log(tmp_path).launch().commit(count=5).lose(1)
    log.commit(replicas=2, microbatches=8, retries=1).commit(count=2, replicas=2, microbatches=8)
    log.finish()
    assert parts(account(tmp_path))["productive"] == 7


def test_a_coordinator_restart_is_an_interruption_and_its_repeated_commit_counts_once(tmp_path):
    log = Log(tmp_path).launch().commit(count=5)
    log.add(events.CoordinatorStarted(epoch=2, restarted=True), after=3)
    log.add(events.Committed(step=5, replicas=3, microbatches=12, seconds=0))
    log.commit(4).commit(count=5).finish()
    report = account(tmp_path)
    assert (report.commits, parts(report)["productive"], costs(report)) == (11, 11, [3])


def test_a_live_run_is_accounted_up_to_now(tmp_path, monkeypatch):
    log = Log(tmp_path).launch().commit(count=5)
    monkeypatch.setattr("paft.control.store.files.DirectoryStore.is_live", lambda store: True)
    monkeypatch.setattr(accounting.time, "time", lambda: log.now + 0.5)
    report = account(tmp_path)
    assert report.state == "live"
    assert parts(report) == {"productive": 5, "startup": 2, "under_way": 0.5}


def test_a_log_cut_at_any_byte_reads(tmp_path):
    Log(tmp_path, replicas=1).launch().commit(count=2).lose(0, text="é").finish()
    path = tmp_path / events.LOG_NAME
    whole = path.read_bytes()
    steps = []
    for length in range(len(whole) + 1):
        path.write_bytes(whole[:length])
        steps.append(account(tmp_path).step)
    assert steps == sorted(steps)
    assert set(steps) == {0, 1, 2}


def test_a_directory_of_runs_is_refused_with_one_that_would_do(tmp_path):
    Log(tmp_path / "first").launch()
    with pytest.raises(UserError, match=r"holds no events.jsonl; try .*first"):
        account(tmp_path)
    assert account(tmp_path / "first" / events.LOG_NAME).launches == 1


def test_memory_does_not_grow_with_the_log_and_old_interruptions_are_still_counted():
    accountant = Accountant(listed=10)
    accountant.add(events.RunStarted(time=1, format=1, command=[], replicas=2, replica_size=1))
    cause = events.Cause("killed", "SIGKILL")

    def peak_over(steps):
        tracemalloc.reset_peak()
        for step in steps:
            if step % 10 == 0:
                lost = events.ReplicaLost(replica=0, life=0, step=step, cause=cause, member=True)
                accountant.add(lost)
            accountant.add(
                events.Committed(time=1 + step, step=step, replicas=2, microbatches=2, seconds=1)
            )
        return tracemalloc.get_traced_memory()[1]

    tracemalloc.start()
    try:
        early, late = peak_over(range(1, 9001)), peak_over(range(9001, 27_001))
    finally:
        tracemalloc.stop()
    assert late < 1.2 * early
    report = accountant.close()
    assert (len(report.interruptions), report.interruption_count) == (10, 2700)


SMALL = st.integers(0, 4)
SECONDS = st.floats(0, 9)
CAUSES = st.builds(
    events.Cause, st.sampled_from(["killed", "drain", "rollback"]), st.just(""), unnoticed=SECONDS
)
EVENTS = st.one_of(
    st.builds(
        events.Committed,
        **dict.fromkeys(["step", "replicas", "microbatches"], SMALL),
        **dict.fromkeys(["retries", "joiners"], st.integers(0, 1)),
        **dict.fromkeys(["seconds", "stall"], SECONDS),
    ),
    st.builds(events.Began, step=SMALL, replicas=st.lists(SMALL, max_size=3)),
    st.builds(events.ReplicaLost, replica=SMALL, cause=CAUSES),
    st.builds(events.Healed, replica=SMALL, seconds=SECONDS),
    st.builds(events.RunStarted, replicas=SMALL, replica_size=SMALL),
    st.builds(events.Waiting),
    st.builds(events.CoordinatorStarted),
    st.builds(events.Finished),
    st.builds(events.RunEnded, exit_code=st.integers(1, 2)),
)


@settings(derandomize=True, database=None, max_examples=100, deadline=None)
@given(st.lists(st.tuples(st.floats(-1, 9), EVENTS), min_size=8, max_size=30))
def test_the_parts_add_up_and_bound_the_costs_whatever_the_order_of_events(script):
    accountant, now, times = Accountant(), 1000.0, []
    for gap, event in [(0, events.Note(text="")), *script, (99, events.Note(text=""))]:
        now = event.time = now + gap
        times.append(now)
        accountant.add(event)
    report = accountant.close()
    assert sum(report.parts.values()) == approx(max(times) - times[0], abs=1e-6)
    lost = report.wall_seconds - report.parts["productive"]
    assert all(loss.cost_seconds >= 0 for loss in report.interruptions)
    assert sum(loss.cost_seconds for loss in report.interruptions) <= lost + 1e-6


def test_wrong_gradients_cost_their_audits_and_every_rollback_that_undoes_them(tmp_path):
    log = Log(tmp_path).launch().commit(count=9).commit(1.5, audit=0.5)
    log.lose(1, kind="miscomputed").lose(0, kind="rollback").begin(8, 1, reason="miscomputed")
    log.commit().lose(2).begin(4, 1, reason="miscomputed").commit(count=6).finish()
    report = account(tmp_path)
    expected = {"productive": 10, "startup": 2, "audit": 0.5, "rollback": 2, "lost_work": 7}
    assert parts(report) == expected
    found = [(loss.cause, loss.lost_steps, loss.cost_seconds) for loss in report.interruptions]
    assert found == [("miscomputed", 7, 9), ("killed", 0, 0)]


def test_an_asked_rollback_is_its_own_interruption_and_its_steps_count_again(tmp_path):
    log = Log(tmp_path).launch().commit(count=10)
    log.begin(9, 0.5, reason="asked", skipped=3).commit(count=3).finish()
    report = account(tmp_path)
    assert (report.step, report.commits, report.skipped_steps) == (12, 13, 3)
    [asked] = report.interruptions
    assert (asked.cause, asked.lost_steps, asked.cost_seconds) == ("asked", 1, 1.5)
    assert asked.text == "rolled back to step 9, and skipped the data of 3 steps"


def test_the_time_that_a_ceiling_costs_is_not_productive_nor_put_down_to_a_fault(tmp_path):
    log = Log(tmp_path).launch().commit(count=5).add(events.Power(900, 900, 880, 2100))
    log.commit(1.5, count=2, capped=0.5).lose(1).commit(2, retries=1, capped=0.5).finish()
    report = account(tmp_path)
    assert parts(report) == {"productive": 8, "startup": 2, "capped": 1.5, "retry": 0.5}
    assert (report.power_ceiling_watts, report.peak_draw_watts) == (900, 880)


def test_maps_are_measured_and_waiting_and_lost_items_are_not_productive(tmp_path):
    log = Log(tmp_path).launch().commit(count=5).commit(10, generating=7, waiting=2)
    log.lose(1, after=1).restart(1).heal(1, after=2)
    log.commit(21, retries=1, joiners=1, generating=16, waiting=1, redone=1, absent=2)
    log.commit(6, generating=5).lose(0).begin(7, after=1).commit(count=5).finish()
    report = account(tmp_path)
    lost = {"waiting": 3, "redone": 1, "short_handed": 2, "lost_work": 6, "rollback": 1}
    assert parts(report) == {"productive": 35, "startup": 2, **lost}
    assert report.generating_seconds == approx(23)
    assert costs(report)[0] == 3
