"""The supervisor: keeps every replica running somewhere, and decides how the run ends.

It has no clock or socket. Messages, signals and ticks go in; things to do come out. Store
``record()`` before acting on them.
"""

from collections.abc import Callable, Collection, Iterable, Mapping

from msgspec.structs import replace

from paft import events
from paft.fleet import hosts, messages, naming, restarts
from paft.fleet.admission import Admission
from paft.fleet.copies import Copies
from paft.fleet.injection import FaultInjector
from paft.fleet.links import Links
from paft.fleet.messages import Assignment, Check, Drain, Draining, Envelope, ExitStatus, Orders
from paft.fleet.power import PowerCeiling
from paft.fleet.quarantine import LAGGING, Quarantine
from paft.fleet.records import Life, SupervisorRecord
from paft.fleet.rollbacks import Rollbacks
from paft.fleet.state import ID_STRIDE, ClusterState, Effect
from paft.protocol import signals
from paft.protocol.coordinator.recovery import ProtocolRecord
from paft.timing import GATHER_HOSTS, SUPERVISOR_TICK

_ANSWERS: dict[type, Callable[[str], messages.FromSupervisor]] = {
    Drain: Draining,
    messages.AskRollBack: messages.RollingBack,
    messages.SetPower: messages.PowerAnswer,
}


