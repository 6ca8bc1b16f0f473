"""The supervisor: keeps every replica running somewhere, and decides how the run ends.

It has no clock or socket. Messages, signals and ticks go in; things to do come out. Store
``record()`` before acting on them.
"""

from collections.abc import Iterable

from paft import events
from paft.fleet import hosts, messages, restarts
from paft.fleet.injection import FaultInjector
from paft.fleet.links import Links
from paft.fleet.messages import (
    Assignment,
    Check,
    Drain,
    Draining,
    Envelope,
    ExitStatus,
    HostReport,
    Orders,
)
from paft.fleet.quarantine import LAGGING, Quarantine
from paft.fleet.records import Life, SupervisorRecord
from paft.fleet.state import ID_STRIDE, ClusterState, Effect
from paft.protocol import signals

TICK = 0.04  # seconds; a tick visits every life, so closer ones are skipped
GATHERING = 2.0  # seconds that the first host waits for the others, so that replicas get their own


class Supervisor:
    """It learns the job's settings from the first launcher that reports."""

    def __init__(self, epoch: int, stored: bytes | None, now: float) -> None:
        self._epoch, self._ticked, record = epoch, now, SupervisorRecord.decode(stored)
        self._run = _Run(ClusterState(epoch, record, now)) if record else None

    @property
    def done(self) -> bool:
        return self._run is not None and self._run.done

    @property
    def relaunched(self) -> bool:
        """Every host has been launched anew, so what is known of the job no longer holds."""
        return self._run is not None and hosts.is_relaunched(self._run.state)

    def receive(self, sender: str, message: messages.ToSupervisor, now: float) -> list[Effect]:
        if not (run := self._at(now)):
            if isinstance(message, Drain):
                return [Envelope(sender, Draining("no launcher has joined this job yet."))]
            record = SupervisorRecord(message.settings, (self._epoch - 1) * ID_STRIDE + 1)
            run = self._run = _Run(ClusterState(self._epoch, record, now))
            layout = message.settings.layout
            shape = layout.replicas, layout.replica_size, layout.platform
            run.state.emit(events.RunStarted(events.LOG_FORMAT, list(message.command), *shape))
        if isinstance(message, Drain):
            run.state.emit(Envelope(sender, hosts.drain(run.state, run.quarantine, message)))
        else:
            run.hear(sender, message)
        return run.settle()

    def observe(self, signal: signals.ToSupervisor, now: float) -> list[Effect]:
        return run.observe(signal) if (run := self._at(now)) else []

    def publish(self, event: events.AnyEvent, now: float) -> list[Effect]:
        return run.publish(event) if (run := self._at(now)) else []

    def tick(self, now: float) -> list[Effect]:
        if now - self._ticked < TICK or not (run := self._at(now)):
            return []
        self._ticked = now
        return run.tick()

    def congested(self, now: float) -> None:
        """Data is crawling between replicas."""
        if self._run:
            self._run.state.congested_at = now

    def record(self) -> bytes:
        return self._run.state.stored if self._run else b""

    def _at(self, now: float) -> "_Run | None":
        if self._run:
            self._run.state.now = now
        return self._run


