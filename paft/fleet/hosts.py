"""Which launchers belong to the job, and what follows when one goes or its slots are drained.

Those belong that have its flags, and whose workers run its script's text. One that replaces another
is *fresh* until one from before is heard again. Until then it may be a host that rejoins the job,
or the first of a relaunch of all of it.
"""

from msgspec.structs import asdict

from paft.fleet.messages import PREEMPTED, SCRIPT, Drain, Draining, ExitStatus, HostReport
from paft.fleet.quarantine import Quarantine
from paft.fleet.records import Life
from paft.fleet.state import ClusterState
from paft.fleet.topology.layout import LayoutError
from paft.protocol import signals
from paft.timing import CONGESTED_SILENCE, HOST_BEAT, HOST_SILENCE

DRAINED = "its slot is drained"
_NAMED = 4  # files, in a refusal


def fallen_silent(state: ClusterState) -> list[int]:
    # A job on one host has nowhere else to go, so it waits for its launcher.
    if state.settings.hosts == 1 and not state.record.exit_status:
        return []
    limit = CONGESTED_SILENCE if state.congested else HOST_SILENCE
    awaited = ((n, host) for n, host in state.hosts.items() if not host.silent and not host.gone)
    return [number for number, host in awaited if state.now - host.heard > limit]


def is_relaunched(state: ClusterState) -> bool:
    """Nothing is left of the launch: no launcher from before, and no replica that trained."""
    record = state.record
    if not record.fresh or record.over or record.exit_status:
        return False
    earlier = (host for number, host in state.hosts.items() if number not in record.fresh)
    trained = any(life.contributed for life in state.lives.values())
    return not trained and all(host.silent or host.gone for host in earlier)


def after_sigterm(state: ClusterState) -> list[Life] | signals.Preempt | ExitStatus:
    """A host that got SIGTERM just retires its lives, if the job can go on without it."""
    record = state.record
    if record.preempting and not record.over and not state.lives:
        return ExitStatus(PREEMPTED, "preempted while no replica was left to store the step")
    leaving = [number for number, host in state.hosts.items() if host.leaving and not host.gone]
    if record.over or record.preempting or not leaving:
        return []
    hit = {life.number: life for number in leaving for life in state.lives_on(number)}
    others = sum(life.contributed and life.number not in hit for life in state.staying())
    needed = record.began and bool(hit) and others < state.settings.min_replicas
    alone = not any(host.present for host in state.hosts.values())
    if not (record.coordinating in leaving or needed or alone):
        return list(hit.values())
    if record.began:
        return signals.Preempt()
    return ExitStatus(PREEMPTED, "preempted before the first step")


def drain(state: ClusterState, quarantine: Quarantine, request: Drain) -> Draining:
    layout = state.settings.layout
    try:
        slots = [slot for name in request.names for slot in layout.slots(name)]
    except LayoutError as error:
        return Draining(str(error))
    before = state.fleet.snapshot()
    if request.undo:
        quarantine.pardon(slots)
        state.fleet.undrain(*slots)
        for life in state.lives.values():
            replaced = life.retiring and any(life.replica == o.replica for o in state.staying())
            if life.retiring == DRAINED and state.fleet.usable(life.number) and not replaced:
                state.recall(life)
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


class Admission:
    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._refused: dict[str, str] = {}  # why, by sender

    def admit(self, sender: str, report: HostReport) -> str | None:
        """Returns why the launcher must go, if it must."""
        state, number, ours = self._state, report.host, self._state.record.sources
        if refusal := self._refused.get(sender) or self._other_flags(report):
            return refusal
        edited = [name for name, text in report.sources.items() if ours.get(name, text) != text]
        # Until the job has begun, the host that runs the coordinator has the last word.
        agrees = not edited or bool(report.run_dir and not state.record.began)
        if (before := state.record.senders.get(number)) != sender:
            if not agrees and self._is_running():
                return self._refuse(sender, report, edited)
            if before:
                self._refused[before] = f"another launcher has joined as host {number}"
            state.welcome(sender, report)
        if state.record.fresh and number not in state.record.fresh and not report.gone:
            state.confirm_launch()
        if agrees:
            state.vouch(report, overrules=bool(edited))
        elif number not in state.record.fresh:
            state.silence(number)
            state.lose_host(number, "runs other code")
            return self._refuse(sender, report, edited)
        return None

    def _is_running(self) -> bool:
        return any(
            host.report and not host.gone and self._state.now - host.heard < 2 * HOST_BEAT
            for number, host in self._state.hosts.items()
            if number not in self._state.record.fresh
        )

    def _other_flags(self, report: HostReport) -> str | None:
        ours, theirs = asdict(self._state.settings), asdict(report.settings)
        if differing := [name.replace("_", " ") for name in ours if ours[name] != theirs[name]]:
            return (
                f"this launcher differs from the running job in its {' and '.join(differing)}; "
                "give every host the same flags"
            )
        return None

    def _refuse(self, sender: str, report: HostReport, edited: list[str]) -> str:
        shown = [report.command[0] if name == SCRIPT else name for name in edited[:_NAMED]]
        files = ", ".join(shown + ["..."] * (len(edited) > _NAMED))
        name = f"host {report.host} ({report.name})"
        self._state.note(f"{name} is refused: its text of {files} differs from the job's")
        self._refused[sender] = (
            f"this host's text of {files} differs from the running job's; put back the text that "
            "the job was launched with, or end the job and launch every host again"
        )
        return self._refused[sender]
