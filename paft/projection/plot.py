"""Goodput against cluster size, for both strategies."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import msgspec

from paft.errors import UserError
from paft.projection.planner import layout_for
from paft.projection.scenario import Scenario, Strategy
from paft.projection.simulator import simulate

SMALLEST, LARGEST = 2**10, 2**20
FORMATS = (".png", ".svg", ".pdf")
_STANDARD_ERROR = 0.005  # finer than a plot can show


class Point(msgspec.Struct, frozen=True):
    strategy: str
    gpus: int
    goodput: float


def scaled(scenario: Scenario) -> Iterator[Scenario]:
    """The scenario at each size, with the same replica size and share of reserve racks."""
    if scenario.trace and not scenario.trace.servers:
        raise UserError("--plot scales the trace to other sizes, so it needs --trace-servers.")
    layout = scenario.layout
    sizes = (2**power for power in range(SMALLEST.bit_length() - 1, LARGEST.bit_length()))
    for replicas in sorted({-(-size // layout.replica_size) for size in sizes} | {layout.replicas}):
        sized = scenario
        if replicas != layout.replicas:
            gpus = replicas * layout.replica_size
            reserve = -(-layout.reserve_racks * replicas // layout.replicas)
            other = layout_for(gpus, replicas=replicas, spares=layout.spares, reserve_racks=reserve)
            sized = replace(scenario, gpus=gpus, layout=other)
        for strategy in Strategy:
            yield replace(sized, strategy=strategy)


def check_drawable(path: Path) -> None:
    """Raise ``UserError`` now for what would stop ``draw`` after the simulations."""
    if path.suffix.lower() not in FORMATS:
        raise UserError(f"--plot {path}: the name must end in one of {', '.join(FORMATS)}.")
    if not path.parent.is_dir():
        raise UserError(f"--plot {path}: there is no folder {path.parent}.")
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise UserError("--plot needs matplotlib: pip install 'paft[plot]'.") from None


def point(scenario: Scenario, seed: int, runs: int | None) -> Point:
    goodput = simulate(scenario, seed, runs, _STANDARD_ERROR).goodput
    return Point(scenario.strategy, scenario.gpus, goodput)


def draw(points: list[Point], scenario: Scenario, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(8, 4.8), dpi=150, layout="constrained")
    axes = figure.subplots()
    for strategy, label, colour, marker in (
        ("paft", "paft", "#0b6fb8", "o"),
        ("restart", "restart from a checkpoint", "#d1600a", "s"),
    ):
        line = [each for each in points if each.strategy == strategy]
        gpus, goodputs = [each.gpus for each in line], [each.goodput for each in line]
        axes.plot(gpus, goodputs, label=label, color=colour, marker=marker, clip_on=False)
    axes.axvline(scenario.gpus, color="0.6", linestyle=":", label=f"{scenario.gpus:,} GPUs")
    axes.set_xscale("log", base=4)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xlabel="Active GPUs", ylabel="Goodput", ylim=(0, 1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.minorticks_off()
    axes.grid(alpha=0.25)
    axes.legend(loc="lower left", frameon=False)
    faults = f"a fault in {scenario.mtbi_gpu_hours:,g} GPU-hours"
    figure.suptitle("Projected goodput against cluster size")
    axes.set_title(
        f"{'faults from a trace' if scenario.trace else faults}; replicas of "
        f"{scenario.layout.replica_size:,} GPUs; restart {scenario.restart_seconds:,.4g} s; "
        f"paft stalls {scenario.stall_seconds:.3g} s a fault",
        fontsize=9,
        pad=14,
        color="0.35",
    )
    figure.savefig(path)
