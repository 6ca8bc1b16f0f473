"""What the supervisor knows: hosts, lives and slots. Its rules all work on this."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec import Struct

from paft import events
from paft.fleet.messages import (
    Action,
    Assignment,
    Envelope,
    Exited,
    ExitStatus,
    HostReport,
    LaunchSettings,
    LoggedEvent,
    Orders,
    RendezvousAddress,
)
from paft.fleet.topology.placement import Fleet, FleetState
from paft.protocol import signals

Effect = Envelope | signals.ToProtocol | events.AnyEvent

# Each epoch numbers its own orders, and each launch its own lives, from a multiple of this.
ID_STRIDE = 1_000_000
RECONNECTION = 3.0  # seconds that launchers get to find a new coordinator
CONGESTION = 5.0  # seconds after a slow transfer was last seen to move, until links are clear


class Life(Struct, omit_defaults=True):
    number: int
    replica: int
    slots: list[str]
    first_leader: bool = False
    arrived: bool = False
    contributed: bool = False
    retiring: str = ""  # why
    injected: bool = False  # a fault that will end it has been injected


class FaultCount(Struct, omit_defaults=True):
    """How far one of the injected faults has got."""

    fired: int = 0
    last: float = 0.0  # seconds into the run


class SupervisorRecord(Struct, omit_defaults=True):
    """All that a new coordinator cannot learn from the launchers. Times are not in it."""

    settings: LaunchSettings
    next_life: int
    lives: dict[int, Life] = {}
    senders: dict[int, str] = {}  # each host's current launcher
    coordinating: int | None = None  # the host whose launcher runs the coordinator
    run_dir: str | None = None
    command: tuple[str, ...] = ()  # that launcher's
    sources: dict[str, str] = {}  # a digest of each of the user's files that has run
    fresh: set[int] = set()  # hosts with a new launcher, since which no earlier one was heard
    fleet: FleetState | None = None
    started: set[int] = set()  # replicas
    strikes: dict[int, int] = {}  # by replica: lives in a row that never contributed
    closed: set[int] = set()  # replicas that are not started again
    began: bool = False
    failure: events.Cause | None = None  # the latest that was a strike
    progress: dict[int, FaultCount] = {}  # by index in settings.faults
    broken: dict[str, float | None] = {}  # slots failed by injection: for how long
    actions: dict[int, list[Action]] = {}  # by host, until it has done them
    isolated: dict[int, set[int]] = {}  # hosts that get no work: the peers they cannot reach
    preempting: bool = False
    over: signals.Over | None = None
    leader_done: bool = False
    ending_tries: int = 0
    exit_status: ExitStatus | None = msgspec.field(default=None, name="verdict")


@dataclass
class LifeReports:
    """What launchers have told this coordinator about a life."""

    since: float
    hosts: dict[int, list[tuple[int, int]]]  # the rank and device of each process
    rendezvous: RendezvousAddress | None = None
    assignments: dict[int, Assignment] = field(default_factory=dict)  # by host
    arrived: set[int] = field(default_factory=set)  # ranks
    leads: bool = False
    frozen: dict[int, events.Cause] = field(default_factory=dict)  # by rank
    exits: dict[int, Exited] = field(default_factory=dict)  # by rank, in order of death
    exited: dict[int, float] = field(default_factory=dict)  # when each was reported
    silenced: float | None = None  # when the protocol was last told


@dataclass
class Host:
    heard: float
    report: HostReport | None = None
    orders: Orders | None = None  # the last that were sent
    present: bool = False  # its slots may be used
    silent: bool = False
    vouched: int = 0  # how many of its files are known to be the job's
    lives: set[int] = field(default_factory=set)
    backlog: deque[LoggedEvent] = field(
        default_factory=lambda: deque(maxlen=100)
    )  # until it reports

    @property
    def leaving(self) -> bool:
        return self.report is not None and self.report.leaving

    @property
    def gone(self) -> bool:
        return self.report is not None and self.report.gone is not None


class ClusterState:
    def __init__(self, epoch: int, record: SupervisorRecord, now: float) -> None:
        self.record = record
        self.settings = record.settings
        self.lives = record.lives
        self.now = now
        self.congested_at = float("-inf")
        self.effects: list[Effect] = []
        self.changed = True  # the record, or some host's orders
        self.fleet: Fleet[int] = Fleet(self.settings.layout, present=False, state=record.fleet)
        self.hosts = {host: Host(now + RECONNECTION) for host in record.senders}
        self.watches: dict[int, LifeReports] = {}
        self._last_id = epoch * ID_STRIDE
        for life in self.lives.values():
            self.fleet.adopt(life.number, life.replica, life.slots)
            self._watch(life)
        for host in self.hosts:
            self.review(host)

    @property
    def congested(self) -> bool:
        """Whether the job's own data may be holding up reports and probes."""
        return self.now - self.congested_at < CONGESTION

    def emit(self, effect: Effect) -> None:
        self.effects.append(effect)
        self.changed = True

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
        self.changed = True
        self._last_id += 1
        return self._last_id

    def act(self, host: int, **fields: Any) -> None:
        self.record.actions.setdefault(host, []).append(Action(self.new_id(), **fields))

    def name(self, host: int) -> str:
        report = self.hosts[host].report if host in self.hosts else None
        return f"host {host} ({report.name})" if report else f"host {host}"

    def review(self, number: int) -> None:
        """Take a host's slots into use, or out of it."""
        host = self.hosts[number]
        present = not (host.silent or host.leaving or host.gone or number in self.record.isolated)
        if present != host.present:
            host.present = present
            (self.fleet.arrive if present else self.fleet.leave)(*self.settings.slots_of(number))
            self.changed = True

    def start(self, replica: int) -> bool:
        """Start a life of the replica, if there are slots for it."""
        number = self.record.next_life
        if not self.fleet.place(number, replica):
            return False
        restart = replica in self.record.started
        life = Life(number, replica, self.fleet.slots(number), replica == 0 and not restart)
        self.record.next_life += 1
        self.record.started.add(replica)
        self.lives[number] = life
        self._watch(life)
        self.emit(events.ReplicaStarted(replica, number, life.slots, restart=restart))
        return True

    def remove(self, life: Life) -> None:
        """Its launchers end its ranks once it is missing from their orders."""
        del self.lives[life.number]
        for host in self.watches.pop(life.number).hosts:
            self.hosts[host].lives.discard(life.number)
        self.fleet.release(life.number)
        self.changed = True

    def lives_on(self, host: int) -> list[Life]:
        return [self.lives[number] for number in sorted(self.hosts[host].lives)]

    def staying(self) -> Iterator[Life]:
        return (life for life in self.lives.values() if not life.retiring)

    def end(self, code: int, text: str = "", detail: str = "") -> None:
        if self.record.exit_status is None:
            self.record.exit_status = ExitStatus(code, text, detail)
            self.emit(events.RunEnded(code, text))

    def encode(self) -> bytes:
        self.record.fleet = self.fleet.snapshot()
        return msgspec.msgpack.encode(self.record)

    def _watch(self, life: Life) -> None:
        watch = self.watches[life.number] = LifeReports(self.now, {})
        for rank, slot in enumerate(life.slots):
            host, device = self.settings.locate(slot)
            watch.hosts.setdefault(host, []).append((rank, device))
            self.hosts[host].lives.add(life.number)
