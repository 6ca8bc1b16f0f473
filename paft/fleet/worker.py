"""What passes between a launcher and a worker that it started."""

from typing import Literal

import msgspec

SPEC_VARIABLE = "PAFT_WORKER_SPEC"

Phase = Literal[
    "restore",  # about to load a snapshot or checkpoint; its step is 0
    "heal",  # a joiner has received its first piece; the step is the one that it joins
    "donate",  # a donor has begun to send
    "forward",  # the step's first batch is about to be yielded
    "backward",  # a gradient has been computed
    "reduce",  # local work is done
    "vote",  # the sum is held and the vote not yet sent
    "commit",  # the vote is sent and the outcome not yet heard
    "optimizer",  # the step is committed and the inner loop is ending
    "checkpoint",  # the step's state has been handed to the checkpointer
    "end",  # the loop is over; the step is the last one
]


class Tripwire(msgspec.Struct, frozen=True):
    """Stop at this phase of every step from ``step`` on, and ask the launcher what to do."""

    step: int
    phase: Phase


class WorkerSpec(msgspec.Struct, frozen=True):
    """A worker's place in the job, as JSON in ``PAFT_WORKER_SPEC``."""

    coordinator: str  # HOST:PORT, or several with commas
    life: int
    replica: int
    rank: int
    replica_size: int
    first_leader: bool  # replica 0's first life, which leads until a commit says otherwise
    host: str  # the launcher's name: ranks with one name share their memory_dir
    address: str  # the IP address on which to listen for peers
    memory_dir: str  # in /dev/shm; the launcher makes and removes it
    progress: int  # the descriptor of a file in memory, which holds its ``WorkerProgress``
    channel: int  # a SOCK_SEQPACKET descriptor to the launcher: one JSON message a packet
    tripwires: tuple[Tripwire, ...] = ()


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


class Tripped(msgspec.Struct, tag=True):
    """The worker waits at a tripwire until it gets a ``Release``, or a signal."""

    step: int
    phase: Phase


class Imported(msgspec.Struct, tag=True):
    """More of the user's files have run. A ``Release`` says that they are the job's too."""


class Raised(msgspec.Struct, tag=True):
    """The script ended with an exception. The launcher's own code in the worker sends this."""

    text: str
    traceback: str


class Release(msgspec.Struct):
    """``hang`` sleeps for ever; ``gil`` holds the GIL for ``seconds``; ``flip`` flips one bit of
    a weight; ``slow`` adds ``seconds`` to every later batch of this life."""

    action: Literal["go", "hang", "gil", "raise", "flip", "slow"] = "go"
    seconds: float = 0.0
    disarm: bool = False  # no more tripwires of this phase that are due by now


FromWorker = Leading | Tripped | Imported | Raised
