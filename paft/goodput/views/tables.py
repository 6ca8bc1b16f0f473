"""A report as tables of text, and those on the terminal. The page shows them too."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import rich.table
from rich.console import RenderableType
from rich.filesize import decimal
from rich.text import Text

from paft.goodput.summary import PART_NAMES, Interruption, Part, RunReport
from paft.power.ceiling import name_watts
from paft.text import counted, duration, name_replicas, printable, shortened

_FEW_STEPS = 5
_MOST_ROWS = 30  # of interruptions, on the terminal
_LONGEST_TEXT = 200  # characters
_ONLY_IF_ANY: tuple[Part, ...] = (
    "waiting",
    "redone",
    "audit",
    "capped",
    "between_launches",
    "under_way",
)
_UNDOING = ("miscomputed", "asked")  # causes that undo steps by themselves, and not with others


@dataclass(frozen=True)
class Table:
    headings: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]
    prose: tuple[int, ...]  # the columns that are not numbers
    note: str = ""


def headline(report: RunReport) -> str:
    launches = f", in {report.launches} launches" if report.launches > 1 else ""
    replicas = name_replicas(report.replicas, report.replica_size)
    ceiling = report.power_ceiling_watts
    capped = "" if ceiling is None else f", under a ceiling of {name_watts(ceiling)}"
    return f"{report.state}, at step {report.step:,}, with {replicas}{capped}{launches}"


def mtbi(report: RunReport) -> str | None:
    if (hours := report.mtbi_slot_hours) is None:
        return None
    return f"{hours:,.0f}" if hours >= 100 else f"{hours:.3g}"


def shown_parts(report: RunReport) -> list[Part]:
    return [part for part, seconds in report.parts.items() if seconds or part not in _ONLY_IF_ANY]


def parts_table(report: RunReport) -> Table:
    timed = [(PART_NAMES[part], report.parts[part]) for part in shown_parts(report)]
    if report.generating_seconds:
        timed.insert(1, ("  of which generating", report.generating_seconds))
    rows = [
        (name, duration(seconds), f"{seconds / (report.wall_seconds or 1):.1%}")
        for name, seconds in [*timed, ("wall time", report.wall_seconds)]
    ]
    note = ""
    if report.undisturbed_steps < min(_FEW_STEPS, report.commits - 1):
        steps = counted(report.undisturbed_steps, "undisturbed step")
        note = f"With {steps} to measure by, this split is rough."
    return Table(("part", "time", "share"), rows, (0,), note)


def costs_table(report: RunReport) -> Table:
    costs = report.costs
    means = {
        "an undisturbed step": costs.step_seconds,
        "the stall of a retried step": costs.stall_seconds,
        "until a lost replica is back": costs.rejoin_seconds,
        "a rollback, without lost work": costs.rollback_seconds,
        "the stall of a checkpoint": costs.checkpoint_stall_seconds,
    }
    rows = [
        (name, "-" if seconds is None else duration(seconds)) for name, seconds in means.items()
    ]
    return Table(("of", "time"), rows, (0,))


def causes_table(report: RunReport) -> Table:
    totals = sorted(report.causes.items(), key=lambda item: -item[1].cost_seconds)
    rows = [(cause, f"{total.count:,}", duration(total.cost_seconds)) for cause, total in totals]
    return Table(("cause", "interruptions", "cost"), rows, (0,))


def buildings_table(report: RunReport) -> Table:
    rows = [
        (printable(name), f"{total.replicas:,}", f"{total.interruptions:,}")
        for name, total in report.buildings.items()
    ]
    each = decimal(report.crossed_bytes // max(report.commits, 1))
    note = f"{decimal(report.crossed_bytes)} crossed between buildings, {each} a step."
    return Table(("building", "replicas", "interruptions"), rows, (0,), note)


def interruptions_table(report: RunReport, most: int, *, logs: bool = False) -> Table:
    """Without ``logs`` it is narrow enough for a terminal, and names only the last of those."""
    shown = report.interruptions[-most:]
    rows = [_row(loss) + (printable(loss.log or "-"),) * logs for loss in shown]
    note = ""
    if report.interruption_count > len(rows):
        note = f"The last {len(rows)} of {report.interruption_count:,}; --json lists more."
    if not logs and (last := next((loss.log for loss in reversed(shown) if loss.log), None)):
        note = f"{note} The last lost worker's output is in {printable(last)}.".strip()
    headings = "at", "step", "replica", "slot", "cost", "back in", "cause", *("output",) * logs
    return Table(headings, rows, (3, 6, 7), note)


def _row(loss: Interruption) -> tuple[str, ...]:
    text = shortened(loss.text, _LONGEST_TEXT)
    notes = ["injected"] if loss.injected else []
    if loss.rolled_back:
        notes.append("rollback")
        if loss.cause in _UNDOING:
            notes.append(f"{counted(loss.lost_steps, 'step')} lost")
    return (
        duration(loss.at_seconds),
        f"{loss.step:,}",
        "all" if loss.replica is None else str(loss.replica),
        printable(loss.slot or "-"),
        duration(loss.cost_seconds),
        "-" if loss.rejoin_seconds is None else duration(loss.rejoin_seconds),
        printable(f"{loss.cause}: {text}") + (f" ({', '.join(notes)})" if notes else ""),
    )


def draw_report(report: RunReport) -> Iterator[RenderableType]:
    """Every cell is a ``Text``, so that rich reads no markup in what workers wrote."""
    yield Text(f"goodput {report.goodput:.1%} over {duration(report.wall_seconds)}", "bold")
    yield Text(headline(report))
    yield from _draw(parts_table(report))
    if report.buildings:
        yield from _draw(buildings_table(report))
    yield Text()
    if not report.causes:
        yield Text("no interruptions", "bold")
        return
    count = counted(report.interruption_count, "interruption")
    yield Text(f"{count}; MTBI {mtbi(report)} slot-hours", "bold")
    if len(report.causes) > 1:
        yield from _draw(causes_table(report))
    yield from _draw(interruptions_table(report, _MOST_ROWS))


def _draw(table: Table) -> Iterator[RenderableType]:
    drawn = rich.table.Table(box=None, pad_edge=False, header_style="dim")
    for column, heading in enumerate(table.headings):
        last = column == len(table.headings) - 1
        prose = column in table.prose
        drawn.add_column(
            heading, justify="left" if prose else "right", no_wrap=not last, overflow="fold"
        )
    for row in table.rows:
        drawn.add_row(*map(Text, row))
    yield Text()
    yield drawn
    if table.note:
        yield Text(table.note, "dim")
