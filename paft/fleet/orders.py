"""Each host's desired state."""

from paft.fleet.injection import Injector
from paft.fleet.messages import (
    PREEMPTED,
    Assignment,
    Check,
    ExitStatus,
    Orders,
    Probe,
    RankAssignment,
)
from paft.fleet.state import ClusterState, Life


def orders_for(
    roster: ClusterState,
    injector: Injector,
    epoch: int,
    host: int,
    checks: list[Check],
    probe: Probe | None,
) -> Orders:
    memo = roster.memo
    actions = tuple(memo.actions.get(host, ()))
    if memo.verdict:
        return Orders(epoch, memo.run_dir, actions=actions, verdict=memo.verdict)
    lives = roster.lives_on(host)
    if roster.hosts[host].leaving and not lives and not memo.preempting:
        return Orders(epoch, verdict=ExitStatus(PREEMPTED, "this host has left; the job goes on"))
    assignments = tuple(_assignment(roster, injector, life, host) for life in lives)
    probes = (probe,) if probe else ()
    vouched = roster.hosts[host].vouched
    return Orders(epoch, memo.run_dir, assignments, tuple(checks), probes, actions, vouched=vouched)


def _assignment(roster: ClusterState, injector: Injector, life: Life, host: int) -> Assignment:
    watch = roster.watches[life.number]
    if host in watch.assignments:
        return watch.assignments[host]
    seats = tuple(
        RankAssignment(rank, life.slots[rank], device, injector.tripwires(life, rank))
        for rank, device in watch.hosts[host]
    )
    group, groups = list(watch.hosts).index(host), len(watch.hosts)
    watch.assignments[host] = Assignment(
        life.number, life.replica, seats, group, groups, life.first_leader, watch.meeting
    )
    return watch.assignments[host]
