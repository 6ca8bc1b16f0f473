"""What passes between a launcher and a worker that it started."""

from collections.abc import Mapping

import msgspec

from paft.faults.kinds import Failpoint, Flaw

SPEC_VARIABLE = "PAFT_WORKER_SPEC"
STAMP = "%Y%m%d-%H%M%S"


class RunNames(msgspec.Struct, frozen=True):
    """The same in every life and on every host. A name is a ``STAMP``, a dash and random digits."""

    id: str = ""  # the run directory's, in every launch
    experiment: str = ""  # new at a launch, unless that goes on with an unfinished command
    folder: str = ""  # the run directory of the host that named the run


class WorkerSpec(msgspec.Struct, frozen=True):
    """A worker's place in the job, as JSON in ``PAFT_WORKER_SPEC``."""

    life: int
    replica: int
    rank: int
    replica_size: int
    first_leader: bool  # replica 0's first life, which leads until a commit says otherwise
    host: str  # the launcher's name: ranks with one name share their memory_dir
    address: str  # the IP address on which to listen for peers
    memory_dir: str  # in /dev/shm; the launcher makes and removes it
    replicas: int = 1  # at full strength
    failpoints: tuple[Failpoint, ...] = ()
    building: str = ""  # its replica's, if the job has any
    buildings: int = 0  # how many the job has, if its flags say so
    run_dir: str = ""  # as this host sees it
    run: RunNames = RunNames()
    debug: bool = False
    # Descriptors, whose numbers only the forked process knows.
    progress: int = -1  # a file in memory, which holds its ``WorkerProgress``
    directions: int = -1  # another, which says where the coordinator is
    channel: int = -1  # SOCK_SEQPACKET to the launcher: one JSON message a packet


def launch_spec(variables: Mapping[str, str]) -> WorkerSpec | None:
    """None without a launcher."""
    text = variables.get(SPEC_VARIABLE)
    return msgspec.json.decode(text, type=WorkerSpec) if text else None


class WorkerProgress(msgspec.Struct, frozen=True):
    """Where a worker is, as the first line of its progress file, to be read once it has died.

    The file is empty until the script reaches the step loop.
    """

    step: int
    microbatch: int | None = None  # None outside a batch
    samples: tuple[int, ...] = ()


class Leading(msgspec.Struct, tag=True):
    """Sent by rank 0 when its leadership changes, before any output that follows from that."""

    leads: bool


class Imported(msgspec.Struct, tag=True):
    """More of the user's files have run. A ``Release`` says that they are the job's too."""


class Raised(msgspec.Struct, tag=True):
    """The script ended with an exception. The launcher's own code in the worker sends this."""

    text: str
    traceback: str


class Release(msgspec.Struct):
    """Lets a worker go on. It waits for this once it has sent a ``Failpoint`` or ``Imported``."""

    action: str = "go"  # or the effect of a fault, which it must inject first
    seconds: float = 0.0
    disarm: bool = False  # no more failpoints of this phase that are due by now
    flaw: Flaw | msgspec.UnsetType = msgspec.UNSET  # for "miscompute"


FromWorker = Leading | Failpoint | Imported | Raised
