"""Planned departures: slots that an operator drains, and hosts that got SIGTERM."""

from paft.fleet.messages import PREEMPTED, Drain, Draining
from paft.fleet.quarantine import Quarantine
from paft.fleet.restarts import Restarts
from paft.fleet.state import ClusterState, Life
from paft.fleet.topology.layout import LayoutError
from paft.protocol import signals

DRAINED = "its slot is drained"


class Departures:
    def __init__(self, roster: ClusterState, lives: Restarts, quarantine: Quarantine) -> None:
        self._roster = roster
        self._lives = lives
        self._quarantine = quarantine
        if roster.memo.preempting:
            roster.emit(signals.Preempt())
        for life in roster.lives.values():
            if life.retiring:
                roster.emit(signals.Retire(life.number, life.retiring))

    def drain(self, request: Drain) -> Draining:
        roster, layout = self._roster, self._roster.settings.layout
        try:
            slots = [slot for name in request.names for slot in layout.slots(name)]
        except LayoutError as error:
            return Draining(str(error))
        before = roster.fleet.snapshot()
        if request.undo:
            roster.fleet.undrain(*slots)
            self._quarantine.pardon(slots)
            for life in roster.lives.values():
                if life.retiring == DRAINED and roster.fleet.usable(life.number):
                    self._recall(life)
        else:
            for number in roster.fleet.drain(*slots):
                self._lives.retire(roster.lives[number], DRAINED)
        if changed := roster.fleet.snapshot() != before:
            verb = "back in use" if request.undo else "draining"
            places = (f"{'slot' if '/' in name else 'rack'} {name}" for name in request.names)
            roster.note(f"{verb}: {', '.join(places)}")
        reports = [host.report for host in roster.hosts.values() if host.report and host.present]
        dying = any(worker.life not in roster.lives for r in reports for worker in r.running)
        intact = all(life.contributed and not life.retiring for life in roster.lives.values())
        busy = dying or bool(roster.fleet.holders(*slots))
        return Draining("", layout.all_racks, busy, settled=intact and not changed)

    def advance(self) -> None:
        """A host that got SIGTERM just leaves if the job can go on without it."""
        roster, memo = self._roster, self._roster.memo
        if memo.over:
            return
        if memo.preempting:
            if not roster.lives:
                roster.end(PREEMPTED, "preempted while no replica was left to store the step")
            return
        leaving = [n for n, host in roster.hosts.items() if host.leaving and not host.gone]
        if not leaving:
            return
        hit = {life.number: life for number in leaving for life in roster.lives_on(number)}
        others = sum(life.contributed and life.number not in hit for life in roster.staying())
        needed = memo.began and bool(hit) and others < roster.settings.min_replicas
        alone = not any(host.present for host in roster.hosts.values())
        if not (memo.coordinating in leaving or needed or alone):
            for life in hit.values():
                self._lives.retire(life, "its host is leaving")
        elif memo.began:
            memo.preempting = True
            roster.emit(signals.Preempt())
        else:
            roster.end(PREEMPTED, "preempted before the first step")

    def _recall(self, life: Life) -> None:
        if all(other.replica != life.replica for other in self._roster.staying()):  # not replaced
            life.retiring = ""
            self._roster.emit(signals.Retire(life.number, DRAINED, undo=True))
