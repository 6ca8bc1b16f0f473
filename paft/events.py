"""The typed records of a run's event log: one JSON object a line, in ``events.jsonl``.

Logs are stored by users, so a field is never renamed or removed, and a new one has a default.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import Literal

import msgspec

LOG_NAME = "events.jsonl"
LOG_FORMAT = 1
_MOST_UNWRITTEN = 64 << 20  # bytes; past that, commits are left out of the log

CauseKind = Literal[
    "killed",  # by a signal
    "error",  # the script raised, or exited before the job was over
    "frozen",
    "hang",
    "host",  # its launcher died or fell silent
    "slot",  # its slot or rack failed
    "link",  # it cannot reach a peer
    "corrupt",
    "miscomputed",  # its gradient was wrong, and nothing was raised
    "differs",  # restarted, it replayed a microbatch to another gradient than the job's
    "fenced",  # it missed a commit
    "rollback",  # ended so that the job can roll back
    "drain",  # planned: left at a step boundary
]
PLANNED_CAUSES: tuple[CauseKind, ...] = ("drain", "rollback")  # no fault of the replica
Outcome = Literal["done", "preempted", "failed"]
SlotState = Literal["active", "spare", "reserve", "quarantined", "retired", "drained", "away"]


class Cause(msgspec.Struct, frozen=True, omit_defaults=True):
    """Why a replica left, and what its first failing rank was doing."""

    kind: CauseKind
    text: str  # "SIGKILL", "ValueError: bad label", "no progress for 30 s"
    rank: int | None = None
    slot: str | None = None
    step: int | None = None
    microbatch: int | None = None
    samples: tuple[int, ...] = ()
    traceback: str = ""
    unnoticed: float = 0.0  # seconds from the fault until it was noticed
    injected: bool = False
    item: int | None = None  # of a map


class Event(msgspec.Struct, kw_only=True, tag_field="event", omit_defaults=True):
    time: float = 0.0  # seconds since 1970, set when the event is logged


class RunStarted(Event, tag="run_started"):
    """A launch. A relaunch into the same run directory appends another."""

    format: int
    command: list[str]
    replicas: int
    replica_size: int
    platform: str | None = None


class CoordinatorStarted(Event, tag="coordinator_started"):
    epoch: int
    restarted: bool  # it took over a job that was running


class SlotChanged(Event, tag="slot_changed"):
    slot: str  # "rack/position", such as "0/17"
    rack: int
    building: int
    state: SlotState
    host: str | None = None
    replica: int | None = None
    reason: str = ""
    building_name: str = ""  # if the job has buildings


class ReplicaStarted(Event, tag="replica_started"):
    replica: int
    life: int
    slots: list[str]
    restart: bool = False  # it has run before in this launch
    building: str = ""


class Began(Event, tag="began"):
    """A branch starts: at a launch, or as a rollback."""

    step: int  # the state that it starts from
    branch: str
    source: str  # "scratch", "memory", "storage" or "resume_from"
    replicas: list[int]  # those that hold this state without healing
    rollback: bool
    lost_steps: int = 0
    reason: Literal["", "asked", "miscomputed"] = ""  # for a rollback that no death forced
    skipped: int = 0  # steps' worth of data that is left out from here


class Committed(Event, tag="committed"):
    step: int
    replicas: int
    microbatches: int
    seconds: float  # since the commit before, or since the branch began
    retries: int = 0
    joiners: int = 0  # replicas that healed in this step
    stall: float = 0.0  # the longest that a replica was held by a snapshot, checkpoint or digest
    crossed: int = 0  # bytes that went from one building to another
    audit: float = 0.0  # seconds for which microbatches were computed again, to check them
    capped: float = 0.0  # seconds by which a power ceiling slowed its batches
    # Each of these is the sum over the replicas, divided by their number at full strength.
    generating: float = 0.0  # seconds in the items of maps
    waiting: float = 0.0  # for slower replicas, in maps and for the sum
    redone: float = 0.0  # in items that were lost with their replica
    absent: float = 0.0  # for which replicas were missing from maps


class ReplicaLost(Event, tag="replica_lost"):
    replica: int
    life: int
    step: int  # the step under way; 0 before the first
    cause: Cause
    member: bool  # it had a part in that step


class Retried(Event, tag="retried"):
    step: int
    replicas: int
    seconds: float  # from the first failure in this step until its commit


class Healed(Event, tag="healed"):
    replica: int
    life: int
    step: int  # the state that it received
    donors: list[int]
    seconds: float


class Waiting(Event, tag="waiting"):
    step: int
    replicas: int
    needed: int


class Slow(Event, tag="slow"):
    replica: int
    step: int
    ratio: float  # its time for a microbatch over its peers'


class AtRisk(Event, tag="at_risk"):
    """What a loss would cost. That of every replica is one step until this says otherwise."""

    step: int
    steps: int
    seconds: float  # that those take
    lost: Literal["replicas", "host"] = "replicas"
    text: str = ""  # why a host's snapshots have no copy, or that they have one again


class Saving(Event, tag="saving"):
    """News of a checkpoint."""

    kind: Literal["durable", "skipped", "failed", "damaged", "overtaken"]
    step: int
    text: str = ""
    seconds: float = 0.0
    nbytes: int = 0


class Power(Event, tag="power"):
    """The job's devices together, in watts. It is logged from the time that a ceiling is set."""

    ceiling: float | None
    limit: float  # the sum of their limits
    draw: float
    rated: float
    modelled: bool = False  # CPU slots stand for the devices


