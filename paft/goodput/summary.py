"""What the accounting of a run comes to. ``paft report --json`` prints these records."""

from typing import Literal, get_args

import msgspec

Part = Literal[
    "productive",
    "waiting",
    "redone",
    "startup",
    "detection",
    "retry",
    "short_handed",
    "healing",
    "rollback",
    "lost_work",
    "checkpoint",
    "audit",
    "capped",
    "ending",
    "between_launches",
    "under_way",
]
PART_NAMES: dict[Part, str] = {part: part.replace("_", " ") for part in get_args(Part)} | {
    "productive": "productive steps",
    "waiting": "waiting for the slowest",
    "redone": "items done twice",
    "startup": "start-up",
    "short_handed": "running short-handed",
    "checkpoint": "checkpoint stalls",
    "audit": "audits",
    "capped": "power capping",
    "under_way": "step under way",
}
RunState = Literal["live", "done", "preempted", "stopped", "failed", "crashed"]


class Interruption(msgspec.Struct):
    at_seconds: float  # since the first launch
    step: int
    cause: str  # a kind of events.Cause, or "coordinator", "relaunch" or "asked"
    text: str
    replica: int | None = None  # None if it befell the whole job
    rank: int | None = None
    slot: str | None = None
    injected: bool = False
    cost_seconds: float = 0.0
    rejoin_seconds: float | None = None  # until its replica took part in a commit again
    rolled_back: bool = False
    lost_steps: int = 0  # that its rollbacks undid
    building: str | None = None
    log: str | None = None  # the worker's output, in its host's run directory


class CauseTotal(msgspec.Struct):
    count: int = 0
    cost_seconds: float = 0.0


class BuildingTotal(msgspec.Struct):
    replicas: int = 0  # those that last started there
    interruptions: int = 0


class Costs(msgspec.Struct, frozen=True):
    """Means over the run, for the simulator. None where the run had no such thing."""

    step_seconds: float | None = None  # undisturbed, at full strength
    stall_seconds: float | None = None  # detection and retry, for each step that was retried
    rejoin_seconds: float | None = None  # from a loss until the replica is in a commit again
    rollback_seconds: float | None = None  # for each rollback, without the work lost
    checkpoint_stall_seconds: float | None = None  # for each durable checkpoint
    checkpoint_interval_seconds: float | None = None  # between durable checkpoints
    startup_seconds: float | None = None  # for each launch


class RunReport(msgspec.Struct):
    state: RunState = "live"
    goodput: float = 0.0
    wall_seconds: float = 0.0
    parts: dict[Part, float] = {}  # seconds, which add up to wall_seconds
    started: float = 0.0  # seconds since 1970
    ended: float = 0.0  # for a live run, now
    command: list[str] = []
    replicas: int = 0
    replica_size: int = 0
    launches: int = 0
    step: int = 0  # the newest in the committed history
    commits: int = 0  # including those of steps that were lost later
    undisturbed_steps: int = 0  # those that the undisturbed step time is measured from
    retried_steps: int = 0
    lost_steps: int = 0
    rollbacks: int = 0
    checkpoints: int = 0
    slot_hours: float = 0.0
    mtbi_slot_hours: float | None = None
    costs: Costs = Costs()
    causes: dict[str, CauseTotal] = {}  # every interruption, by cause
    interruptions_omitted: int = 0  # the oldest, when there are too many to list
    interruptions: list[Interruption] = []
    buildings: dict[str, BuildingTotal] = {}
    crossed_bytes: int = 0  # from one building to another, in all commits
    skipped_steps: int = 0  # steps' worth of data that rollbacks were asked to leave out
    power_ceiling_watts: float | None = None  # the newest launch's last
    peak_draw_watts: float | None = None  # of those that were logged
    generating_seconds: float = 0.0  # of the productive ones, those in the items of maps

    @property
    def interruption_count(self) -> int:
        return self.interruptions_omitted + len(self.interruptions)
