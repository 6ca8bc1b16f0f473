"""The supervisor: keeps every replica running somewhere, and decides how the run ends.

It has no clock or socket. Messages, signals and ticks go in; things to do come out.
"""

import msgspec

from paft import events
from paft.fleet.admission import Admission
from paft.fleet.departures import Departures
from paft.fleet.injection import FaultInjector
from paft.fleet.links import Links
from paft.fleet.messages import (
    PREEMPTED,
    Drain,
    Draining,
    Envelope,
    ExitStatus,
    HostReport,
    Orders,
    ToSupervisor,
)
from paft.fleet.orders import orders_for
from paft.fleet.quarantine import Quarantine
from paft.fleet.restarts import LAGGING, Restarts
from paft.fleet.state import ID_STRIDE, ClusterState, Effect, SupervisorRecord
from paft.protocol import signals

__all__ = ["Effect", "Supervisor"]

TICK = 0.04  # seconds; a tick visits every life, so closer ones are skipped
SILENCE = 2.0  # seconds without a report, after which a host is silent
CONGESTED_SILENCE = 30.0  # the same, while a slow transfer fills the links
GATHERING = 2.0  # seconds that the first host waits for the others, so that replicas get their own
FAREWELL = 60.0  # seconds that scripts get to exit once the job has failed


class Supervisor:
    """It learns the job's settings from the first launcher that reports."""

    def __init__(self, epoch: int, record: bytes | None, now: float) -> None:
        self._epoch, self._ticked = epoch, now
        self._run = (
            _Run(epoch, msgspec.msgpack.decode(record, type=SupervisorRecord), now)
            if record
            else None
        )

    @property
    def done(self) -> bool:
        return self._run is not None and self._run.done

    @property
    def relaunched(self) -> bool:
        """Every host has been launched anew, so what is known of the job no longer holds."""
        return self._run is not None and self._run.admission.relaunched

    def receive(self, sender: str, message: ToSupervisor, now: float) -> list[Effect]:
        if self._run is None:
            if isinstance(message, Drain):
                return [Envelope(sender, Draining("no launcher has joined this job yet."))]
            self._run = _Run.begin(self._epoch, message, now)
        self._run.state.now = now
        if isinstance(message, Drain):
            self._run.state.effects.append(Envelope(sender, self._run.departures.drain(message)))
        else:
            self._run.hear(sender, message)
        return self._run.settle()

    def observe(self, signal: signals.ToSupervisor, now: float) -> list[Effect]:
        if self._run is None:
            return []
        self._run.state.now = now
        self._run.observe(signal)
        return self._run.settle()

    def publish(self, event: events.AnyEvent, now: float) -> list[Effect]:
        if self._run is None:
            return []
        self._run.state.now = now
        return self._run.publish(event)

    def tick(self, now: float) -> list[Effect]:
        if self._run is None or now - self._ticked < TICK:
            return []
        self._ticked = self._run.state.now = now
        self._run.tick()
        return self._run.settle()

    def congested(self, now: float) -> None:
        """Data is crawling between replicas."""
        if self._run:
            self._run.state.congested_at = now

    def record(self) -> bytes:
        return self._run.stored if self._run else b""


