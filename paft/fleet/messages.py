"""What launchers and commands say to the supervisor, and what it answers.

A launcher reports its whole state, and is told its whole desired state. Both are repeated, so a
lost message or a new coordinator needs no special care.
"""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from paft.events import AnyEvent, Cause
from paft.faults.kinds import Failpoint, Fault
from paft.fleet.topology.buildings import Buildings
from paft.fleet.topology.layout import Layout
from paft.fleet.worker import Release, RunNames
from paft.power.ceiling import DEFAULT_RAMP, Ceiling
from paft.power.controller import Reading
from paft.timing import HOST_SILENCE

HOST_PREFIX = "host:"  # of a launcher's name as a sender
SCRIPT = ""  # its name among the sources, where modules have their paths from its folder
PREEMPTED = 143  # the exit code that a shell reports for SIGTERM
RESUMES = "the same command resumes"


class LaunchSettings(Struct, frozen=True):
    """What every launcher of a job must agree on."""

    layout: Layout
    hosts: int = 1
    min_replicas: int = 1
    hang_timeout: float | None = None
    start_timeout: float = 1800.0
    faults: tuple[Fault, ...] = ()
    min_hosts: int = 0  # from 1 up, hosts come and go, and the supervisor numbers them
    job: str = ""  # its name
    buildings: int = 0  # how many, if a flag says so
    named_buildings: bool = False  # each launcher names its own; else they are emulated
    power_limit: Ceiling | None = None
    power_ramp: float = DEFAULT_RAMP
    host_timeout: float = HOST_SILENCE

    @property
    def alone(self) -> bool:
        """Whether the job can have no launcher but one."""
        return self.hosts == 1 and not self.min_hosts

    @property
    def least_replicas(self) -> int:
        """``min_replicas``, or the replicas that ``min_hosts`` run if those are more."""
        layout, fit = self.layout, self.min_hosts * self.slots_a_host // self.layout.replica_size
        if layout.platform or self.named_buildings:  # whose spares and reserve racks run none
            fit = layout.replicas * self.min_hosts // self.hosts
        return max(self.min_replicas, min(fit, layout.replicas) if self.min_hosts > 1 else 1)

    @property
    def count_buildings(self) -> int:
        """How many buildings there are; 0 if there are none, or only the hosts can tell."""
        by_platform = self.layout.buildings > 1 and not self.named_buildings
        return self.buildings or (self.layout.buildings if by_platform else 0)

    @property
    def slots_a_host(self) -> int:
        return self.layout.size // self.hosts

    def find_buildings(self, names: Mapping[int, str]) -> Buildings:
        """``names`` are those that hosts have given so far. Raises ``UserError``."""
        if self.named_buildings:
            return Buildings.named(self.layout, self.hosts, names)
        if self.buildings:
            return Buildings.emulated(self.layout, self.buildings)
        return Buildings.of_platform(self.layout)

    def locate(self, slot: str) -> tuple[int, int]:
        """The slot's host, and its number among that host's slots."""
        rack, positions = self.layout.locate(slot)
        return divmod(rack * self.layout.rack_size + positions[0], self.slots_a_host)

    def slots_of(self, host: int) -> list[str]:
        first = host * self.slots_a_host
        return [self.layout.slot_at(first + index) for index in range(self.slots_a_host)]


class RendezvousAddress(Struct, frozen=True):
    """Where the ranks of a life find each other. The launcher of its rank 0 chooses."""

    address: str
    port: int
    file: str | None  # used in place of the port when the job is on one machine


class ExitStatus(Struct, frozen=True):
    """How a launcher must exit."""

    code: int
    text: str = ""
    detail: str = ""  # a traceback


StateName = tuple[int, str, int]  # a branch's serial and name, and a step; the greater is newer
Address = tuple[str, int]  # an IP address and a port


class Keeping(Struct, frozen=True, omit_defaults=True):
    """The snapshots of one job that hosts pin and copy. ``copies.py`` explains them."""

    id: tuple[int, int] = (0, 0)  # the greater is the later
    anchor: StateName | None = None
    target: StateName | None = None
    mark: StateName | None = None


# From a launcher.


class Stock(Struct, frozen=True, omit_defaults=True):
    """What a host has of one rank's snapshots."""

    job: int
    rank: int
    held: tuple[StateName, ...] = ()  # its copies, and those of its own that are pinned
    newest: StateName | None = None  # of its own
    marked: StateName | None = None  # the one that the mark pins
    emptied: bool = False  # the rank has run here, and has none left


class Trouble(Struct, frozen=True):
    """Why a host cannot fetch a state."""

    name: StateName
    text: str
    full: bool = False  # it has no room


class Stocks(Struct, frozen=True, omit_defaults=True):
    address: Address  # where the host serves them
    shards: tuple[Stock, ...] = ()
    keeping: dict[int, Keeping] = {}  # as it was last told
    troubles: tuple[Trouble, ...] = ()


class Running(Struct, frozen=True, omit_defaults=True):
    life: int
    rank: int
    arrived: bool = False  # its script has reached the step loop
    leads: bool = False
    frozen: Cause | None = None
    waits_at: Failpoint | None = None
    hits: int = 0  # failpoints at which it has stopped; a release names the count as its serial


