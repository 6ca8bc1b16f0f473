"""The relations between the time limits that the code relies on."""

import pytest

from paft import timing
from tests.jobs import ROOT

RELATIONS = {
    "a few lost or late heartbeats are no silence": [
        "4 * HOST_BEAT + LONGEST_TICK < HOST_SILENCE < CONGESTED_SILENCE",
        "4 * RANK_BEAT < RANK_SILENCE",
        "4 * GREETING_INTERVAL < COORDINATOR_SILENCE",
        "2 * LEASE_RENEWAL + STAND_IN_AFTER < LEASE_LIVE",
        "FORK_SERVER_PING < STUCK_AFTER",
    ],
    "clocks are read often enough for what they time": [
        "SUPERVISOR_TICK < TICK < LONGEST_TICK",
        "HANG_CHECK < REGROUP_PAUSE",
    ],
    "members outlast a coordinator that is stuck, and its successor's wait": [
        "STOPPED_AFTER < STUCK_AFTER",
        "WAIT_FOR_ALL < WAIT_FOR_ANY",
        "STUCK_AFTER + WAIT_FOR_ANY < COORDINATOR_SILENCE < RELAY_SILENCE",
        "STOPPED_AFTER + RECONNECTION < min(WAIT_FOR_ALL, COORDINATOR_MISSED, DRAIN_PATIENCE)",
    ],
    "a fault is blamed on its cause before it is taken for a hang": [
        "max(FROZEN_AFTER, HOST_SILENCE, RANK_SILENCE) < MIN_HANG_TIMEOUT",
        "FETCH_AGAIN < CONNECT_PATIENCE < MIN_HANG_TIMEOUT < FIRST_HANG_TIMEOUT",
        "ECHO_WAIT <= REGROUP_PAUSE",
    ],
    "a slow transfer is seen again before the links count as clear": [
        "3 * RANK_BEAT + REPLICA_BEAT < CONGESTION",
    ],
    "the last intact replica gets longer than any other": ["HOST_SILENCE < LAST_SILENCE"],
    "a restore may wait for storage without counting as hung": ["STORAGE_PATIENCE < LONG_WAIT"],
    "a rollback waits for a replica that is about to get slots": [
        "FIRST_BACKOFF < GATHER_AT_ROLLBACK <= EXPECTED_FOR",
        "GATHER_HOSTS < GATHER_AT_LAUNCH",
    ],
}


@pytest.mark.parametrize("reason", RELATIONS)
def test_it_holds_that(reason):
    assert not [line for line in RELATIONS[reason] if not eval(line, dict(vars(timing)))]


@pytest.mark.parametrize(
    "phrase",
    [
        f"waits up to {timing.WAIT_FOR_ALL:g} s for missing members",
        f"{timing.WAIT_FOR_ANY:g} s for an intact one",
        f"waits {timing.COORDINATOR_SILENCE:g} s for a coordinator",
        f"gets {timing.LAST_SILENCE:g} s to thaw",
        f"A rollback waits {timing.GATHER_AT_ROLLBACK:g} s",
        f"waits {timing.STORAGE_PATIENCE:g} s for storage",
    ],
)
def test_the_manual_gives_these_limits(phrase):
    assert phrase in " ".join((ROOT / "docs" / "faults.md").read_text().split())
