"""Prints measured values with their spread, beside their targets."""

import math
import os
import statistics
from collections.abc import Sequence
from pathlib import Path

TABLE = "BENCH_TABLE"  # names a file that collects the rows with targets, from every process


def spread(values: Sequence[float]) -> str:
    middle, least, most = (float(f"{pick(values):.3g}") for pick in (statistics.median, min, max))
    return f"{middle:g} ({least:g} to {most:g})" if len(values) > 1 else f"{middle:g}"


def row(
    name: str,
    values: Sequence[float],
    most: float | None = None,
    least: float = 0,
    error: float | None = None,
) -> None:
    """`error` is the standard error of a single value."""
    target, shown = "", spread(values) if error is None else f"{values[0]:.3f} ± {error:.3f}"
    if most is not None or least:
        highest = math.inf if most is None else most
        met = (least or -math.inf) <= statistics.median(values) <= highest
        bound = f"at most {most:.3g}" if most is not None else f"at least {least:.3g}"
        target = f"{bound}: {'met' if met else 'MISSED'}"
    print(line := f"  {name:<60}{shown:<28}{target}".rstrip(), flush=True)
    if target:
        collect(line)


def collect(line: str) -> None:
    if TABLE in os.environ:
        with Path(os.environ[TABLE]).open("a") as table:
            print(line, file=table)


def paired(ours: Sequence[float], theirs: Sequence[float]) -> list[float]:
    """For values that were taken in turns."""
    return [a / b for a, b in zip(ours, theirs, strict=True)]


def ratio_of_totals(ours: Sequence[float], theirs: Sequence[float]) -> tuple[float, float]:
    """With its standard error. Totals count what happens only in some turns."""
    error = statistics.stdev(paired(ours, theirs)) / math.sqrt(len(ours))
    return sum(ours) / sum(theirs), error


def over_median(ours: Sequence[float], theirs: Sequence[float]) -> list[float]:
    return [value / statistics.median(theirs) for value in ours]