class Exited(Struct, frozen=True, omit_defaults=True):
    life: int
    code: int
    cause: Cause
    arrived: bool = False
    echo: bool = False  # it only lost its connection to a peer, who may have failed first


class HostReport(Struct, frozen=True, tag=True, omit_defaults=True):
    host: int  # not read if the supervisor numbers the hosts
    name: str
    settings: LaunchSettings
    command: tuple[str, ...] = ()
    run_dir: str | None = None
    launch: str = ""  # the one whose orders it follows
    hands_over: bool = False  # if it runs the coordinator and leaves, others elect a new one
    address: str = ""  # HOST:PORT, where it answers probes
    wants_events: bool = True
    sources: dict[str, str] = {}  # a digest of each file that has run, until all are accepted
    running: tuple[Running, ...] = ()
    exited: tuple[Exited, ...] = ()  # in the order of their deaths
    rendezvous: dict[int, RendezvousAddress] = {}  # by life
    checked: dict[int, str] = {}  # by check: the flaw, or nothing
    probed: dict[int, tuple[int, ...]] = {}  # by probe: the hosts that did not answer
    acted: tuple[int, ...] = ()
    leaving: bool = False  # it got SIGTERM, or a scheduler's warning
    gone: ExitStatus | None = None  # its last report
    building: str = ""
    power: Reading | None = None
    stocks: Stocks | None = None
    names: RunNames = RunNames()  # which it proposes


class Drain(Struct, frozen=True, tag=True):
    """Asks to move work off slots or racks. With no names, it only asks how the job stands."""

    names: tuple[str, ...] = ()
    undo: bool = False


class AskRollBack(Struct, frozen=True, tag=True):
    request: str  # tells a repeat from a second rollback
    step: int
    skip: int


class SetPower(Struct, frozen=True, tag=True):
    ceiling: Ceiling


Request = Drain | AskRollBack | SetPower
ToSupervisor = HostReport | Request

# To a launcher.


class RankAssignment(Struct, frozen=True, omit_defaults=True):
    rank: int
    slot: str
    device: int  # the slot's number on its host
    failpoints: tuple[Failpoint, ...] = ()


class Assignment(Struct, frozen=True, omit_defaults=True):
    """The ranks of one life that one host runs."""

    life: int
    replica: int
    ranks: tuple[RankAssignment, ...]
    group: int = 0  # this host's place among the life's hosts
    groups: int = 1
    first_leader: bool = False
    rendezvous: RendezvousAddress | None = None
    building: str = ""


class Check(Struct, frozen=True):
    id: int
    slot: str
    device: int


class Probe(Struct, frozen=True):
    id: int
    targets: dict[int, str]  # addresses by host


class HostAction(Struct, frozen=True, omit_defaults=True):
    """Done once. ``break`` carries out ``fault``; ``stacks`` saves a life's stacks and ends it."""

    id: int
    kind: Literal["break", "release", "stacks"]
    life: int | None = None
    rank: int | None = None
    fault: Fault | None = None
    serial: int = 0
    release: Release | None = None


class PowerOrder(Struct, frozen=True):
    level: float | None  # None holds the limits where they are
    binds: bool = False  # no worker may start before the limits are set
    refusal: str = ""  # why the host must go


class Fetch(Struct, frozen=True):
    job: int
    rank: int
    name: StateName
    source: Address


class CopyOrders(Struct, frozen=True, omit_defaults=True):
    keeping: dict[int, Keeping] = {}  # by job
    fetches: tuple[Fetch, ...] = ()
    sources: dict[int, list[Address]] = {}  # for each rank here: where a restore may look


class Orders(Struct, frozen=True, tag=True, omit_defaults=True):
    epoch: int
    run_dir: str | None = None
    assignments: tuple[Assignment, ...] = ()
    checks: tuple[Check, ...] = ()
    probes: tuple[Probe, ...] = ()
    actions: tuple[HostAction, ...] = ()
    exit_status: ExitStatus | None = None
    accepted: int = 0  # how many of the host's sources, in their order, are the job's
    launch: str = ""
    holder: str = ""  # the launcher that runs the coordinator
    parting: tuple[int, ...] = ()  # lives that have left, and may exit by themselves
    standby: bool = False  # every place is taken, so the host is not in the job yet
    power: PowerOrder | None = None
    copies: CopyOrders | None = None  # None leaves the last ones standing
    names: RunNames = RunNames()


class LoggedEvent(Struct, frozen=True, tag=True):
    """An event for the terminal."""

    event: AnyEvent


class Stalled(Struct, frozen=True, tag=True):
    """A coordinator that waits for its store sends this in place of orders."""

    reason: str


class Draining(Struct, frozen=True, tag=True):
    error: str = ""
    racks: int = 0
    busy: bool = False  # ranks still run on the named slots
    settled: bool = True  # no replica is starting or healing


class RollingBack(Struct, frozen=True, tag=True):
    error: str = ""
    step: int | None = None  # that the job goes back to, once that is decided


class PowerAnswer(Struct, frozen=True, tag=True):
    error: str = ""
    text: str = ""  # none while hosts read their devices


FromSupervisor = Orders | LoggedEvent | Stalled | Draining | RollingBack | PowerAnswer


class Envelope(Struct, frozen=True):
    to: str
    message: FromSupervisor
