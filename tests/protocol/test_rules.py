import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paft.events import Cause
from paft.protocol.history import BranchInfo, Cursor
from paft.protocol.rules import agreement, cadence, replays, writers
from paft.protocol.rules.shares import JOINER_COST, share_out, shrunk_count
from paft.protocol.rules.stragglers import PATIENCE, StragglerDetector
from paft.protocol.rules.strikes import Strikes
from paft.protocol.settings import JobSettings
from paft.protocol.votes import Found, RestoreVote, TrainVote

PLAN = (1, 1, 1)
BY_COST = JobSettings(10, 4, snapshot_every=None)


def test_shares_are_contiguous_and_a_joiner_gets_one_microbatch():
    shares = share_out(8, {1: 1.0, 2: 1.0, 3: JOINER_COST}, {}, fill=True)
    assert shares == {1: (0, 1, 2), 2: (3, 4, 5, 6), 3: (7,)}


def test_a_slow_member_gets_fewer_microbatches():
    assert share_out(8, {1: 1.0, 2: 3.0}, {}, fill=True) == {1: (0, 1, 2, 3, 4, 5), 2: (6, 7)}


@settings(derandomize=True, database=None, max_examples=200)
@given(st.data())
def test_survivors_keep_their_work_and_every_microbatch_is_shared_once(data):
    members = data.draw(st.integers(2, 9))
    count = data.draw(st.integers(members, 40))
    before = share_out(count, dict.fromkeys(range(members), 1.0), {}, fill=True)
    survivors = data.draw(st.sets(st.sampled_from(range(members)), min_size=1))
    after = share_out(count, dict.fromkeys(survivors, 1.0), before, fill=True)
    assert sorted(p for share in after.values() for p in share) == list(range(count))
    assert all(after[m][: len(before[m])] == before[m] for m in survivors)


def test_a_joiner_in_a_fully_shared_step_takes_from_the_largest_share():
    shares = share_out(3, {1: 1.0, 2: JOINER_COST}, {1: (0, 1, 2)}, fill=True)
    assert shares == {1: (0, 1), 2: (2,)}


def test_orphans_lead_the_next_steps():
    cursor = Cursor().after(6, missing=(2, 3, 4))
    assert [cursor.microbatch(position) for position in range(4)] == [2, 3, 4, 6]
    assert cursor.after(2) == Cursor(6, (4,))
    assert shrunk_count(12, members=2, replicas=3) == 8


def votes(*digests):
    return {life: TrainVote(PLAN, digest) for life, digest in enumerate(digests)}


def test_an_odd_replica_spoils_the_job_only_if_it_gave_an_unverified_gradient():
    assert agreement.judge(votes(5, 5, 5), {0, 1, 2}) == agreement.Comparison(agreed=True)
    assert agreement.judge(votes(5, 6, 5), {0}) == agreement.Comparison(False, {1}, spread=False)
    assert agreement.judge(votes(5, 6, 5), {1}).spread
    assert agreement.judge(votes(5, 6), set()).spread
    assert not agreement.judge(votes(5, None), set()).agreed


def test_the_newest_state_follows_the_latest_branch_and_not_the_highest_step():
    old = Found("memory", 700, branch=BranchInfo("a", 1, None, 0), latest_serial=3)
    new = Found("storage", 100, branch=BranchInfo("b", 2, "a", 50), latest_serial=2)
    found, same = agreement.newest(
        {1: RestoreVote(PLAN, 8, found=old), 2: RestoreVote(PLAN, 9, found=new)}
    )
    assert (found.step, found.latest_serial, same) == (100, 3, {2})


def test_a_difference_in_settings_is_named_with_both_values():
    ours = JobSettings(10, 4, described=(("lr", "0.1"),))
    assert agreement.difference(ours, JobSettings(10, 4, described=(("lr", "0.2"),))) == (
        "lr is 0.2, not 0.1"
    )


def test_a_second_snapshot_goes_to_a_replica_on_other_hosts():
    hosts = {1: ("a", "b"), 2: ("a", "b"), 3: ("b", "a"), 4: ("c", "d")}
    homes = dict.fromkeys(hosts, 0)
    assert writers.savers("storage", 1, hosts, homes) == {1: "storage", 4: "memory"}
    assert writers.savers("memory", 9, {1: ("a",), 2: ("a",)}, homes) == {1: "memory"}


def test_a_second_snapshot_goes_to_another_building_if_there_is_one():
    hosts, homes = {1: ("a",), 2: ("b",), 3: ("c",)}, {1: 0, 2: 0, 3: 1}
    assert writers.savers("memory", 1, hosts, homes) == {1: "memory", 3: "memory"}


def dear(cost):
    """A cadence that has found snapshots too dear to take in every step."""
    timer = cadence.Cadence()
    assert timer.keep(BY_COST, 1, now=0.0) == "memory"
    for _ in range(cadence.SNAPSHOT_TRIES):
        timer.record([TrainVote(PLAN, stall=0.1, snapshot_cost=cost)], 1.0)
    return timer


def test_dear_snapshots_take_a_hundredth_of_the_time():
    timer = dear(0.1)
    assert [timer.keep(BY_COST, 2, now) for now in (9.0, 10.5, 11.0)] == ["", "memory", ""]