class Supervisor:
    """Asks the rules, and makes the transitions that they decide on.

    Without a stored record it begins at the first launcher's report, which has the job's settings.
    ``holder`` is the launcher that runs this coordinator, and the first if there is one.
    ``catches`` are those of the launch before.
    """

    def __init__(
        self,
        epoch: int,
        stored: bytes | None,
        now: float,
        holder: str = "",
        catches: Mapping[str, int] | None = None,
    ) -> None:
        self._catches = catches or {}
        self._epoch, self._holder, self._ticked, self._begun = epoch, holder, now, False
        self._offered = False  # since hosts began to fall silent
        self._sequels: list[Effect] = []  # events that wait for a loss to be logged
        if record := SupervisorRecord.decode(stored):
            self._begin(record, now)

    @property
    def done(self) -> bool:
        if not self._begun or not self._state.record.exit_status or self._sequels:
            return False
        return not self._state.audible()

    @property
    def relaunched(self) -> bool:
        """Every host has been launched anew, so what is known of the job no longer holds."""
        return self._begun and hosts.is_relaunched(self._state)

    @property
    def handed_over(self) -> bool:
        """The coordinator's own host has left a job that goes on."""
        if not self._begun or (number := self._state.record.coordinating) is None:
            return False
        record, gone = self._state.record, self._state.hosts[number].gone
        return gone and record.senders[number] == self._holder and not record.exit_status

    def is_outnumbered(self, now: float) -> bool:
        """Whether most hosts have just fallen silent. Ask before ``tick``, which gives them up."""
        if now - self._ticked < SUPERVISOR_TICK or not self._at(now):
            return False
        offered, self._offered = self._offered, hosts.is_outnumbered(self._state)
        return self._offered and not offered

    def launched(self, life: int) -> bool:
        """Whether a life is of this launch. Nobody would report the death of an earlier one's."""
        return self._begun and life // ID_STRIDE == self._state.record.next_life // ID_STRIDE

    def record(self) -> bytes:
        return self._state.stored if self._begun else b""

    def congested(self, now: float) -> None:
        """Note that data is crawling between replicas, so that reports may be late."""
        if self._begun:
            self._state.congested_at = now

    def follow(self, job: ProtocolRecord) -> None:
        """Take note of the job's settings and rollbacks, which the protocol keeps."""
        if self._begun:
            self._copies.follow(job)

    def receive(self, sender: str, message: messages.ToSupervisor, now: float) -> list[Effect]:
        if not self._at(now):
            if not isinstance(message, messages.HostReport):
                refused = _ANSWERS[type(message)]("no launcher has joined this job yet.")
                return [Envelope(sender, refused)]
            if self._holder not in ("", sender):
                return []
            first, launch = (self._epoch - 1) * ID_STRIDE + 1, f"{self._epoch} {sender}"
            record = SupervisorRecord(message.settings, first, command=message.command)
            record = replace(record, names=message.names)
            self._begin(replace(record, launch=launch, catches=self._catches), now)
            layout = message.settings.layout
            shape = layout.replicas, layout.replica_size, layout.platform
            self._state.emit(events.RunStarted(events.LOG_FORMAT, list(message.command), *shape))
        state = self._state
        if not isinstance(message, messages.HostReport):
            state.emit(Envelope(sender, self._answer(message)))
            return self._settle()
        refusal = self._admission.check(sender, message) or naming.refusal(state, sender, message)
        buildings = state.buildings
        number = None if refusal else self._admission.number(sender, message)
        if number is not None:
            message = replace(message, host=number)
            if message.launch != state.record.launch:  # its workers are not this launch's
                message = replace(message, running=(), exited=(), rendezvous={}, acted=())
            refusal = self._admission.admit(sender, message)
        if refusal or number is None:
            if not (refusal or message.gone):
                self._copies.hear_standby()
            status = ExitStatus(2, refusal) if refusal else state.record.exit_status
            state.emit(Envelope(sender, replace(self._bare, exit_status=status, standby=True)))
            return self._settle()
        if state.buildings is not buildings:
            naming.review(state)
        if hosts.hear(state, sender, message):
            self._judge(state.lives_on(number))
            for rule in self._quarantine, self._links, self._injector, self._power, self._copies:
                rule.hear(message)
        return self._settle(asking=(number,))

    def observe(self, signal: signals.ToSupervisor, now: float) -> list[Effect]:
        if not self._at(now):
            return []
        state = self._state
        match signal:
            case signals.Over() if signal != state.record.over:
                self._leave_loop(signal)
            case signals.NextJob():
                state.amend(over=None, ending_tries=0)
            case signals.RollBackAnswer():
                self._rollbacks.hear(signal)
            case signals.Overdue(lives):
                self._links.test(lives)
            case signals.Contributed(number) if life := state.lives.get(number):
                self._quarantine.convict(life)
                state.amend_life(life, arrived=True, contributed=True)
                state.put("strikes", life.replica, state.record.strays.get(life.replica, 0))
            case signals.Dismissed(number, cause) if life := state.lives.get(number):
                if cause.kind == "link":
                    self._links.isolate(life)
                state.bury(life, cause)
            case signals.Warned(number) if life := state.lives.get(number):
                state.amend_life(life, warned=True)
            case signals.Lagging(number, rank) if life := state.lives.get(number):
                if not life.retiring and not state.record.over and state.start(life.replica):
                    self._quarantine.note_slow(life, rank)
                    state.retire(life, LAGGING)
        return self._settle()

    def publish(self, event: events.AnyEvent, now: float) -> list[Effect]:
        if not self._at(now):
            return []
        self._injector.notice(event)
        self._power.notice(event)
        self._copies.notice(event)
        if isinstance(event, events.Began | events.Committed) and not self._state.record.began:
            self._state.amend(began=True)
        if isinstance(event, events.Committed | events.RunEnded | events.Injected | events.Power):
            return []
        if isinstance(event, events.SlotChanged) and not event.reason:
            return []
        if isinstance(event, events.ReplicaLost) and event.cause.kind == "miscomputed":
            life = self._state.lives.get(event.life)  # the protocol knows only the rank
            event.cause = life.locate(event.cause) if life else event.cause
        effects: list[Effect] = [*self._state.announce(event)]
        if isinstance(event, events.ReplicaLost):
            effects, self._sequels = effects + self._sequels, []
        return effects

    def tick(self, now: float) -> list[Effect]:
        if not self._at(now):
            return []
        if now - self._ticked < SUPERVISOR_TICK:  # Copies must keep pace with steps.
            told = self._copies.advance(due=self._copies.has_news)
            return self._settle(told) if told else []
        state, self._ticked = self._state, now
        for host in hosts.fallen_silent(state):
            state.silence(host)
            if not state.record.exit_status:
                state.note(f"{state.name(host)} is silent")
        if not state.record.exit_status:
            for host in hosts.left_behind(state):
                state.lose_host(host, "is gone")
            self._judge(state.lives.values())
            for life in state.lives.values() if len(state.lives) == 1 else ():
                cause = restarts.silence(state, state.reports[life.number])
                if cause and self._copies.replaces(life):
                    state.lose(life, cause)
            self._links.advance()
            self._injector.advance()
            self._rollbacks.advance()
            self._power.advance()
            self._advance()
        return self._settle(self._copies.advance(due=True))

    def _begin(self, record: SupervisorRecord, now: float) -> None:
        state = self._state = ClusterState(self._epoch, record, now, self._holder)
        self._bare = Orders(
            self._epoch, launch=record.launch, holder=self._holder, names=record.names
        )
        self._quarantine, self._links = Quarantine(state), Links(state)
        self._admission = Admission(state, self._quarantine)
        self._restarts = restarts.Restarts(state, self._quarantine)
        self._injector = FaultInjector(state, self._quarantine)
        self._rollbacks, self._power = Rollbacks(state), PowerCeiling(state)
        self._copies = Copies(state, self._epoch)
        self._since = self._over_since = state.now
        self._expected = 0  # replicas
        self._configured: signals.Configure | None = None
        self._orders: dict[str, Orders] = {}  # the last that each launcher was sent
        self._lost_at: float | None = None
        self._begun = True

    def _answer(self, request: messages.Request) -> messages.FromSupervisor:
        match request:
            case Drain():
                return hosts.drain(self._state, self._quarantine, request)
            case messages.AskRollBack():
                return self._rollbacks.ask(request)
            case messages.SetPower():
                return self._power.ask(request)

    def _at(self, now: float) -> bool:
        """Move to this time, if there is a run yet."""
        if self._begun:
            self._state.now = now
        return self._begun

    def _settle(self, asking: Collection[int] = ()) -> list[Effect]:
        """Apply what follows from the last input. The ``asking`` hosts get orders in any case."""
        state, settings = self._state, self._state.settings
        self._blame()
        if state.changed and not state.record.exit_status:
            self._advance()
        asking = {*asking, *self._copies.advance(due=False)}
        hang_timeout = settings.hang_timeout and settings.hang_timeout * self._power.stretch
        counts = settings.layout.replicas, self._expected, settings.least_replicas
        configure = signals.Configure(*counts, hang_timeout, settings.host_timeout)
        if self._configured != configure:
            self._configured = configure
            state.emit(configure)
        checks = self._quarantine.under_way()
        for host in state.hosts if state.seal() else asking:
            sender = state.record.senders[host]
            last = self._orders.get(sender)
            orders = self._orders[sender] = self._orders_for(host, last, checks.get(host, ()))
            if host in asking or orders != last:
                state.emit(Envelope(sender, orders))
        return self._in_order(state.take_effects())

    def _orders_for(self, host: int, last: Orders | None, checks: tuple[Check, ...]) -> Orders:
        """Describe all that the host should be running."""
        state, record = self._state, self._state.record
        lives = state.lives_on(host)
        parting = tuple(life for life, until in state.parting.items() if until > state.now)
        orders = replace(
            self._bare, run_dir=record.run_dir, actions=record.actions[host], parting=parting
        )
        orders = replace(
            orders, power=self._power.order(host), copies=self._copies.orders.get(host)
        )
        status = record.exit_status
        if state.hosts[host].leaving and not (status or lives or record.preempting):
            status = ExitStatus(messages.PREEMPTED, "this host has left; the job goes on")
        if status:
            return replace(orders, exit_status=status)
        given = {each.life: each for each in last.assignments} if last else {}
        assignments = tuple(self._assignment(life, host, given.get(life.number)) for life in lives)
        probes = (self._links.probes[host],) if host in self._links.probes else ()
        accepted = state.hosts[host].accepted
        return replace(
            orders, assignments=assignments, checks=checks, probes=probes, accepted=accepted
        )

    def _assignment(self, life: Life, host: int, last: Assignment | None) -> Assignment:
        known, ranks = self._state.reports[life.number], []
        if last and last.rendezvous == known.rendezvous:
            return last
        for rank in known.hosts[host]:
            slot, failpoints = life.slots[rank], self._injector.failpoints(life, rank)
            device = self._state.settings.locate(slot)[1]
            ranks.append(messages.RankAssignment(rank, slot, device, failpoints))
        return Assignment(
            life.number,
            life.replica,
            tuple(ranks),
            group=list(known.hosts).index(host),
            groups=len(known.hosts),
            first_leader=life.first_leader,
            rendezvous=known.rendezvous,
            building=life.building,
        )

    def _in_order(self, effects: list[Effect]) -> list[Effect]:
        """The protocol logs a loss, so events that follow from one wait until it has."""
        if any(isinstance(effect, signals.Lost) for effect in effects):
            self._lost_at = self._state.now
        ready: list[Effect] = []
        for effect in effects:
            waits = isinstance(effect, events.Event) and not isinstance(effect, events.Injected)
            (self._sequels if waits else ready).append(effect)
        if self._state.now != self._lost_at:
            ready, self._sequels = self._sequels + ready, []
        return ready

    def _judge(self, lives: Iterable[Life]) -> None:
        state = self._state
        for life in lives:
            match restarts.judge(state, life):
                case events.Cause() as cause:
                    state.lose(life, cause)
                    self._blame()
                case signals.Silent() | signals.Audible() as signal:
                    silent = isinstance(signal, signals.Silent)
                    state.reports[life.number].silenced = state.now if silent else None
                    state.emit(signal)
                case "finished":
                    state.remove(life)
                    done = state.record.leader_done or state.record.runs_ending(life)
                    state.amend(closed=state.record.closed | {life.replica}, leader_done=done)
                case "left":
                    state.remove(life)

    def _leave_loop(self, over: signals.Over) -> None:
        state, self._over_since = self._state, self._state.now
        state.amend(over=over)
        outsiders = [life for life in state.lives.values() if life.number not in over.members]
        if over.outcome == "done" and over.leader not in state.lives:
            del outsiders[:1]  # with no leader, one that is already starting can become it
        for life in outsiders:
            state.remove(life)

    def _blame(self) -> None:
        while self._state.deaths:
            life, cause = self._state.deaths.pop(0)
            self._quarantine.blame(life, cause)
            self._state.end(self._restarts.blame(life, cause))

    def _advance(self) -> None:
        state = self._state
        self._blame()  # or a suspect slot could be given to the next life
        self._quarantine.advance()
        hosts.resume_without_leavers(state)
        match hosts.after_sigterm(state):
            case ExitStatus() as status:
                state.end(status)
            case signals.Preempt() as signal:
                state.amend(preempting=True)
                state.emit(signal)
            case lives:
                for life in lives:
                    state.retire(life, "it got SIGTERM" if life.warned else "its host is leaving")
        if state.record.exit_status:
            return
        if over := state.record.over:
            state.end(self._restarts.conclude(over, state.now - self._over_since))
        elif self._copies.awaits_hosts:
            return
        elif len(state.hosts) == state.settings.hosts or state.now - self._since > GATHER_HOSTS:
            state.end(self._restarts.replenish())
        self._expected = self._restarts.expected
