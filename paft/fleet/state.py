"""The supervisor's state: its stored record, its hosts and lives, and the effects that are due.

The record is immutable, and only ``amend`` replaces it, so no change can go unstored. A field that
one rule alone uses is amended by that rule. ``fleet`` knows by itself when it has changed.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from msgspec import msgpack
from msgspec.structs import replace

from paft import events
from paft.events import Cause
from paft.fleet.messages import Envelope, ExitStatus, HostAction, HostReport, LoggedEvent
from paft.fleet.records import Host, Life, LifeReports, SupervisorRecord
from paft.fleet.topology.placement import Fleet
from paft.fleet.topology.racks import Area
from paft.protocol import signals
from paft.timing import CONGESTION, FORMER_HOST, HOST_SILENCE, PARTING, RECONNECTION

Effect = Envelope | signals.ToProtocol | events.AnyEvent

# Each epoch numbers its own orders, and each launch its own lives, from a multiple of this.
ID_STRIDE = 1_000_000


class ClusterState:
    def __init__(self, epoch: int, record: SupervisorRecord, now: float, holder: str) -> None:
        self.settings, self.now = record.settings, now
        self.holder = holder  # the launcher that runs this coordinator, if one does
        self.congested_at = float("-inf")
        self.fleet: Fleet[int] = Fleet(self.settings.layout, present=False, state=record.fleet)
        self.buildings = self.settings.find_buildings(record.buildings)
        self._assigned: dict[int, str] | None = None  # each replica's building, until that changes
        self.hosts = {host: Host(now + RECONNECTION) for host in record.senders}
        former = record.coordinating
        if former is not None and holder not in ("", record.senders[former]):
            self.hosts[former].heard = now + FORMER_HOST - HOST_SILENCE
        self.parting: dict[int, float] = {}  # lives that have left in order, until when
        self.reports: dict[int, LifeReports] = {}  # by life
        self.stored = msgpack.encode(record)
        self.record, self._changed, self._last_id = record, True, epoch * ID_STRIDE
        self._effects: list[Effect] = [signals.Preempt()] if record.preempting else []
        self.deaths: list[tuple[Life, Cause]] = []
        for life in record.lives.values():
            self.fleet.adopt(life.number, life.replica, life.slots)
            self._track(life)
            if life.retiring:
                self.emit(signals.Retire(life.number, life.retiring))
        for host in self.hosts:
            self.review(host)
        if record.started:
            self.fleet.changes()  # the log has them

    @property
    def lives(self) -> Mapping[int, Life]:
        return self.record.lives

    @property
    def changed(self) -> bool:
        """Whether the record, or a host's orders, may have changed since the last ``seal``."""
        return self._changed or self.fleet.changed

    @property
    def congested(self) -> bool:
        """Whether the job's own data may be holding up reports and probes."""
        return self.now - self.congested_at < CONGESTION

    def name(self, host: int) -> str:
        report = self.hosts[host].report if host in self.hosts else None
        return f"host {host} ({report.name})" if report else f"host {host}"

    def is_essential(self, host: int) -> bool:
        """Whether the job ends when this host leaves."""
        report = self.hosts[host].report
        return self.record.senders[host] == self.holder and not (report and report.hands_over)

    def audible(self) -> dict[int, Host]:
        return {number: host for number, host in self.hosts.items() if host.audible}

    def lives_on(self, host: int) -> list[Life]:
        return [self.lives[number] for number in sorted(self.hosts[host].lives)]

    def staying(self) -> Iterator[Life]:
        return (life for life in self.lives.values() if not life.retiring)

    # What goes out.

    def emit(self, *effects: Effect) -> None:
        self._effects += effects
        self._changed |= not all(isinstance(effect, Envelope) for effect in effects)

    def note(self, text: str) -> None:
        self.emit(events.Note(text))

    def announce(self, event: events.AnyEvent) -> Iterator[Envelope]:
        """Put an event on the launchers' terminals."""
        for number, host in self.hosts.items():
            if host.report is None:
                host.backlog.append(LoggedEvent(event))
            elif host.report.wants_events and not host.gone:
                yield Envelope(self.record.senders[number], LoggedEvent(event))

    def new_id(self) -> int:
        """Number a new item in a host's orders, and mark those as changed."""
        self._changed, self._last_id = True, self._last_id + 1
        return self._last_id

    def act(self, host: int, **fields: Any) -> None:
        action = HostAction(self.new_id(), **fields)
        self.put("actions", host, (*self.record.actions.get(host, ()), action))

    def seal(self) -> bool:
        """Log changed slots, and bring ``stored`` up to date. Returns whether it had changed."""
        if not self.changed:
            return False
        for change in self.fleet.changes():
            host = self.hosts.get(self.settings.locate(change.slot)[0])
            change.host = host.report.name if host and host.report else None
            change.building_name = self.buildings.of(change.slot)
            self.emit(change)
        self.amend(fleet=self.fleet.snapshot())
        self.stored, self._changed = msgpack.encode(self.record), False
        return True

    def take_effects(self) -> list[Effect]:
        effects, self._effects = self._effects, []
        return effects

    # Hosts.

    def house(self, host: int, building: str) -> None:
        """Record the building that a host says it is in."""
        if building != self.record.buildings.get(host, ""):
            self.put("buildings", host, building)
            self.buildings = self.settings.find_buildings(self.record.buildings)
            self._assigned = None
            self.fleet.retell(*self.settings.slots_of(host))

    def silence(self, host: int) -> None:
        self.hosts[host].silent = True
        self.review(host)

    def review(self, number: int) -> None:
        """Take a host's slots into use, or out of it."""
        host = self.hosts[number]
        absent = host.silent or host.leaving or host.gone or not (host.report or host.lives)
        present = not (absent or number in self.record.isolated)
        if present != host.present:
            host.present = present
            (self.fleet.arrive if present else self.fleet.leave)(*self.settings.slots_of(number))

    def lose_host(self, host: int, how: str) -> None:
        for life in self.lives_on(host):
            rank = self.reports[life.number].hosts[host][0]
            self.lose(life, Cause("host", f"{self.name(host)} {how}", rank))

    # Lives.

    def start(self, replica: int) -> bool:
        """Start a life of the replica, if there are slots for it."""
        number, restart = self.record.next_life, replica in self.record.started
        area, doubted = self._area(replica), self.record.doubted.get(replica, ())
        if area == {} or not self.fleet.place_elsewhere(number, replica, area, doubted):
            return False
        slots, leads = self.fleet.slots(number), replica == 0 and not restart
        life = Life(number, replica, slots, leads, building=self.buildings.of(slots[0]))
        self.amend(next_life=number + 1, started=self.record.started | {replica})
        self.put("lives", number, life)
        self._track(life)
        self.emit(events.ReplicaStarted(replica, number, slots, restart, life.building))
        return True

    def hear_workers(self, report: HostReport) -> None:
        for worker in report.running:
            if known := self.reports.get(worker.life):
                known.take_running(worker)
        for exited in report.exited:
            if known := self.reports.get(exited.life):
                known.take_exited(exited, self.now)
        for life in self.lives_on(report.host):
            known = self.reports[life.number]
            if not known.rendezvous and life.number in report.rendezvous and len(known.hosts) > 1:
                known.rendezvous, self._changed = report.rendezvous[life.number], True
            if not life.arrived and len(known.arrived) == len(life.slots):
                self.amend_life(life, arrived=True)

    def retire(self, life: Life, reason: str) -> None:
        if life.retiring:
            return
        if life.arrived:
            self.amend_life(life, retiring=reason)
            self.emit(signals.Retire(life.number, reason))
        else:
            self.lose(life, Cause("drain", reason))

    def lose(self, life: Life, cause: Cause) -> None:
        self.emit(signals.Lost(life.number, life.replica, life.locate(cause)))
        self.bury(life, cause)

    def bury(self, life: Life, cause: Cause) -> None:
        """Remove a life whose death the protocol knows of. It waits in ``deaths`` for the blame."""
        for host in self.reports[life.number].hosts if cause.kind == "hang" else ():
            self.act(host, kind="stacks", life=life.number)
        if cause.kind == "drain" and life.arrived:
            staying = {number: until for number, until in self.parting.items() if until > self.now}
            self.parting = staying | {life.number: self.now + PARTING}
        self.remove(life)
        self.deaths.append((life, life.locate(cause)))

    def remove(self, life: Life) -> None:
        """Forget a life. Its launchers end its ranks once it is missing from their orders."""
        self.drop("lives", life.number)
        for host in self.reports.pop(life.number).hosts:
            self.hosts[host].lives.discard(life.number)
        self.fleet.release(life.number)
        self._assigned = None

    # The record.

    def end(self, status: ExitStatus | None) -> None:
        """End the run with this status, unless it has one already. With None it goes on."""
        if status and not self.record.exit_status:
            self.amend(exit_status=status)
            self.emit(events.RunEnded(status.code, status.text))

    def amend(self, **fields: object) -> None:
        self.record, self._changed = replace(self.record, **fields), True

    def put(self, mapping: str, key: int | str, value: object) -> None:
        self.amend(**{mapping: {**getattr(self.record, mapping), key: value}})

    def drop(self, mapping: str, key: int | str) -> None:
        rest = dict(getattr(self.record, mapping))
        rest.pop(key, None)
        self.amend(**{mapping: rest})

    def amend_life(self, life: Life, **fields: object) -> None:
        self.put("lives", life.number, replace(self.lives[life.number], **fields))

    def _area(self, replica: int) -> Area | None:
        """Return the slots on which the replica may start. None means any."""
        if not self.buildings.shares:
            return None
        if self._assigned is None:
            running = {life.replica: life.building for life in self.lives.values()}
            self._assigned = self.buildings.assign(running)
        return self.buildings.areas[name] if (name := self._assigned.get(replica)) else {}

    def _track(self, life: Life) -> None:
        known = self.reports[life.number] = LifeReports(self.now)
        for rank, slot in enumerate(life.slots):
            host = self.settings.locate(slot)[0]
            known.hosts.setdefault(host, []).append(rank)
            self.hosts[host].lives.add(life.number)