class _Run:
    """Asks the rules, and makes the transitions that they decide on."""

    def __init__(self, state: ClusterState) -> None:
        self.state = state
        self._admission, self._links = hosts.Admission(state), Links(state)
        self.quarantine = Quarantine(state)
        self._restarts = restarts.Restarts(state, self.quarantine)
        self._injector = FaultInjector(state, self.quarantine)
        self._since = self._over_since = state.now
        self._expected, self._configured = 0, -1  # replicas, and what the protocol was told
        self._orders: dict[str, Orders] = {}  # the last that each launcher was sent
        self._asking: set[int] = set()  # hosts that are owed an answer
        self._sequels: list[Effect] = []
        self._lost_at: float | None = None

    @property
    def done(self) -> bool:
        told = all(host.gone or host.silent for host in self.state.hosts.values())
        return self.state.record.exit_status is not None and told and not self._sequels

    def hear(self, sender: str, report: HostReport) -> None:
        state, number = self.state, report.host
        if refusal := self._admission.admit(sender, report):
            state.emit(Envelope(sender, Orders(state.epoch, exit_status=ExitStatus(2, refusal))))
            return
        self._asking.add(number)
        if not state.hear(sender, report):
            return
        self._judge(state.lives_on(number))
        for rule in self.quarantine, self._links, self._injector:
            rule.hear(report)

    def observe(self, signal: signals.ToSupervisor) -> list[Effect]:
        state = self.state
        match signal:
            case signals.Over() if signal != state.record.over:
                self._over_since = state.now
                state.leave_loop(signal)
            case signals.Overdue(lives):
                self._links.test(lives)
            case signals.Contributed(number) if number in state.lives:
                state.contribute(state.lives[number])
            case signals.Dismissed(number, cause) if life := state.lives.get(number):
                if cause.kind == "link":
                    self._links.isolate(life)
                state.bury(life, cause)
            case signals.Lagging(number) if life := state.lives.get(number):
                if not life.retiring and not state.record.over and state.start(life.replica):
                    state.retire(life, LAGGING)
        return self.settle()

    def publish(self, event: events.AnyEvent) -> list[Effect]:
        self._injector.notice(event)
        if isinstance(event, events.Began | events.Committed) and not self.state.record.began:
            self.state.begin()
        if isinstance(event, events.Committed | events.RunEnded | events.Injected):
            return []
        if isinstance(event, events.SlotChanged) and not event.reason:
            return []
        effects: list[Effect] = [*self.state.announce(event)]
        if isinstance(event, events.ReplicaLost):
            effects, self._sequels = effects + self._sequels, []
        return effects

    def tick(self) -> list[Effect]:
        state = self.state
        for host in hosts.fallen_silent(state):
            state.silence(host)
            if not state.record.exit_status:
                state.note(f"{state.name(host)} is silent")
        if not state.record.exit_status:
            self._judge(state.lives.values())
            self._links.advance()
            self._injector.advance()
            self._advance()
        return self.settle()

    def settle(self) -> list[Effect]:
        """What follows from the last input, and everything that there is to do."""
        state, settings = self.state, self.state.settings
        self._blame()
        if state.changed and not state.record.exit_status:
            self._advance()
        if self._configured != self._expected:
            self._configured = self._expected
            limits = settings.min_replicas, settings.hang_timeout
            state.emit(signals.Configure(settings.layout.replicas, self._expected, *limits))
        checks = self.quarantine.checks()
        for host in state.hosts if state.seal() else self._asking:
            sender = state.record.senders[host]
            last = self._orders.get(sender)
            orders = self._orders[sender] = self._orders_for(host, last, checks.get(host, ()))
            if host in self._asking or orders != last:
                state.emit(Envelope(sender, orders))
        self._asking.clear()
        return self._in_order(state.take_effects())

    def _orders_for(self, host: int, last: Orders | None, checks: tuple[Check, ...]) -> Orders:
        """Its whole desired state."""
        state, record = self.state, self.state.record
        actions, lives = record.actions[host], state.lives_on(host)
        if status := record.exit_status:
            return Orders(state.epoch, record.run_dir, actions=actions, exit_status=status)
        if state.hosts[host].leaving and not lives and not record.preempting:
            status = ExitStatus(messages.PREEMPTED, "this host has left; the job goes on")
            return Orders(state.epoch, exit_status=status)
        given = {each.life: each for each in last.assignments} if last else {}
        assignments = tuple(self._assignment(life, host, given.get(life.number)) for life in lives)
        probes = (self._links.probes[host],) if host in self._links.probes else ()
        work = assignments, checks, probes, actions
        return Orders(state.epoch, record.run_dir, *work, vouched=state.hosts[host].vouched)

    def _assignment(self, life: Life, host: int, last: Assignment | None) -> Assignment:
        known, ranks = self.state.reports[life.number], []
        if last and last.rendezvous == known.rendezvous:
            return last
        for rank in known.hosts[host]:
            slot, failpoints = life.slots[rank], self._injector.failpoints(life, rank)
            device = self.state.settings.locate(slot)[1]
            ranks.append(messages.RankAssignment(rank, slot, device, failpoints))
        group = list(known.hosts).index(host), len(known.hosts)
        return Assignment(
            life.number, life.replica, tuple(ranks), *group, life.first_leader, known.rendezvous
        )

    def _in_order(self, effects: list[Effect]) -> list[Effect]:
        """The protocol logs a loss, so events that follow from one wait until it has."""
        if any(isinstance(effect, signals.Lost) for effect in effects):
            self._lost_at = self.state.now
        ready: list[Effect] = []
        for effect in effects:
            waits = isinstance(effect, events.Event) and not isinstance(effect, events.Injected)
            (self._sequels if waits else ready).append(effect)
        if self.state.now != self._lost_at:
            ready, self._sequels = self._sequels + ready, []
        return ready

    def _judge(self, lives: Iterable[Life]) -> None:
        for life in lives:
            match restarts.judge(self.state, life):
                case events.Cause() as cause:
                    self.state.lose(life, cause)
                    self._blame()
                case signals.Silent() | signals.Audible() as signal:
                    self.state.tell_silence(signal)
                case "finished":
                    self.state.finish(life)
                case "left":
                    self.state.remove(life)

    def _blame(self) -> None:
        for life, cause in self.state.take_deaths():
            self.quarantine.blame(life, cause)
            self.state.end(self._restarts.blame(life, cause))

    def _advance(self) -> None:
        state = self.state
        self._blame()  # or a suspect slot could be given to the next life
        self.quarantine.advance()
        match hosts.after_sigterm(state):
            case ExitStatus() as status:
                state.end(status)
            case signals.Preempt():
                state.preempt()
            case lives:
                for life in lives:
                    state.retire(life, "its host is leaving")
        if state.record.exit_status:
            return
        if over := state.record.over:
            state.end(self._restarts.conclude(over, state.now - self._over_since))
        elif len(state.hosts) == state.settings.hosts or state.now - self._since > GATHERING:
            state.end(self._restarts.replenish())
        self._expected = self._restarts.expected
