"""The supervisor: keeps every replica running somewhere, and decides how the run ends.

It has no clock or socket. Messages, signals and ticks go in; things to do come out.
"""

import msgspec

from paft import events
from paft.fleet.admission import Admission
from paft.fleet.departures import Departures
from paft.fleet.injection import Injector
from paft.fleet.links import Links
from paft.fleet.messages import (
    PREEMPTED,
    Drain,
    Draining,
    ExitStatus,
    HostReport,
    Orders,
    Send,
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

    def __init__(self, epoch: int, memo: bytes | None, now: float) -> None:
        self._epoch, self._ticked = epoch, now
        self._run = (
            _Run(epoch, msgspec.msgpack.decode(memo, type=SupervisorRecord), now) if memo else None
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
                return [Send(sender, Draining("no launcher has joined this job yet."))]
            self._run = _Run.begin(self._epoch, message, now)
        self._run.roster.now = now
        if isinstance(message, Drain):
            self._run.roster.effects.append(Send(sender, self._run.departures.drain(message)))
        else:
            self._run.hear(sender, message)
        return self._run.settle()

    def observe(self, signal: signals.ToSupervisor, now: float) -> list[Effect]:
        if self._run is None:
            return []
        self._run.roster.now = now
        self._run.observe(signal)
        return self._run.settle()

    def publish(self, event: events.AnyEvent, now: float) -> list[Effect]:
        if self._run is None:
            return []
        self._run.roster.now = now
        return self._run.publish(event)

    def tick(self, now: float) -> list[Effect]:
        if self._run is None or now - self._ticked < TICK:
            return []
        self._ticked = self._run.roster.now = now
        self._run.tick()
        return self._run.settle()

    def congested(self, now: float) -> None:
        """Data is crawling between replicas."""
        if self._run:
            self._run.roster.congested_at = now

    def memo(self) -> bytes:
        return self._run.stored if self._run else b""


class _Run:
    def __init__(self, epoch: int, memo: SupervisorRecord, now: float) -> None:
        self.roster = ClusterState(epoch, memo, now)
        self._epoch = epoch
        self._memo = memo
        self._quarantine = Quarantine(self.roster)
        self._lives = Restarts(self.roster, self._quarantine)
        self._links = Links(self.roster, self._lives)
        self._injector = Injector(self.roster, self._lives, self._quarantine)
        self.departures = Departures(self.roster, self._lives, self._quarantine)
        self.admission = Admission(self.roster, self._lives)
        self._sequels: list[Effect] = []
        self._since = self._over_since = now
        self.stored = self.roster.encode()
        self._expected = 0
        self._lost_at: float | None = None
        self._asking: set[int] = set()  # hosts that are owed an answer
        if memo.started:
            self.roster.fleet.changes()  # the log has them

    @classmethod
    def begin(cls, epoch: int, report: HostReport, now: float) -> "_Run":
        run = cls(epoch, SupervisorRecord(report.settings, (epoch - 1) * ID_STRIDE + 1), now)
        layout = report.settings.layout
        shape = layout.replicas, layout.replica_size, layout.platform
        run.roster.emit(events.RunStarted(events.LOG_FORMAT, list(report.command), *shape))
        return run

    @property
    def done(self) -> bool:
        hosts = self.roster.hosts.values()
        told = all(host.gone or host.silent for host in hosts)
        return self._memo.verdict is not None and told and not self._sequels

    def hear(self, sender: str, report: HostReport) -> None:
        roster, memo, number = self.roster, self._memo, report.host
        if refusal := self.admission.admit(sender, report):
            roster.effects.append(Send(sender, Orders(self._epoch, verdict=ExitStatus(2, refusal))))
            return
        host = roster.hosts[number]
        was_silent, was_leaving, was_gone = host.silent, host.leaving, host.gone
        host.heard, host.report, host.silent = roster.now, report, False
        roster.effects += [Send(sender, news) for news in host.backlog if report.wants_events]
        host.backlog.clear()
        roster.review(number)
        self._asking.add(number)
        if report.acted:
            left = [action for action in memo.actions[number] if action.id not in report.acted]
            roster.changed |= len(left) < len(memo.actions[number])
            memo.actions[number] = left
        if memo.verdict or was_gone:
            return
        if report.gone:
            self.admission.part(number, report.gone)
            return
        if was_silent:
            roster.note(f"{roster.name(number)} answers again")
        if report.leaving and not was_leaving:
            roster.note(f"{roster.name(number)} got SIGTERM")
        self._lives.hear(report)
        self._quarantine.hear(report)
        self._links.hear(report)
        self._injector.hear(report)

    def observe(self, signal: signals.ToSupervisor) -> None:
        roster = self.roster
        if isinstance(signal, signals.Over):
            self._close(signal)
        elif isinstance(signal, signals.Overdue):
            self._links.test(signal.lives)
        elif not (life := roster.lives.get(signal.life)):
            return
        elif isinstance(signal, signals.Contributed):
            life.arrived = life.contributed = roster.changed = True
            self._memo.strikes.pop(life.replica, None)
        elif isinstance(signal, signals.Dismissed):
            if signal.cause.kind == "link":
                self._links.isolate(life)
            self._lives.bury(life, signal.cause)
        elif not life.retiring and not self._memo.over and roster.start(life.replica):
            self._lives.retire(life, LAGGING)

    def publish(self, event: events.AnyEvent) -> list[Effect]:
        self._injector.notice(event)
        if isinstance(event, events.Began | events.Committed) and not self._memo.began:
            self._memo.began = self.roster.changed = True
        if isinstance(event, events.Committed | events.RunEnded | events.Injected):
            return []
        if isinstance(event, events.SlotChanged) and not event.reason:
            return []
        effects: list[Effect] = [*self.roster.announce(event)]
        if isinstance(event, events.ReplicaLost):
            effects, self._sequels = effects + self._sequels, []
        return effects

    def tick(self) -> None:
        roster = self.roster
        # A job on one host has nowhere else to go, so it waits for its launcher.
        if roster.settings.hosts > 1 or self._memo.verdict:
            limit = CONGESTED_SILENCE if roster.congested else SILENCE
            for number, host in roster.hosts.items():
                if not host.silent and not host.gone and roster.now - host.heard > limit:
                    host.silent = True
                    roster.review(number)
                    if not self._memo.verdict:
                        roster.note(f"{roster.name(number)} is silent")
        if not self._memo.verdict:
            for life in list(roster.lives.values()):
                self._lives.judge(life)
            self._links.advance()
            self._injector.advance()
            self._advance()

    def settle(self) -> list[Effect]:
        """What follows from the last input, and everything that there is to do."""
        roster, settings = self.roster, self.roster.settings
        if roster.changed and not self._memo.verdict:
            self._advance()
        if roster.changed:
            for change in roster.fleet.changes():
                host = roster.hosts.get(settings.locate(change.slot)[0])
                change.host = host.report.name if host and host.report else None
                roster.emit(change)
            # Sent whenever anything has changed, since that also has the memo stored.
            self.stored = roster.encode()
            limits = settings.min_replicas, settings.hang_timeout
            roster.emit(signals.Configure(settings.layout.replicas, self._expected, *limits))
        checks = self._quarantine.checks()
        for number in roster.hosts if roster.changed else self._asking:
            host, work = roster.hosts[number], checks.get(number, [])
            probe = self._links.probes.get(number)
            orders = orders_for(roster, self._injector, self._epoch, number, work, probe)
            if number in self._asking or orders != host.orders:
                host.orders = orders
                roster.effects.append(Send(self._memo.senders[number], orders))
        self._asking.clear()
        effects, roster.effects, roster.changed = roster.effects, [], False
        return self._in_order(effects)

    def _in_order(self, effects: list[Effect]) -> list[Effect]:
        """The protocol logs a loss, so events that follow from one wait until it has."""
        now = self.roster.now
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
        roster, over = self.roster, self._memo.over
        self._quarantine.advance()
        self.departures.advance()
        if self._memo.verdict:
            return
        if over:
            self._lives.conclude(over)
            self._finish(over)
        elif len(roster.hosts) == roster.settings.hosts or roster.now - self._since > GATHERING:
            self._lives.replenish()
        if (expected := self._lives.expected) != self._expected:
            self._expected, roster.changed = expected, True

    def _close(self, over: signals.Over) -> None:
        roster = self.roster
        if over == self._memo.over:
            return
        self._memo.over, self._over_since, roster.changed = over, roster.now, True
        outsiders = [life for life in roster.lives.values() if life.number not in over.members]
        # With no leader, one that is already starting can become it.
        leaderless = over.outcome == "done" and over.leader not in roster.lives
        for life in outsiders[leaderless:]:
            roster.remove(life)

    def _finish(self, over: signals.Over) -> None:
        roster = self.roster
        waited = roster.now - self._over_since
        if over.outcome == "failed" and (not roster.lives or waited > FAREWELL):
            text, _, detail = over.text.partition("\n")
            roster.end(1, text, detail)
        elif over.outcome == "preempted" and not roster.lives:
            roster.end(PREEMPTED, "preempted; the same command resumes")
        elif self._memo.leader_done and not roster.lives:
            roster.end(0)
        elif self._memo.leader_done and waited > roster.settings.start_timeout:
            replicas = ", ".join(str(life.replica) for life in roster.lives.values())
            roster.end(0, f"the leader has finished; ended replicas {replicas}, which had not")