class Injected(Event, tag="injected"):
    text: str


class Note(Event, tag="note"):
    """Anything else that an operator should see."""

    text: str


class Finished(Event, tag="finished"):
    """The step loop is over, and its last state is stored."""

    step: int
    outcome: Outcome


class RunEnded(Event, tag="run_ended"):
    exit_code: int
    text: str = ""


AnyEvent = (
    RunStarted
    | CoordinatorStarted
    | SlotChanged
    | ReplicaStarted
    | Began
    | Committed
    | ReplicaLost
    | Retried
    | Healed
    | Waiting
    | Slow
    | AtRisk
    | Saving
    | Power
    | Injected
    | Note
    | Finished
    | RunEnded
)

_DECODER: msgspec.json.Decoder[AnyEvent] = msgspec.json.Decoder(AnyEvent)


def decode(line: bytes) -> AnyEvent | None:
    """Read one line. Return None if a crash cut it short, or a later release wrote it."""
    try:
        return _DECODER.decode(line)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


def read(run_dir: Path) -> Iterator[AnyEvent]:
    with (run_dir / LOG_NAME).open("rb") as log:
        yield from filter(None, map(decode, log))


class EventLog:
    """Appends to a run's log. What cannot be written waits in memory, and goes out in order."""

    def __init__(self, run_dir: Path) -> None:
        self._path = run_dir / LOG_NAME
        self._file: FileIO | None = None
        self._unwritten = bytearray()
        self._left_out, self._time = 0, 0.0
        self.trouble = ""  # why events are waiting

    def write(self, event: Event) -> None:
        self._time = event.time
        if len(self._unwritten) > _MOST_UNWRITTEN * (1 if isinstance(event, Committed) else 2):
            self._left_out += 1
        else:
            self._unwritten += msgspec.json.encode(event) + b"\n"
        if not self.trouble:
            self._flush()

    def mend(self) -> None:
        """Try again what is waiting, and put the log back if it was deleted. Call it often."""
        if self._file and not _has_a_name(self._file):
            try:
                copy = self._path.open("ab")
            except OSError:
                return  # its directory is not back yet
            old, self._file = self._file, None
            with suppress(OSError), old, copy:
                old.seek(copy.tell())  # past whatever a copy of the directory has brought
                shutil.copyfileobj(old, copy)
        self._flush()

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _flush(self) -> None:
        try:
            while self._unwritten:
                self._file = self._file or self._open()
                del self._unwritten[: self._file.write(self._unwritten)]
        except OSError as error:
            self.trouble = error.strerror or str(error)
            return
        left_out, self._left_out, self.trouble = self._left_out, 0, ""
        if left_out:
            self.write(Note(f"{left_out} events were lost: the log was full", time=self._time))

    def _open(self) -> FileIO:
        file = self._path.open("a+b", buffering=0)
        if (size := file.tell()) and os.pread(file.fileno(), 1, size - 1) != b"\n":
            self._unwritten[:0] = b"\n"  # a crash cut the last line short
        return file


def _has_a_name(file: FileIO) -> bool:
    try:
        return os.fstat(file.fileno()).st_nlink > 0
    except OSError:  # deleted by another client of a shared filesystem
        return False
