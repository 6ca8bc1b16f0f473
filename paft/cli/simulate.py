"""``paft simulate``: projects a job's goodput on a fleet that fails."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from paft.cli.numbers import (
    count,
    hours,
    number,
    positive_count,
    positive_days,
    positive_hours,
    seconds,
)
from paft.cli.options import AsJson, PlatformName, Replicas, ReserveRacks, Spares
from paft.cli.terminal import print_assumptions, print_json, refusing, tell
from paft.errors import UserError
from paft.fleet.topology.platforms import SPARES
from paft.projection import planner, scenario
from paft.projection.scenario import Strategy
from paft.text import counted

if TYPE_CHECKING:
    from paft.projection.plot import Point
    from paft.projection.simulator import Projection


def simulate(
    gpus: Annotated[
        int | None,
        number(positive_count, "N", "GPUs that the job trains on.", "a trace's, else required"),
    ] = None,
    strategy: Annotated[
        Strategy,
        typer.Option(case_sensitive=False, help="Restart the whole job, or only the replica hit."),
    ] = Strategy.paft,
    days: Annotated[
        float | None, number(positive_days, "D", "How long the job runs.", "30, or a trace's")
    ] = None,
    seed: Annotated[int, number(count, "S", "Seed of the random faults.")] = 0,
    runs: Annotated[
        int | None, number(positive_count, "N", "Simulations to average.", "until it is precise")
    ] = None,
    mtbi_gpu_hours: Annotated[
        float | None,
        number(positive_hours, "H", "GPU-hours between interruptions.", planner.MTBI_GPU_HOURS),
    ] = None,
    evenly_spaced: Annotated[
        bool, typer.Option("--evenly-spaced", help="Space faults evenly, not at random.")
    ] = False,
    repair_hours: Annotated[
        float | None, number(hours, "H", "Until a failed slot is a spare again.", 0)
    ] = None,
    rack_mtbi_hours: Annotated[
        float | None, number(positive_hours, "H", "Rack-hours between racks' failures.", "never")
    ] = None,
    rack_repair_hours: Annotated[float, number(hours, "H", "Until a failed rack is back.")] = 24,
    restart_seconds: Annotated[
        float | None,
        number(seconds, "R", "To restart the job, or a replica.", planner.RESTART_SECONDS),
    ] = None,
    stall_seconds: Annotated[
        float | None,
        number(seconds, "S", "How long a fault stalls paft's survivors.", scenario.STALL_SECONDS),
    ] = None,
    checkpoint_seconds: Annotated[
        float | None,
        number(seconds, "T", "Training between checkpoints.", "the best; an hour or more for paft"),
    ] = None,
    save_stall_seconds: Annotated[
        float | None,
        number(seconds, "C", "How long a checkpoint stalls the job.", planner.SAVE_STALL_SECONDS),
    ] = None,
    costs_from: Annotated[
        Path | None,
        typer.Option(metavar="RUN_DIR", help="Take the costs that are not given from this run."),
    ] = None,
    platform: PlatformName = "clemente",
    replicas: Replicas = None,
    spares: Spares = SPARES,
    reserve_racks: ReserveRacks = None,
    trace: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Replay this JSON trace of faults.")
    ] = None,
    trace_servers: Annotated[
        int | None,
        number(positive_count, "N", "Servers that the trace watched, to scale it to the fleet."),
    ] = None,
    gpus_per_server: Annotated[int, number(positive_count, "N", "In the trace.")] = 8,
    plot: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Plot both strategies by cluster size: PNG, SVG or PDF."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Project a job's goodput on a failing cluster, with paft or with restarts."""
    from paft.projection import simulator
    from paft.projection.trace import read_trace

    rates = {"mtbi_gpu_hours": mtbi_gpu_hours, "repair_hours": repair_hours}
    settings = _given(
        **rates,
        days=days,
        restart_seconds=restart_seconds,
        stall_seconds=stall_seconds,
        save_stall_seconds=save_stall_seconds,
    )
    if trace:
        if clash := _given(**rates, evenly_spaced=evenly_spaced or None):
            raise UserError(f"--trace sets the faults and repairs; drop {_flags(clash)}.")
        faults = settings["trace"] = read_trace(trace, trace_servers, gpus_per_server)
        settings.setdefault("days", faults.seconds / planner.DAY)
        gpus = gpus or (faults.servers or faults.seen) * gpus_per_server
    elif trace_servers:
        raise UserError("--trace-servers needs --trace.")
    if not gpus:
        raise UserError("give the size of the job, such as --gpus 32768.")
    measured = _measured(costs_from, settings) if costs_from else {}
    job = scenario.Scenario(
        gpus,
        planner.layout_for(
            gpus, platform, replicas=replicas, spares=spares, reserve_racks=reserve_racks
        ),
        strategy,
        evenly_spaced=evenly_spaced,
        rack_mtbi_hours=rack_mtbi_hours,
        rack_repair_hours=rack_repair_hours,
        checkpoint_seconds=checkpoint_seconds,
        **settings | measured,
    )
    points = _plot(job, plot, seed, runs) if plot else []
    projection = simulator.simulate(job, seed, runs)
    if measured:
        projection.assumptions.append(
            f"The run in {costs_from} gave {_flags(measured)}. They are taken to hold at this size."
        )
    if as_json:
        print_json(msgspec.structs.asdict(projection) | ({"by_size": points} if plot else {}))
    else:
        _show(projection)