def test_a_copy_that_outlasts_a_step_costs_only_its_excess_and_the_steps_at_risk_are_told():
    timer, vote = cadence.Cadence(), TrainVote(PLAN, snapshot_cost=1.125)
    assert timer.keep(BY_COST, 1, now=0.0) and timer.steps_at_risk(BY_COST, 1.0) is None
    for _ in range(cadence.SNAPSHOT_TRIES):
        timer.record([vote], 1.0)
    assert [timer.steps_at_risk(BY_COST, seconds) for seconds in (1.0, 1.1)] == [13, None]
    assert [timer.keep(BY_COST, 2, now) for now in (12.0, 13.0)] == ["", "memory"]
    timer.record([vote], 1.2)
    assert timer.steps_at_risk(BY_COST, 1.2) == 1


def test_every_step_has_a_snapshot_until_that_keeps_holding_it_up():
    timer = cadence.Cadence()
    assert not timer.keep(JobSettings(10, 4, snapshot_every=5), 1, 0.0)

    def step(now, stall):
        if due := timer.keep(BY_COST, 1, now):
            timer.record([TrainVote(PLAN, stall=stall, snapshot_cost=0.2)], 1.0)
        return due

    assert all(step(now, 0.01 if now % 5 else 0.2) for now in range(20))
    assert [now for now in range(20, 60) if step(now, 0.2)] == [*range(20, 28), 47]
    assert [now for now in range(60, 70) if step(now, 0.01)] == [67, 68, 69]


@pytest.mark.parametrize(
    "stall, pace, goes_on", [(0.004, 0.02, True), (0.004, 0.01, False), (0.021, 0.1, False)]
)
def test_a_brief_snapshot_is_cheap_if_a_pass_takes_much_longer(stall, pace, goes_on):
    timer = cadence.Cadence()
    for _ in range(cadence.SNAPSHOT_TRIES):
        timer.record([TrainVote(PLAN, pace=pace, stall=stall, snapshot_cost=0.01)], 0.05)
    assert [bool(timer.keep(BY_COST, 1, now)) for now in (0.0, 0.05)] == [True, goes_on]


def test_one_slow_snapshot_does_not_delay_the_next_and_two_do():
    timer = dear(0.1)
    for cost in 0.0, 5.0:
        timer.record([TrainVote(PLAN, stall=cost, snapshot_cost=cost)], 1.0)
    assert timer.keep(BY_COST, 2, now=11.0) == "memory"
    timer.record([TrainVote(PLAN, stall=5.0, snapshot_cost=5.0)], 1.0)
    assert [timer.keep(BY_COST, 3, now) for now in (500.0, 512.0)] == ["", "memory"]


def test_a_joiner_replays_the_first_microbatch_of_a_witness_that_holds_its_state():
    shares, one_state = {1: (0, 1), 2: (2, 3), 7: (4,)}, dict.fromkeys([1, 2, 7, 8], 0)
    assert replays.assign(shares, [], one_state, False, False) == {}
    assert replays.assign(shares, [7], one_state, False, False) == {2: (2, 2), 7: (2, 2)}
    assert replays.assign(shares, [7], {1: 0, 2: 1, 7: 0}, False, False) == {1: (1, 0), 7: (1, 0)}
    assert replays.assign(shares, [], one_state, True, True) == dict.fromkeys(shares, (1, 0))
    shares[8] = shares.pop(7)  # its next life
    assert replays.assign(shares, [8], one_state, False, False) == {1: (1, 0), 8: (1, 0)}


def test_a_replica_is_slow_only_after_many_slow_steps_and_can_recover():
    pace = StragglerDetector()
    found = [pace.record({1: 0.1, 2: 0.1, 3: 0.5}) for _ in range(2 * PATIENCE)]
    assert [step for step, slow in enumerate(found, 1) if slow] == [PATIENCE]
    assert pace.cost(3) == 5.0
    for _ in range(PATIENCE):
        assert not pace.record({1: 0.001, 2: 0.001, 3: 0.005})
    assert pace.cost(3) == 1.0


def test_only_faults_at_one_place_add_up():
    strikes = Strikes()
    assert not any(strikes.add(Cause("error", "x", step=5, microbatch=m)) for m in range(20))
    assert not strikes.add(Cause("error", "x", step=5, microbatch=7))
    text = Strikes(strikes.stored()).add(Cause("error", "x", step=5, microbatch=7, samples=(3, 9)))
    assert "step 5 failed 3 times in microbatch 7 (samples 3, 9)" in text


def test_one_error_in_the_bodies_of_nearby_steps_stops_the_job_and_a_rare_one_does_not():
    rare, often = Strikes(), Strikes()
    assert not any(rare.add_to_streak(Cause("error", "x", step=100 * n)) for n in range(1, 9))
    found = [often.add_to_streak(Cause("error", "x", step=step)) for step in (3, 3, 4, 6, 7, 9)]
    assert not any(found[:-1])
    assert "5 steps from 3 to 9" in found[-1]


def test_a_runs_own_snapshot_is_newer_than_the_run_that_it_was_forked_from():
    fork = Found("resume_from", 1000, branch=BranchInfo("old", 7, None, 0))
    own = Found("memory", 1090, branch=BranchInfo("new", 1, "old", 1000))
    assert agreement.newest(
        {1: RestoreVote(PLAN, 8, found=fork), 2: RestoreVote(PLAN, 9, found=own)}
    )[1] == {2}
