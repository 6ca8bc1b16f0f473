"""A report on the terminal."""

from collections.abc import Iterator

import rich.table
from rich.console import RenderableType
from rich.text import Text

from paft.goodput.summary import Report
from paft.goodput.views import tables
from paft.text import counted, duration

_MOST_ROWS = 30


def draw_report(report: Report) -> Iterator[RenderableType]:
    """Every cell is a ``Text``, so that rich reads no markup in what workers wrote."""
    yield Text(f"goodput {report.goodput:.1%} over {duration(report.wall_seconds)}", "bold")
    yield Text(tables.headline(report))
    yield from _draw(tables.parts_table(report))
    yield Text()
    if not report.causes:
        yield Text("no interruptions", "bold")
        return
    count = counted(report.interruption_count, "interruption")
    yield Text(f"{count}; MTBI {tables.mtbi(report)} slot-hours", "bold")
    if len(report.causes) > 1:
        yield from _draw(tables.causes_table(report))
    yield from _draw(tables.interruptions_table(report, _MOST_ROWS))


def _draw(table: tables.Table) -> Iterator[RenderableType]:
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
