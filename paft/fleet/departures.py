"""Planned departures: slots that an operator drains, and hosts that got SIGTERM."""

from paft.fleet.messages import PREEMPTED, Drain, Draining
from paft.fleet.quarantine import Quarantine
from paft.fleet.restarts import Restarts
from paft.fleet.state import ClusterState, Life
from paft.fleet.topology.layout import LayoutError
from paft.protocol import signals

DRAINED = "its slot is drained"


class Departures:
    def __init__(self, state: ClusterState, lives: Restarts, quarantine: Quarantine) -> None:
        self._state = state
        self._lives = lives
        self._quarantine = quarantine
        if state.record.preempting:
            state.emit(signals.Preempt())
        for life in state.lives.values():
            if life.retiring:
                state.emit(signals.Retire(life.number, life.retiring))

    def drain(self, request: Drain) -> Draining:
        state, layout = self._state, self._state.settings.layout
        try:
            slots = [slot for name in request.names for slot in layout.slots(name)]
        except LayoutError as error:
            return Draining(str(error))
        before = state.fleet.snapshot()
        if request.undo:
            state.fleet.undrain(*slots)
            self._quarantine.pardon(slots)
            for life in state.lives.values():
                if life.retiring == DRAINED and state.fleet.usable(life.number):
                    self._recall(life)
        else:
            for number in state.fleet.drain(*slots):
                self._lives.retire(state.lives[number], DRAINED)
        if changed := state.fleet.snapshot() != before:
            verb = "back in use" if request.undo else "draining"
            places = (f"{'slot' if '/' in name else 'rack'} {name}" for name in request.names)
            state.note(f"{verb}: {', '.join(places)}")
        reports = [host.report for host in state.hosts.values() if host.report and host.present]
        dying = any(worker.life not in state.lives for r in reports for worker in r.running)
        intact = all(life.contributed and not life.retiring for life in state.lives.values())
        busy = dying or bool(state.fleet.holders(*slots))
        return Draining("", layout.all_racks, busy, settled=intact and not changed)

    def advance(self) -> None:
        """A host that got SIGTERM just leaves if the job can go on without it."""
        state, record = self._state, self._state.record
        if record.over:
            return
        if record.preempting:
            if not state.lives:
                state.end(PREEMPTED, "preempted while no replica was left to store the step")
            return
        leaving = [n for n, host in state.hosts.items() if host.leaving and not host.gone]
        if not leaving:
            return
        hit = {life.number: life for number in leaving for life in state.lives_on(number)}
        others = sum(life.contributed and life.number not in hit for life in state.staying())
        needed = record.began and bool(hit) and others < state.settings.min_replicas
        alone = not any(host.present for host in state.hosts.values())
        if not (record.coordinating in leaving or needed or alone):
            for life in hit.values():
                self._lives.retire(life, "its host is leaving")
        elif record.began:
            record.preempting = True
            state.emit(signals.Preempt())
        else:
            state.end(PREEMPTED, "preempted before the first step")

    def _recall(self, life: Life) -> None:
        if all(other.replica != life.replica for other in self._state.staying()):  # not replaced
            life.retiring = ""
            self._state.emit(signals.Retire(life.number, DRAINED, undo=True))
