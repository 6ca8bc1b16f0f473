"""What follows when a host reports, falls silent or leaves, or its slots are drained."""

from paft.errors import UserError
from paft.fleet.messages import PREEMPTED, Drain, Draining, Envelope, ExitStatus, HostReport
from paft.fleet.quarantine import Quarantine
from paft.fleet.records import Life
from paft.fleet.state import ClusterState
from paft.fleet.topology.placement import Fleet
from paft.protocol import signals
from paft.timing import CONGESTED_SILENCE

DRAINED = "its slot is drained"


def hear(state: ClusterState, sender: str, report: HostReport) -> bool:
    """Take in a launcher's report. Return whether it still takes part in a run that goes on."""
    number, host = report.host, state.hosts[report.host]
    was_silent, was_leaving, was_gone = host.silent, host.leaving, host.gone
    state.emit(*(Envelope(sender, each) for each in host.backlog if report.wants_events))
    host.heard, host.report, host.silent = state.now, report, False
    host.backlog.clear()
    state.review(number)
    ours = number, report.run_dir
    if sender == state.holder and (state.record.coordinating, state.record.run_dir) != ours:
        state.amend(coordinating=number, run_dir=report.run_dir)
    actions = state.record.actions[number]
    if (left := tuple(each for each in actions if each.id not in report.acted)) != actions:
        state.put("actions", number, left)
    if state.record.exit_status or was_gone:
        return False
    if report.gone:
        if state.is_essential(number) or all(each.gone for each in state.hosts.values()):
            state.end(ExitStatus(report.gone.code, report.gone.text))
        else:
            state.note(f"{state.name(number)} has left")
            state.lose_host(number, "has left")
        return False
    if was_silent:
        state.note(f"{state.name(number)} answers again")
    if report.leaving and not was_leaving:
        state.note(f"{state.name(number)} got SIGTERM")
    state.hear_workers(report)
    return True


def fallen_silent(state: ClusterState) -> list[int]:
    # A job on one host has nowhere else to go, so it waits for its launcher.
    if state.settings.alone and not state.record.exit_status:
        return []
    limit = max(state.settings.host_timeout, CONGESTED_SILENCE if state.congested else 0)
    return [number for number, host in state.audible().items() if state.now - host.heard > limit]


def is_outnumbered(state: ClusterState) -> bool:
    """Most hosts are falling silent at once, so it may be the coordinator's that is cut off."""
    if not state.holder or state.record.exit_status or not fallen_silent(state):
        return False
    awaited = state.audible().values()
    quiet = [host for host in awaited if state.now - host.heard > state.settings.host_timeout / 2]
    return 2 * len(quiet) > len(awaited)


def left_behind(state: ClusterState) -> list[int]:
    """List the earlier hosts, if none of them stood for election or reports to the winner."""
    record = state.record
    earlier = [number for number in state.hosts if number not in record.fresh]
    if not (state.settings.min_hosts and state.holder):
        return []
    if any(not state.hosts[n].silent or record.senders[n] == state.holder for n in earlier):
        return []
    return earlier


def is_relaunched(state: ClusterState) -> bool:
    """Nothing is left of the launch: no launcher from before, and no replica that trained."""
    record = state.record
    if not record.fresh or record.over or record.exit_status:
        return False
    trained = any(life.contributed for life in state.lives.values())
    return not trained and record.fresh.issuperset(state.audible())


def resume_without_leavers(state: ClusterState) -> None:
    """Once a preemption has run its course, go on if the hosts that stay have room for the job.

    The step is stored first because the others' signals may be on their way.
    """
    record, settings = state.record, state.settings
    stored = record.over.outcome == "preempted" and not record.over.stops if record.over else None
    if state.lives or not (record.preempting if stored is None else stored):
        return
    leaving = [number for number, host in state.hosts.items() if host.leaving]
    if not leaving or any(map(state.is_essential, leaving)) or state.buildings.shares:
        return
    trial = Fleet[int](settings.layout, present=False, state=state.fleet.snapshot())
    for number in (number for number, host in state.hosts.items() if host.present):
        trial.arrive(*settings.slots_of(number))
    if all(trial.place(replica, replica) for replica in range(settings.least_replicas)):
        state.amend(preempting=False, over=None)
        state.emit(signals.Resume())
        state.note("the hosts that stay have room for the job, so it goes on")


def after_sigterm(state: ClusterState) -> list[Life] | signals.Preempt | ExitStatus:
    """A host or a life that got SIGTERM just retires, if the job can go on without it."""
    record = state.record
    if record.preempting and not record.over and not state.lives:
        return ExitStatus(PREEMPTED, "preempted while no replica was left to store the step")
    leaving = [number for number, host in state.hosts.items() if host.leaving and not host.gone]
    hit = {life.number: life for number in leaving for life in state.lives_on(number)}
    least = state.settings.least_replicas if hit else 1  # a life alone is started again
    hit |= {life.number: life for life in state.lives.values() if life.warned}
    if record.over or record.preempting or not (leaving or hit):
        return []
    others = sum(life.contributed and life.number not in hit for life in state.staying())
    needed = record.began and bool(hit) and others < least
    alone = not any(host.present for host in state.hosts.values())
    if not (any(map(state.is_essential, leaving)) or needed or alone):
        return list(hit.values())
    if record.began:
        return signals.Preempt()
    return ExitStatus(PREEMPTED, "preempted before the first step")


def drain(state: ClusterState, quarantine: Quarantine, request: Drain) -> Draining:
    layout = state.settings.layout
    try:
        slots = [slot for name in request.names for slot in layout.slots(name)]
    except UserError as error:
        return Draining(str(error))
    before = state.fleet.snapshot()
    if request.undo:
        quarantine.pardon(slots)
        state.fleet.undrain(*slots)
        for life in state.lives.values():
            replaced = life.retiring and any(life.replica == o.replica for o in state.staying())
            if life.retiring == DRAINED and state.fleet.usable(life.number) and not replaced:
                state.amend_life(life, retiring="")
                state.emit(signals.Retire(life.number, DRAINED, undo=True))
    else:
        for number in state.fleet.drain(*slots):
            state.retire(state.lives[number], DRAINED)
    if changed := state.fleet.snapshot() != before:
        verb = "back in use" if request.undo else "draining"
        places = (f"{'slot' if '/' in name else 'rack'} {name}" for name in request.names)
        state.note(f"{verb}: {', '.join(places)}")
    reports = [host.report for host in state.hosts.values() if host.report and host.present]
    dying = any(worker.life not in state.lives for r in reports for worker in r.running)
    intact = all(life.contributed and not life.retiring for life in state.lives.values())
    busy = dying or bool(state.fleet.holders(*slots))
    return Draining("", layout.all_racks, busy, settled=intact and not changed)
