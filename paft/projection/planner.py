"""Sizes a cluster for a job, from its platform's figures and from closed forms."""

import math

import msgspec

from paft.errors import UserError
from paft.fleet.topology import platforms
from paft.fleet.topology.layout import Layout

HOUR = 3600.0
DAY = 24 * HOUR

# Meta's figures for its Prometheus cluster.
MTBI_GPU_HOURS = 54_000.0
POWER_SWING = (0.30, 0.40)
# FT-HSDP's figure for restarting a job of about 100,000 GPUs.
RESTART_SECONDS = 600.0
SAVE_STALL_SECONDS = 10.0  # an assumption


class ClusterPlan(msgspec.Struct, frozen=True):
    platform: str
    gpu: str
    gpus: int
    replicas: int
    replica_size: int
    racks: int  # NVLink domains, the reserve included
    racks_in_service: int
    reserve_racks: int
    cabinets: int
    buildings: int
    gpus_provisioned: int
    spare_gpus: int  # in the racks in service
    reserve_gpus: int
    idle_share: float  # of what is provisioned
    hbm_terabytes: float  # of the active GPUs
    power_megawatts: float  # of all racks
    power_in_service_megawatts: float
    job_swing_megawatts: tuple[float, float]
    replica_swing_megawatts: tuple[float, float]
    interruptions_per_day: float
    best_checkpoint_seconds: float
    restart_goodput: float  # at that interval, if every interruption restarts the job
    assumptions: list[str]


def layout_for(
    gpus: int,
    platform: str = "clemente",
    *,
    replicas: int | None = None,
    spares: int = platforms.SPARES,
    reserve_racks: int | None = None,
) -> Layout:
    """The smallest layout with that many active GPUs: by default a replica a rack, and a reserve
    of 2%. The slots of a rack that are not spares are its slice."""
    slice = platforms.RACK_SLOTS - spares
    if slice < 1:
        raise UserError(f"{spares} spares leave none of a rack's {platforms.RACK_SLOTS} slots.")
    if replicas and replicas > gpus:
        raise UserError(f"{gpus:,} GPUs are too few for {replicas:,} replicas.")
    size = -(-gpus // replicas) if replicas else min(gpus, slice)

    def with_reserve(racks: int) -> Layout:
        return Layout.from_flags(
            platform=platform,
            replicas=replicas or -(-gpus // size),
            replica_size=size,
            slice=slice,
            spares=spares,
            reserve_racks=racks,
        )

    if reserve_racks is None:
        reserve_racks = -(-with_reserve(0).racks * platforms.RESERVE_PERCENT // 100)
    return with_reserve(reserve_racks)


def restart_goodput(gap: float, restart: float, interval: float, stall: float) -> float:
    """The goodput of restarting from checkpoints, if failures come at random, ``gap`` apart.

    An ``interval`` of zero stands for a job that loses no work. All times share one unit.
    """
    if not interval:
        return math.exp(-restart / gap)
    cycle = (interval + stall) / gap
    # T / (M e^(R/M) (e^((T+C)/M) - 1)), arranged so that nothing overflows.
    return interval / gap * math.exp(-restart / gap - cycle) / -math.expm1(-cycle)


def best_interval(gap: float, stall: float) -> float:
    """The interval at which ``restart_goodput`` peaks: a little under sqrt(2 gap stall)."""
    low, high = 0.0, 1.0
    for _ in range(50):
        x = (low + high) / 2
        low, high = (x, high) if math.log1p(-x) + x + stall / gap > 0 else (low, x)
    return low * gap


def plan_cluster(
    gpus: int,
    layout: Layout,
    mtbi_gpu_hours: float = MTBI_GPU_HOURS,
    restart_seconds: float = RESTART_SECONDS,
    save_stall_seconds: float = SAVE_STALL_SECONDS,
) -> ClusterPlan:
    platform = platforms.platform_named(layout.platform or "")
    rack_megawatts = platform.rack_kilowatts / 1000
    in_service = layout.racks * rack_megawatts
    low, high = (share * in_service for share in POWER_SWING)
    gap = mtbi_gpu_hours * HOUR / gpus
    interval = best_interval(gap, save_stall_seconds)
    return ClusterPlan(
        platform=platform.name,
        gpu=platform.gpu,
        gpus=gpus,
        replicas=layout.replicas,
        replica_size=layout.replica_size,
        racks=layout.all_racks,
        racks_in_service=layout.racks,
        reserve_racks=layout.reserve_racks,
        cabinets=layout.all_racks * platform.cabinets,
        buildings=layout.buildings,
        gpus_provisioned=layout.size,
        spare_gpus=layout.racks * layout.rack_size - gpus,
        reserve_gpus=layout.reserve_racks * layout.rack_size,
        idle_share=1 - gpus / layout.size,
        hbm_terabytes=gpus * platform.hbm_gb / 1000,
        power_megawatts=layout.all_racks * rack_megawatts,
        power_in_service_megawatts=in_service,
        job_swing_megawatts=(low, high),
        replica_swing_megawatts=(low / layout.replicas, high / layout.replicas),
        interruptions_per_day=DAY / gap,
        best_checkpoint_seconds=interval,
        restart_goodput=restart_goodput(gap, restart_seconds, interval, save_stall_seconds),
        assumptions=[
            f"A rack is one NVLink domain: a slice of {layout.slice} GPUs and {layout.spares} "
            f"spares, drawing {platform.rack_kilowatts} kW. Network and cooling are not counted.",
            f"A building joins at most {platforms.BUILDING_GPUS:,} GPUs, and no replica leaves it.",
            f"Power swings by {POWER_SWING[0]:.0%} to {POWER_SWING[1]:.0%} in racks that pause.",
            f"Interruptions come at random, one in {mtbi_gpu_hours:,g} active GPU-hours.",
            f"A restart takes {restart_seconds:,g} s, "
            f"and a save stalls the job for {save_stall_seconds:,g} s.",
        ],
    )