class _Run:
    def __init__(self, epoch: int, record: SupervisorRecord, now: float) -> None:
        self.state = ClusterState(epoch, record, now)
        self._epoch = epoch
        self._record = record
        self._quarantine = Quarantine(self.state)
        self._lives = Restarts(self.state, self._quarantine)
        self._links = Links(self.state, self._lives)
        self._injector = FaultInjector(self.state, self._lives, self._quarantine)
        self.departures = Departures(self.state, self._lives, self._quarantine)
        self.admission = Admission(self.state, self._lives)
        self._sequels: list[Effect] = []
        self._since = self._over_since = now
        self.stored = self.state.encode()
        self._expected = 0
        self._lost_at: float | None = None
        self._asking: set[int] = set()  # hosts that are owed an answer
        if record.started:
            self.state.fleet.changes()  # the log has them

    @classmethod
    def begin(cls, epoch: int, report: HostReport, now: float) -> "_Run":
        run = cls(epoch, SupervisorRecord(report.settings, (epoch - 1) * ID_STRIDE + 1), now)
        layout = report.settings.layout
        shape = layout.replicas, layout.replica_size, layout.platform
        run.state.emit(events.RunStarted(events.LOG_FORMAT, list(report.command), *shape))
        return run

    @property
    def done(self) -> bool:
        hosts = self.state.hosts.values()
        told = all(host.gone or host.silent for host in hosts)
        return self._record.exit_status is not None and told and not self._sequels

    def hear(self, sender: str, report: HostReport) -> None:
        state, record, number = self.state, self._record, report.host
        if refusal := self.admission.admit(sender, report):
            state.effects.append(
                Envelope(sender, Orders(self._epoch, exit_status=ExitStatus(2, refusal)))
            )
            return
        host = state.hosts[number]
        was_silent, was_leaving, was_gone = host.silent, host.leaving, host.gone
        host.heard, host.report, host.silent = state.now, report, False
        state.effects += [
            Envelope(sender, logged) for logged in host.backlog if report.wants_events
        ]
        host.backlog.clear()
        state.review(number)
        self._asking.add(number)
        if report.acted:
            left = [action for action in record.actions[number] if action.id not in report.acted]
            state.changed |= len(left) < len(record.actions[number])
            record.actions[number] = left
        if record.exit_status or was_gone:
            return
        if report.gone:
            self.admission.part(number, report.gone)
            return
        if was_silent:
            state.note(f"{state.name(number)} answers again")
        if report.leaving and not was_leaving:
            state.note(f"{state.name(number)} got SIGTERM")
        self._lives.hear(report)
        self._quarantine.hear(report)
        self._links.hear(report)
        self._injector.hear(report)

    def observe(self, signal: signals.ToSupervisor) -> None:
        state = self.state
        if isinstance(signal, signals.Over):
            self._close(signal)
        elif isinstance(signal, signals.Overdue):
            self._links.test(signal.lives)
        elif not (life := state.lives.get(signal.life)):
            return
        elif isinstance(signal, signals.Contributed):
            life.arrived = life.contributed = state.changed = True
            self._record.strikes.pop(life.replica, None)
        elif isinstance(signal, signals.Dismissed):
            if signal.cause.kind == "link":
                self._links.isolate(life)
            self._lives.bury(life, signal.cause)
        elif not life.retiring and not self._record.over and state.start(life.replica):
            self._lives.retire(life, LAGGING)

    def publish(self, event: events.AnyEvent) -> list[Effect]:
        self._injector.notice(event)
        if isinstance(event, events.Began | events.Committed) and not self._record.began:
            self._record.began = self.state.changed = True
        if isinstance(event, events.Committed | events.RunEnded | events.Injected):
            return []
        if isinstance(event, events.SlotChanged) and not event.reason:
            return []
        effects: list[Effect] = [*self.state.announce(event)]
        if isinstance(event, events.ReplicaLost):
            effects, self._sequels = effects + self._sequels, []
        return effects

    def tick(self) -> None:
        state = self.state
        # A job on one host has nowhere else to go, so it waits for its launcher.
        if state.settings.hosts > 1 or self._record.exit_status:
            limit = CONGESTED_SILENCE if state.congested else SILENCE
            for number, host in state.hosts.items():
                if not host.silent and not host.gone and state.now - host.heard > limit:
                    host.silent = True
                    state.review(number)
                    if not self._record.exit_status:
                        state.note(f"{state.name(number)} is silent")
        if not self._record.exit_status:
            for life in list(state.lives.values()):
                self._lives.judge(life)
            self._links.advance()
            self._injector.advance()
            self._advance()

    def settle(self) -> list[Effect]:
        """What follows from the last input, and everything that there is to do."""
        state, settings = self.state, self.state.settings
        if state.changed and not self._record.exit_status:
            self._advance()
        if state.changed:
            for change in state.fleet.changes():
                host = state.hosts.get(settings.locate(change.slot)[0])
                change.host = host.report.name if host and host.report else None
                state.emit(change)
            # Sent whenever anything has changed, since that also has the record stored.
            self.stored = state.encode()
            limits = settings.min_replicas, settings.hang_timeout
            state.emit(signals.Configure(settings.layout.replicas, self._expected, *limits))
        checks = self._quarantine.checks()
        for number in state.hosts if state.changed else self._asking:
            host, work = state.hosts[number], checks.get(number, [])
            probe = self._links.probes.get(number)
            orders = orders_for(state, self._injector, self._epoch, number, work, probe)
            if number in self._asking or orders != host.orders:
                host.orders = orders
                state.effects.append(Envelope(self._record.senders[number], orders))
        self._asking.clear()
        effects, state.effects, state.changed = state.effects, [], False
        return self._in_order(effects)

    def _in_order(self, effects: list[Effect]) -> list[Effect]:
        """The protocol logs a loss, so events that follow from one wait until it has."""
        now = self.state.now
        if any(isinstance(effect, signals.Lost) for effect in effects):
            self._lost_at = now
        ready: list[Effect] = []
        for effect in effects:
            waits = isinstance(effect, events.Event) and not isinstance(effect, events.Injected)
            (self._sequels if waits else ready).append(effect)
        if now != self._lost_at:
            ready, self._sequels = self._sequels + ready, []
        return ready

    def _advance(self) -> None:
        state, over = self.state, self._record.over
        self._quarantine.advance()
        self.departures.advance()
        if self._record.exit_status:
            return
        if over:
            self._lives.conclude(over)
            self._finish(over)
        elif len(state.hosts) == state.settings.hosts or state.now - self._since > GATHERING:
            self._lives.replenish()
        if (expected := self._lives.expected) != self._expected:
            self._expected, state.changed = expected, True

    def _close(self, over: signals.Over) -> None:
        state = self.state
        if over == self._record.over:
            return
        self._record.over, self._over_since, state.changed = over, state.now, True
        outsiders = [life for life in state.lives.values() if life.number not in over.members]
        # With no leader, one that is already starting can become it.
        leaderless = over.outcome == "done" and over.leader not in state.lives
        for life in outsiders[leaderless:]:
            state.remove(life)

    def _finish(self, over: signals.Over) -> None:
        state = self.state
        waited = state.now - self._over_since
        if over.outcome == "failed" and (not state.lives or waited > FAREWELL):
            text, _, detail = over.text.partition("\n")
            state.end(1, text, detail)
        elif over.outcome == "preempted" and not state.lives:
            state.end(PREEMPTED, "preempted; the same command resumes")
        elif self._record.leader_done and not state.lives:
            state.end(0)
        elif self._record.leader_done and waited > state.settings.start_timeout:
            replicas = ", ".join(str(life.replica) for life in state.lives.values())
            state.end(0, f"the leader has finished; ended replicas {replicas}, which had not")
