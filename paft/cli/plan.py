"""``paft plan``: the racks, power and interruptions of a job of some size."""

from typing import Annotated

import typer

from paft.cli.numbers import number, positive_count, positive_hours, seconds
from paft.cli.options import AsJson, PlatformName, Replicas, ReserveRacks, Spares
from paft.cli.terminal import print_assumptions, print_json
from paft.fleet.topology.platforms import SPARES
from paft.projection import planner
from paft.text import counted, duration


def plan(
    gpus: Annotated[int, number(positive_count, "N", "GPUs that the job trains on.")],
    platform: PlatformName = "clemente",
    replicas: Replicas = None,
    spares: Spares = SPARES,
    reserve_racks: ReserveRacks = None,
    mtbi_gpu_hours: Annotated[
        float, number(positive_hours, "H", "GPU-hours between interruptions.")
    ] = planner.MTBI_GPU_HOURS,
    restart_seconds: Annotated[
        float, number(seconds, "R", "How long the job takes to restart.")
    ] = planner.RESTART_SECONDS,
    save_stall_seconds: Annotated[
        float, number(seconds, "C", "How long a checkpoint stalls it.")
    ] = planner.SAVE_STALL_SECONDS,
    as_json: AsJson = False,
) -> None:
    """Size a cluster for a job: racks, power, interruptions and the checkpoint interval."""
    layout = planner.layout_for(
        gpus, platform, replicas=replicas, spares=spares, reserve_racks=reserve_racks
    )
    cluster = planner.plan_cluster(
        gpus, layout, mtbi_gpu_hours, restart_seconds, save_stall_seconds
    )
    if as_json:
        print_json(cluster)
        return
    typer.echo(f"{counted(gpus, 'active GPU')} on {cluster.platform} ({cluster.gpu})\n")
    for name, value in _rows(cluster).items():
        typer.echo(f"  {name:<26}{value}")
    print_assumptions(cluster.assumptions)


def _rows(cluster: planner.ClusterPlan) -> dict[str, str]:
    racks = (
        f"{cluster.racks:,} ({cluster.racks_in_service:,} in service, "
        f"{cluster.reserve_racks:,} in reserve)"
    )
    if cluster.cabinets != cluster.racks:
        racks += f", which fill {cluster.cabinets:,} cabinets"
    in_service = _power(cluster.power_in_service_megawatts)
    gap = duration(planner.DAY / cluster.interruptions_per_day)
    return {
        "Racks": racks,
        "GPUs provisioned": f"{cluster.gpus_provisioned:,} ({cluster.idle_share:.1%} idle)",
        "Spare GPUs": f"{cluster.spare_gpus:,}, and {cluster.reserve_gpus:,} in reserve racks",
        "Buildings": f"{cluster.buildings:,}",
        "Replicas": f"{cluster.replicas:,} of {counted(cluster.replica_size, 'GPU')}",
        "Memory of active GPUs": f"{cluster.hbm_terabytes:,.1f} TB",
        "Power": f"{_power(cluster.power_megawatts)} ({in_service} in service)",
        "Swing, whole job pauses": " to ".join(map(_power, cluster.job_swing_megawatts)),
        "Swing, a replica pauses": " to ".join(map(_power, cluster.replica_swing_megawatts)),
        "Interruptions a day": f"{cluster.interruptions_per_day:,.2f} (one every {gap})",
        "Best checkpoint interval": duration(cluster.best_checkpoint_seconds),
        "Goodput with restarts": f"{cluster.restart_goodput:.1%} (paft simulate projects paft's)",
    }


def _power(megawatts: float) -> str:
    return f"{megawatts:,.1f} MW" if megawatts >= 1 else f"{megawatts * 1000:.1f} kW"
