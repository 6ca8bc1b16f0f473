"""What the commit protocol and the fleet's supervisor tell each other.

A *life* is one start of one replica. Its number is never used again in a run.
Every signal may be repeated, and may name a life that the receiver does not know.
"""

from dataclasses import dataclass

from paft.events import Cause, Outcome
from paft.timing import HOST_SILENCE

# From the supervisor to the protocol.


@dataclass(frozen=True)
class Configure:
    """Nothing starts before this. Repeated whenever ``expected`` changes."""

    replicas: int  # the job at full strength
    expected: int  # how many run or are starting: a start or rollback waits a while for them
    min_replicas: int = 1
    hang_timeout: float | None = None  # None adapts to the step time
    host_timeout: float = HOST_SILENCE


@dataclass(frozen=True)
class Lost:
    """The life is dead, or has been told to die. The protocol logs the loss."""

    life: int
    replica: int
    cause: Cause


@dataclass(frozen=True)
class Silent:
    """Its host does not answer. It is dismissed, but the last intact one only after a wait."""

    life: int
    replica: int
    cause: Cause


@dataclass(frozen=True)
class Audible:
    """Takes back ``Silent``."""

    life: int


@dataclass(frozen=True)
class Severed:
    """These pairs of lives cannot reach each other. One of each pair is dismissed."""

    pairs: tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Retire:
    """Dismiss the life at the first step boundary at which the job can spare it."""

    life: int
    reason: str
    undo: bool = False


@dataclass(frozen=True)
class Preempt:
    """Finish the step, store it, and end the job."""


@dataclass(frozen=True)
class Resume:
    """Take back a ``Preempt`` that has left no life. New ones restore as in a rollback."""


@dataclass(frozen=True)
class Halt:
    """Store the state that the job holds, and fail with this text."""

    text: str


@dataclass(frozen=True)
class RollBack:
    """An operator's request, which is repeated until it has a ``RollBackAnswer``."""

    request: str  # tells it from another with the same numbers
    step: int
    skip: int


ToProtocol = (
    Configure | Lost | Silent | Audible | Severed | Retire | Preempt | Resume | Halt | RollBack
)

# From the protocol to the supervisor.


@dataclass(frozen=True)
class Contributed:
    """The life took part in its first commit, so it is intact and no crash loop."""

    life: int


@dataclass(frozen=True)
class Dismissed:
    """The life is out of the job and its loss is logged: end its ranks and start another.

    For a hang, save the ranks' stacks first.
    """

    life: int
    cause: Cause


@dataclass(frozen=True)
class Lagging:
    """The life stays slower than its peers: move it if a spare is free."""

    life: int
    rank: int | None = None  # the one that holds it up


@dataclass(frozen=True)
class Warned:
    """The life got SIGTERM, or a scheduler's warning."""

    life: int


@dataclass(frozen=True)
class Overdue:
    """The step is late, or a group failed: test the links between these lives' hosts."""

    lives: tuple[int, ...]


@dataclass(frozen=True)
class Over:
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


@dataclass(frozen=True)
class NextJob:
    """Takes back ``Over``: the leader's script has begun another job."""


@dataclass(frozen=True)
class RollBackAnswer:
    request: str
    step: int = 0  # that the job goes back to
    error: str = ""


ToSupervisor = (
    RollBackAnswer | Contributed | Dismissed | Lagging | Warned | Overdue | Over | NextJob
)
