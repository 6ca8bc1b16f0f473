"""A supervisor with scripted launchers, and a clock that the test turns."""

import msgspec

from paft import events
from paft.events import Cause
from paft.faults.kinds import Failpoint, parse
from paft.fleet import messages
from paft.fleet.messages import (
    Envelope,
    Exited,
    HostReport,
    LaunchSettings,
    Orders,
    RendezvousAddress,
    Running,
)
from paft.fleet.supervisor import Supervisor
from paft.fleet.topology.layout import Layout
from paft.fleet.worker import RunNames
from paft.protocol import signals


def over_the_wire(message, kind):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(message), type=kind)


class Host:
    """Obeys at once. Its workers reach the loop, and its checks pass, unless told otherwise."""

    def __init__(self, number, boot=0, building=""):
        self.building, self.power = building, None
        self.number, self.sender = number, f"host:{number}:{boot}"
        self.orders = Orders(0)
        self.mute = self.leaving = False
        self.arrive = True
        self.flaw, self.command, self.run_dir = "", ("train.py",), "run"
        self.sources, self.names = {}, RunNames(f"run of {self.sender}")
        self.unreachable = set()
        self.exited, self.states, self.done = [], {}, {}

    def report(self, settings):
        dead = {(exited.life, exited.cause.rank) for exited in self.exited}
        workers = [(a.life, assigned.rank) for a in self.orders.assignments for assigned in a.ranks]
        self.done |= {action.id: action for action in self.orders.actions}
        return HostReport(
            self.number,
            f"node{self.number}",
            settings,
            command=self.command,
            sources=self.sources if self.orders.accepted < len(self.sources) else {},
            run_dir=self.run_dir,
            launch=self.orders.launch,
            hands_over=bool(self.number or settings.min_hosts),
            address=f"node{self.number}:1",
            running=tuple(
                Running(*worker, self.arrive, **self.states.get(worker, {}))
                for worker in workers
                if worker not in dead
            ),
            exited=tuple(self.exited),
            rendezvous={
                a.life: RendezvousAddress("node", a.life, None)
                for a in self.orders.assignments
                if a.group == 0
            },
            checked={check.id: self.flaw for check in self.orders.checks},
            probed={p.id: tuple(self.unreachable & p.targets.keys()) for p in self.orders.probes},
            acted=tuple(action.id for action in self.orders.actions),
            leaving=self.leaving,
            gone=self.orders.exit_status,
            building=self.building,
            names=self.names,
            power=self.power and self.power(self.orders.power),
        )


class Cluster:
    def __init__(
        self,
        *,
        hosts=1,
        inject=(),
        min_replicas=1,
        arrive=True,
        absent=(),
        min_hosts=0,
        buildings=0,
        names="",
        power=None,
        more=None,
        **flags,
    ):
        faults = tuple(map(parse, inject))
        layout = Layout.from_flags(**flags)
        self.settings = LaunchSettings(
            layout,
            hosts,
            min_replicas,
            start_timeout=100,
            faults=faults,
            min_hosts=min_hosts,
            buildings=buildings,
            named_buildings=bool(names),
            **more or {},
        )
        self.now, self.epoch, self.stored = 0.0, 1, None
        self.supervisor = Supervisor(1, None, 0.0, Host(0).sender)
        self.hosts = {
            number: Host(number, 0, names[number : number + 1]) for number in range(hosts)
        }
        for host in self.hosts.values():
            host.arrive, host.mute = arrive, host.number in absent
            host.power = power and power()
        self.log, self.answers, self._hits = [], [], 0
        self.wait(0.2)

    def apply(self, effects):
        self.stored = self.supervisor.record()
        for effect in effects:
            if not isinstance(effect, Envelope):
                self.log.append(effect)
                if isinstance(effect, events.Event):
                    self.apply(self.supervisor.publish(effect, self.now))
                continue
            message = over_the_wire(effect.message, messages.FromSupervisor)
            for host in self.hosts.values():
                if host.sender == effect.to and isinstance(message, Orders) and not host.mute:
                    host.orders = message
            if effect.to.startswith("client:"):
                self.answers.append(message)

    def wait(self, seconds=0.2):
        for _ in range(round(seconds / 0.05)):
            self.now += 0.05
            for host in self.hosts.values():
                if not host.mute:
                    report = over_the_wire(host.report(self.settings), messages.ToSupervisor)
                    self.apply(self.supervisor.receive(host.sender, report, self.now))
            self.apply(self.supervisor.tick(self.now))

    def restart(self, on=0):
        self.epoch, self.now = self.epoch + 1, 0.0
        self.supervisor = Supervisor(self.epoch, self.stored, 0.0, self.hosts[on].sender)
        self.wait()

    def signal(self, signal):
        self.apply(self.supervisor.observe(signal, self.now))
        self.wait()

    def train(self):
        """Every life takes part in a commit."""
        self.apply(self.supervisor.publish(events.Committed(1, 1, 1, 0.1), self.now))
        for life in self.lives():
            self.apply(self.supervisor.observe(signals.Contributed(life), self.now))
        return self

    def ask(self, request):
        self.apply(self.supervisor.receive("client:1", request, self.now))
        self.wait()
        return self.answers[-1]

    def drain(self, *names, undo=False):
        return self.ask(messages.Drain(names, undo))

    def assignments(self):
        hosts = [host for host in self.hosts.values() if not host.mute]
        return [(host, part) for host in hosts for part in host.orders.assignments]

    def lives(self):
        return sorted({part.life for _, part in self.assignments()})

    def life(self, replica):
        return max(part.life for _, part in self.assignments() if part.replica == replica)

    def slots(self):
        """By replica, for its latest life."""
        found = {}
        for _, part in self.assignments():
            if part.life == self.life(part.replica):
                found.setdefault(part.replica, []).extend(assigned.slot for assigned in part.ranks)
        return found

    def buildings(self):
        """By replica."""
        return {part.replica: part.building for _, part in self.assignments()}

    def host_of(self, life, rank):
        return next(
            host
            for host, part in self.assignments()
            if part.life == life and any(assigned.rank == rank for assigned in part.ranks)
        )

    def exit(self, replica, code=-9, rank=0, text="SIGKILL", echo=False, wait=0.2):
        life = self.life(replica)
        host = self.host_of(life, rank)
        cause = Cause("killed" if code < 0 else "error", text, rank, traceback=f"Traceback {text}")
        host.exited.append(Exited(life, code, cause, host.arrive, echo))
        self.wait(wait)

    def hit(self, replica, step, phase="forward", rank=0):
        """The release that the worker gets."""
        life, self._hits = self.life(replica), self._hits + 1
        host = self.host_of(life, rank)
        host.states[life, rank] = {"waits_at": Failpoint(step, phase), "hits": self._hits}
        self.wait()
        return next(a.release for a in host.done.values() if a.serial == self._hits)

    def breaks(self):
        done = [action for host in self.hosts.values() for action in host.done.values()]
        return [action for action in done if action.kind == "break"]

    def of(self, kind):
        return [effect for effect in self.log if isinstance(effect, kind)]

    def state(self, slot):
        return [change.state for change in self.of(events.SlotChanged) if change.slot == slot][-1]

    @property
    def exit_status(self):
        return self.hosts[0].orders.exit_status
