"""What the commit protocol and the fleet's supervisor tell each other.

A *life* is one start of one replica. Its number is never used again in a run.
Every signal may be repeated, and may name a life that the receiver does not know.
"""

from msgspec import Struct

from paft.events import Cause, Outcome
from paft.timing import HOST_SILENCE

# From the supervisor to the protocol.


class Configure(Struct, frozen=True):
    """Nothing starts before this. Repeated whenever ``expected`` changes."""

    replicas: int  # the job at full strength
    expected: int  # how many run or are starting: a start or rollback waits a while for them
    min_replicas: int = 1
    hang_timeout: float | None = None  # None adapts to the step time
    host_timeout: float = HOST_SILENCE


class Lost(Struct, frozen=True):
    """The life is dead, or has been told to die. The protocol logs the loss."""

    life: int
    replica: int
    cause: Cause


class Silent(Struct, frozen=True):
    """Its host does not answer. It is dismissed, but the last intact one only after a wait."""

    life: int
    replica: int
    cause: Cause


class Audible(Struct, frozen=True):
    """Takes back ``Silent``."""

    life: int


class Severed(Struct, frozen=True):
    """These pairs of lives cannot reach each other. One of each pair is dismissed."""

    pairs: tuple[tuple[int, int], ...]


class Retire(Struct, frozen=True):
    """Dismiss the life at the first step boundary at which the job can spare it."""

    life: int
    reason: str
    undo: bool = False


class Preempt(Struct, frozen=True):
    """Finish the step, store it, and end the job."""


class Resume(Struct, frozen=True):
    """Take back a ``Preempt`` that has left no life. New ones restore as in a rollback."""


class Halt(Struct, frozen=True):
    """Store the state that the job holds, and fail with this text."""

    text: str


class RollBack(Struct, frozen=True):
    """An operator's request, which is repeated until it has a ``RollBackAnswer``."""

    request: str  # tells it from another with the same numbers
    step: int
    skip: int


ToProtocol = (
    Configure | Lost | Silent | Audible | Severed | Retire | Preempt | Resume | Halt | RollBack
)

# From the protocol to the supervisor.


class Contributed(Struct, frozen=True):
    """The life took part in its first commit, so it is intact and no crash loop."""

    life: int


class Dismissed(Struct, frozen=True):
    """The life is out of the job and its loss is logged: end its ranks and start another.

    For a hang, save the ranks' stacks first.
    """

    life: int
    cause: Cause


class Lagging(Struct, frozen=True):
    """The life stays slower than its peers: move it if a spare is free."""

    life: int
    rank: int | None = None  # the one that holds it up


class Warned(Struct, frozen=True):
    """The life got SIGTERM, or a scheduler's warning."""

    life: int


class Overdue(Struct, frozen=True):
    """The step is late, or a group failed: test the links between these lives' hosts."""

    lives: tuple[int, ...]


class Over(Struct, frozen=True, omit_defaults=True):
    """The members have left the loop, or the job cannot go on.

    With ``"done"`` the run succeeds once ``leader`` has exited with 0 and the other ``members``
    have ended; lives that are not members are of no more use. If the leader fails, or is None,
    one replica must be started again: it takes the final state, and ``Over`` comes again.
    """

    outcome: Outcome
    leader: int | None
    members: tuple[int, ...]
    text: str = ""
    stops: bool = False  # it is preempted, and its script has stopped it too


class NextJob(Struct, frozen=True):
    """Takes back ``Over``: the leader's script has begun another job."""


class RollBackAnswer(Struct, frozen=True):
    request: str
    step: int = 0  # that the job goes back to
    error: str = ""


ToSupervisor = (
    RollBackAnswer | Contributed | Dismissed | Lagging | Warned | Overdue | Over | NextJob
)
