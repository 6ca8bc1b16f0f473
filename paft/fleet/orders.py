"""Each host's desired state."""

from paft.fleet.injection import FaultInjector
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
    state: ClusterState,
    injector: FaultInjector,
    epoch: int,
    host: int,
    checks: list[Check],
    probe: Probe | None,
) -> Orders:
    record = state.record
    actions = tuple(record.actions.get(host, ()))
    if record.exit_status:
        return Orders(epoch, record.run_dir, actions=actions, exit_status=record.exit_status)
    lives = state.lives_on(host)
    if state.hosts[host].leaving and not lives and not record.preempting:
        return Orders(
            epoch, exit_status=ExitStatus(PREEMPTED, "this host has left; the job goes on")
        )
    assignments = tuple(_assignment(state, injector, life, host) for life in lives)
    probes = (probe,) if probe else ()
    vouched = state.hosts[host].vouched
    return Orders(
        epoch, record.run_dir, assignments, tuple(checks), probes, actions, vouched=vouched
    )


def _assignment(state: ClusterState, injector: FaultInjector, life: Life, host: int) -> Assignment:
    watch = state.watches[life.number]
    if host in watch.assignments:
        return watch.assignments[host]
    ranks = tuple(
        RankAssignment(rank, life.slots[rank], device, injector.failpoints(life, rank))
        for rank, device in watch.hosts[host]
    )
    group, groups = list(watch.hosts).index(host), len(watch.hosts)
    watch.assignments[host] = Assignment(
        life.number, life.replica, ranks, group, groups, life.first_leader, watch.rendezvous
    )
    return watch.assignments[host]
