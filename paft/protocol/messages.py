"""What the coordinator and the members say to each other, beside plans and votes.

Both sides send their whole state and never a change, so any message can be lost or repeated.
"""

from msgspec import Struct

from paft.protocol.history import Request, StateId
from paft.protocol.plans import Plan, PlanId
from paft.protocol.settings import JobSettings
from paft.protocol.votes import Vote

BEFORE_LOOP = -1  # the place of a replica that has not joined the job yet


class Greeting(Struct, frozen=True, tag=True):
    """Announces a coordinator, and tells waiting members that it lives."""

    epoch: int


class Dismiss(Struct, frozen=True, tag=True):
    epoch: int
    reason: str
    planned: bool = False  # so the script exits in order


class Parcel(Struct, frozen=True, array_like=True):
    """Stands for a result that lies on shelves."""

    digest: str
    nbytes: int


Label = bytes | Parcel  # a small result may be its own
Version = tuple[int, int]  # an epoch, and a number that changes when results are lost or replaced


class Given(Struct, frozen=True, array_like=True):
    """What a replica brings to a map."""

    length: int
    digest: int  # of the items
    basis: int = 0  # of the seed and the weights, where replicas may not have the same


class Made(Struct, frozen=True, array_like=True):
    """A member has computed items of maps from this state."""

    state: StateId
    seconds: float


class Claim(Struct, frozen=True, omit_defaults=True):
    """A member is at a task that all share. It brings what it has done, and asks for more."""

    task: str
    count: int  # of items; with none, it only asks whether it may leave the job's block
    serial: int
    place: int  # as in ``Status``
    results: dict[int, Label] = {}  # by item; rank 0 speaks for all, and has the parcels
    copies: dict[int, int] = {}  # by item: another life that has the parcel too
    version: Version | None = None  # of the grant before
    fetched: bool = False  # every rank has all the results of that version
    for_leader: bool = False  # others step in only if the leader is lost, or has gone past it
    given: Given | None = None  # for a map, whose items go out one at a time
    plan: PlanId | None = None  # its ranks' plan, if they can take up a newer one here
    open: bool = True  # it has had no answer
    doing: tuple[int, ...] = ()  # the items that it was given, if it has
    job: int = 0
    holds: StateId | None = None
    lasting: bool = False  # outside the loop, where a restarted replica comes again
    leads: bool = False  # said only there

    def is_stale(self, job: int, state: StateId) -> bool:
        """Whether nobody will come to this task any more, now that the job is at this state."""
        return self.holds not in (None, state) and not (self.lasting and self.job != job)


class Grant(Struct, frozen=True, tag=True, omit_defaults=True):
    """Answers a claim with items to do, or with the results of all."""

    epoch: int
    serial: int
    items: tuple[int, ...] = ()
    keepers: dict[int, str] = {}  # by life: the shelves that are to get copies of their results
    results: tuple[Label, ...] = ()
    sources: dict[int, str] = {}  # by item: where to fetch it, before the results count
    version: Version | None = None
    recount: bool = False  # claim again, with every result that the member has
    plan: PlanId | None = None  # take up the plans until this one, and claim again
    leads: bool = False
    task: str = ""  # if the answer may be meant for an earlier connection of the same life
    freed: tuple[str, ...] = ()  # tasks that every member has passed


class Recorded(Struct, frozen=True, tag=True):
    """The coordinator has stored the script's request of this name."""

    epoch: int
    name: str


Order = Plan | Greeting | Dismiss | Grant | Recorded


class Activity(Struct, frozen=True, omit_defaults=True):
    """What the watch for hangs goes by."""

    progress: int = 0  # rises whenever anything moves
    waiting: bool = True  # for peers or for the coordinator
    allowance: float = 0.0  # seconds that the script has asked for
    microbatch: int | None = None
    samples: tuple[int, ...] = ()
    collectives: int = 0  # that a rank has begun inside its replica
    rank: int | None = None  # of a replica's, the one that the others wait for


class Introduction(Struct, frozen=True):
    settings: JobSettings
    hosts: tuple[str, ...]
    site: str = ""  # its name


class Status(Struct, frozen=True, tag=True, omit_defaults=True):
    """All that a replica has to say: its announcement, its vote and its heartbeat."""

    life: int
    replica: int
    sequence: int
    epoch: int  # the highest that it has seen, below which it obeys nobody
    heard: PlanId | None = None
    holds: StateId | None = None
    vote: Vote | None = None
    trouble: str = ""  # how its group failed under the plan that it heard last
    quit: bool = False  # it stopped at ``holds`` and takes no part in the next step
    left: bool = False  # its script has broken out of the loop, and is past its leader's work
    split: bool = False  # only some of its ranks stopped, so its state is of no use
    changed: bool = False  # a rank's script has changed the model since its break
    fatal: str = ""
    unchecked: bool = False  # it has healed, and has not yet shown that it computes as its peers do
    mismatch: str = ""  # how its replayed gradient differs
    warned: bool = False  # one of its ranks got SIGTERM, or a scheduler's warning
    activity: Activity = Activity()
    job: int = 0
    place: int = 0  # rises when it begins a step's batches, and when it leaves that step's body
    claim: Claim | None = None
    shelf: str = ""  # the address of its rank 0's
    made: Made | None = None
    request: Request | None = None
    closed: bool = False  # its script has left the job's block
    # Only for a coordinator that has not given it a plan yet:
    kept: tuple[Claim, ...] = ()  # tasks that others may yet come to, with all their results
    introduction: Introduction | None = None
    plan: Plan | None = None
