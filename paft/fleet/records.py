"""What the supervisor knows: the record that it stores, and what launchers have told it.

A relaunch decodes the record of any release, so the stored names of its fields are fixed.
"""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from paft.events import Cause
from paft.fleet import messages
from paft.fleet.messages import ExitStatus, HostAction, LaunchSettings
from paft.fleet.topology.placement import FleetState
from paft.fleet.worker import RunNames
from paft.power.ceiling import Ceiling
from paft.protocol import signals


class Life(Struct, frozen=True, omit_defaults=True):
    number: int
    replica: int
    slots: list[str]
    first_leader: bool = False
    arrived: bool = False
    contributed: bool = False
    retiring: str = ""  # why
    injected: bool = False  # a fault that will end it has been injected
    warned: bool = False  # one of its ranks got SIGTERM
    building: str = ""

    def locate(self, cause: Cause) -> Cause:
        """Add the slot, and whether a fault was injected, which only the supervisor knows."""
        rank = 0 if len(self.slots) == 1 else cause.rank
        slot = cause.slot or (self.slots[rank] if rank is not None else None)
        return replace(cause, rank=rank, slot=slot, injected=cause.injected or self.injected)


class FaultCount(Struct, frozen=True, omit_defaults=True):
    fired: int = 0
    last: float = 0.0  # seconds into the run


class SupervisorRecord(Struct, frozen=True, omit_defaults=True):
    """All that a new coordinator cannot learn from the launchers. Times are not in it."""

    settings: LaunchSettings
    next_life: int
    lives: Mapping[int, Life] = {}
    senders: Mapping[int, str] = {}  # each host's current launcher
    coordinating: int | None = None  # the host whose launcher runs the coordinator
    run_dir: str | None = None
    command: tuple[str, ...] = ()  # that launcher's
    sources: Mapping[str, str] = {}  # a digest of each of the user's files that has run
    fresh: frozenset[int] = frozenset()  # hosts with a new launcher; no earlier one was heard since
    fleet: FleetState | None = None
    started: frozenset[int] = frozenset()  # replicas
    strikes: Mapping[int, int] = {}  # by replica: lives in a row that never contributed
    closed: frozenset[int] = frozenset()  # replicas that are not started again
    began: bool = False
    failure: Cause | None = None  # the latest that was a strike
    progress: Mapping[int, FaultCount] = {}  # by index in settings.faults
    broken: Mapping[str, float | None] = {}  # slots failed by injection: for how long
    actions: Mapping[int, tuple[HostAction, ...]] = {}  # by host, until it has done them
    isolated: Mapping[int, frozenset[int]] = {}  # hosts that get no work: peers out of their reach
    preempting: bool = False
    over: signals.Over | None = None
    leader_done: bool = False
    ending_tries: int = 0
    exit_status: ExitStatus | None = msgspec.field(default=None, name="verdict")
    launch: str = ""  # tells it from every other launch
    buildings: Mapping[int, str] = {}  # by host, where launchers name them
    miscomputing: Mapping[str, int] = {}  # slots that err by injection: the fault's index
    rollback: signals.RollBack | None = None  # an operator's, until it is answered
    rollback_answers: tuple[signals.RollBackAnswer, ...] = ()  # the latest few
    power: Ceiling | None = None  # from `paft power`, in place of the flag's
    # By replica, from a life whose gradient differed until one contributes: that life's slots.
    doubted: Mapping[int, tuple[str, ...]] = {}
    strays: Mapping[int, int] = {}  # by replica: lives that differed only after they contributed
    # By "host name/device": how often it was caught computing wrongly, in earlier launches too.
    catches: Mapping[str, int] = {}
    names: RunNames = RunNames()

    @classmethod
    def decode(cls, stored: bytes | None) -> "SupervisorRecord | None":
        return msgspec.msgpack.decode(stored, type=cls) if stored else None

    def runs_ending(self, life: Life) -> bool:
        """Whether the life leads after the loop, or was started to."""
        over = self.over
        return bool(over and (over.leader == life.number or life.number not in over.members))


@dataclass
class LifeReports:
    """What launchers have told this coordinator about a life."""

    since: float
    hosts: dict[int, list[int]] = field(default_factory=dict)  # the ranks on each
    rendezvous: messages.RendezvousAddress | None = None
    arrived: set[int] = field(default_factory=set)  # ranks
    leads: bool = False
    frozen: dict[int, Cause] = field(default_factory=dict)  # by rank
    exits: dict[int, messages.Exited] = field(default_factory=dict)  # by rank, in order of death
    exited: dict[int, float] = field(default_factory=dict)  # when each was reported
    silenced: float | None = None  # when the protocol was last told

    def take_running(self, worker: messages.Running) -> None:
        if worker.arrived:
            self.arrived.add(worker.rank)
        if worker.rank == 0:
            self.leads = worker.leads
        if worker.frozen:
            self.frozen[worker.rank] = worker.frozen
        else:
            self.frozen.pop(worker.rank, None)

    def take_exited(self, exited: messages.Exited, now: float) -> None:
        if (rank := exited.cause.rank) is not None and rank not in self.exits:
            self.exits[rank], self.exited[rank] = exited, now
            if exited.arrived:
                self.arrived.add(rank)


@dataclass
class Host:
    heard: float
    report: messages.HostReport | None = None
    present: bool = False  # its slots may be used
    silent: bool = False
    accepted: int = 0  # how many of its files are known to be the job's
    lives: set[int] = field(default_factory=set)
    # Events for its terminal, until it reports.
    backlog: deque[messages.LoggedEvent] = field(default_factory=lambda: deque(maxlen=100))

    @property
    def leaving(self) -> bool:
        return self.report is not None and self.report.leaving

    @property
    def gone(self) -> bool:
        return self.report is not None and self.report.gone is not None

    @property
    def audible(self) -> bool:
        """Whether the coordinator still expects reports from it."""
        return not self.silent and not self.gone