def _given(**values: object) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _flags(values: dict[str, Any]) -> str:
    return ", ".join(f"--{name.replace('_', '-')}" for name in values)


def _measured(run_dir: Path, given: dict[str, Any]) -> dict[str, Any]:
    """The costs that a real run paid, where none is given."""
    from paft.goodput.accounting import account

    try:
        costs = account(run_dir).costs
    except (UserError, OSError) as error:
        raise UserError(f"--costs-from: {error}") from None
    paid = _given(
        stall_seconds=costs.stall_seconds,
        restart_seconds=costs.rejoin_seconds or costs.rollback_seconds,
        save_stall_seconds=costs.checkpoint_stall_seconds,
    )
    if not paid:
        raise UserError(
            f"--costs-from: the run in {run_dir} had no fault and no checkpoint to measure; "
            "make one with `paft run --inject kill:step=20 ...`."
        )
    return {name: cost for name, cost in paid.items() if name not in given}


def _plot(job: scenario.Scenario, path: Path, seed: int, runs: int | None) -> "list[Point]":
    from rich.console import Console
    from rich.progress import track

    from paft.projection import plot

    plot.check_drawable(path)
    console = Console(stderr=True)
    sizes = track(
        list(plot.scaled(job)),
        "Simulating",
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
    points = [plot.point(sized, seed, runs) for sized in sizes]
    with refusing(OSError):
        plot.draw(points, job, path)
    tell(f"wrote {path}")
    return points


def _show(projection: "Projection") -> None:
    error = projection.standard_error
    spread = "" if error is None else f", standard error {error * 100:.2f} points"
    typer.echo(
        f"Projected goodput: {projection.goodput:.1%} with strategy {projection.strategy} on "
        f"{counted(projection.gpus, 'GPU')}\n"
        f"({counted(projection.runs, 'run')} of {projection.days:,.4g} days{spread})\n"
    )
    for part, share in projection.shares.items():
        typer.echo(f"  {part.replace('_', ' '):<20}{share:>7.1%}")
    typer.echo(
        f"\nIn a run: {projection.faults:,.1f} faults, {projection.interruptions:,.1f} "
        f"interruptions and {projection.rollbacks:,.1f} rollbacks."
    )
    if projection.closed_form is not None:
        typer.echo(f"The closed form, in which spares never run out: {projection.closed_form:.1%}.")
    print_assumptions(projection.assumptions)
