"""What a simulation assumes: the job, its failures and what each one costs."""

from dataclasses import dataclass
from enum import StrEnum

from paft.errors import UserError
from paft.fleet.topology.layout import Layout
from paft.projection import planner
from paft.projection.planner import DAY, HOUR
from paft.projection.trace import Trace
from paft.text import counted

STALL_SECONDS = 10.0  # an assumption
MAX_FAULTS = 1_000_000
MAX_REPLICAS = 2**18


class Strategy(StrEnum):
    restart = "restart"
    paft = "paft"


@dataclass(frozen=True)
class Scenario:
    """The fields are ``paft simulate``'s options, which docs/planning.md describes."""

    gpus: int
    layout: Layout
    strategy: Strategy = Strategy.paft
    days: float = 30.0
    mtbi_gpu_hours: float = planner.MTBI_GPU_HOURS
    evenly_spaced: bool = False
    trace: Trace | None = None
    repair_hours: float = 0.0
    rack_mtbi_hours: float | None = None
    rack_repair_hours: float = 24.0
    restart_seconds: float = planner.RESTART_SECONDS
    stall_seconds: float = STALL_SECONDS
    checkpoint_seconds: float | None = None
    save_stall_seconds: float = planner.SAVE_STALL_SECONDS

    def __post_init__(self) -> None:
        if self.checkpoint_seconds == 0 and self.save_stall_seconds:
            raise UserError(
                "--checkpoint-seconds 0 saves all the time, so it needs --save-stall-seconds 0."
            )
        if self.trace and self.trace.gpus_per_server > self.layout.rack_size:
            raise UserError(f"--gpus-per-server can be at most {self.layout.rack_size}.")
        if self.layout.replicas > MAX_REPLICAS:
            raise UserError(
                f"{self.layout.replicas:,} replicas are over the limit of {MAX_REPLICAS:,}."
            )
        if self.expected_faults > MAX_FAULTS:
            raise UserError(
                f"{self.days:,g} days of {self.gpus:,} GPUs hold {self.expected_faults:,.0f} "
                f"faults, and the limit is {MAX_FAULTS:,}; lower --days."
            )

    @property
    def gap(self) -> float:
        """The mean seconds between faults of slots."""
        if self.trace:
            return self.trace.mean_gap(self.layout)
        return self.mtbi_gpu_hours * HOUR / self.gpus

    @property
    def rack_gap(self) -> float | None:
        return self.rack_mtbi_hours and self.rack_mtbi_hours * HOUR / self.layout.all_racks

    @property
    def expected_faults(self) -> float:
        return self.days * DAY * (1 / self.gap + (1 / self.rack_gap if self.rack_gap else 0))

    @property
    def interval(self) -> float:
        """The seconds of training between checkpoints."""
        if self.checkpoint_seconds is not None:
            return self.checkpoint_seconds
        best = planner.best_interval(self.gap, self.save_stall_seconds)
        # With peers to heal from, a checkpoint serves only when every replica is lost.
        heals = self.strategy == "paft" and self.layout.replicas > 1
        return max(best, HOUR) if heals else best

    @property
    def warm_up(self) -> float:
        """Seconds that are simulated but not counted, as a fresh fleet would flatter a run."""
        if self.trace or self.evenly_spaced:
            return 0.0
        repair = max(self.repair_hours, self.rack_repair_hours if self.rack_gap else 0) * HOUR
        cycle = self.interval + self.save_stall_seconds + self.restart_seconds
        return min(repair + 3 * cycle, self.days * DAY)

    @property
    def closed_form(self) -> float | None:
        """The goodput by formula, where one applies."""
        if self.strategy == "paft" or self.trace or self.evenly_spaced or self.rack_gap:
            return None
        return planner.restart_goodput(
            self.gap, self.restart_seconds, self.interval, self.save_stall_seconds
        )

    def assumptions(self) -> list[str]:
        layout = self.layout
        return [
            f"{counted(layout.replicas, 'replica')} of {counted(layout.replica_size, 'GPU')} run "
            f"on {counted(layout.racks, 'rack')} with {counted(layout.spares, 'spare')} each, and "
            f"{layout.reserve_racks:,} in reserve, in {counted(layout.buildings, 'building')}.",
            *self._failures(),
            f"A whole rack fails once in {self.rack_mtbi_hours:,g} rack-hours, and is repaired in "
            f"{self.rack_repair_hours:,g} h."
            if self.rack_mtbi_hours
            else "No rack fails as a whole (see --rack-mtbi-hours).",
            *self._costs(),
            f"A checkpoint after every {self.interval:,.0f} s of training stalls the job for "
            f"{self.save_stall_seconds:,.3g} s, and is durable at once."
            if self.interval
            else "The state is saved all the time and at no cost, so no work is lost.",
            "Faults are noticed at once. Storage and the coordinator do not fail.",
        ]

    def _failures(self) -> list[str]:
        if trace := self.trace:
            watched = (
                f"Its {trace.servers:,} servers are copied or sampled to fill the fleet."
                if trace.servers
                else f"It stands for the whole fleet, of which {trace.seen:,} servers appear in it "
                "(--trace-servers scales it to the fleet)."
            )
            return [
                f"The trace's {counted(len(trace.outages), 'fault')} in {trace.seconds / DAY:,.1f} "
                f"days are replayed{' in a loop' if self.days * DAY > trace.seconds + 1 else ''} "
                f"with their repair times, on servers of {trace.gpus_per_server} GPUs at random "
                "places, idle ones included.",
                watched,
            ]
        return [
            f"One active GPU fails in {self.mtbi_gpu_hours:,g} GPU-hours, which is every "
            f"{self.gap:,.0f} s, {'evenly spaced' if self.evenly_spaced else 'at random'}.",
            f"A failed slot returns as a spare after {self.repair_hours:,g} h."
            if self.repair_hours
            else "A failed slot returns at once, so spares never run out (see --repair-hours).",
        ]

    def _costs(self) -> list[str]:
        if self.strategy == "restart":
            return [
                "A fault loses the work since the last checkpoint, and stops the job until "
                f"{self.restart_seconds:,.4g} s after every replica has its slots."
            ]
        return [
            f"A fault stalls the job for {self.stall_seconds:,.3g} s, and its replica is back "
            f"{self.restart_seconds:,.4g} s after it has its slots.",
            "Meanwhile the job's speed is the share of replicas that run. If none does, the work "
            "since the last checkpoint is lost.",
        ]
