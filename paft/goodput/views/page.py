"""A report as one page that needs no script and fetches nothing."""

import shlex
import time
from collections.abc import Sequence
from html import escape
from importlib.resources import files

from paft.control.store.interface import Store
from paft.goodput.summary import PART_NAMES, RunReport
from paft.goodput.views import tables
from paft.goodput.views.timeline import Timeline, draw_timeline
from paft.text import duration, printable

_MOST_ROWS = 200


def draw_page(report: RunReport, store: Store, name: str) -> str:
    name = escape(printable(name))
    started = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(report.started))
    interruptions = "<p>None.</p>"
    if report.causes:
        interruptions = _table(tables.interruptions_table(report, _MOST_ROWS, logs=True))
    buildings = ""
    if report.buildings:
        buildings = f"<section><h2>Buildings</h2>{_table(tables.buildings_table(report))}</section>"
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>paft report: {name}</title>
<style>{files(__package__).joinpath("page.css").read_text("utf-8")}</style>
</head>
<body>
<header>
<h1>{name}</h1>
<p><code>{escape(printable(shlex.join(report.command)))}</code></p>
<p>Started {started}; {escape(tables.headline(report))}</p>
</header>
{_figures(report)}
<section><h2>Timeline</h2>
<div class="wide">{draw_timeline(report, Timeline(report, store.tail().read()))}</div>
</section>
<div class="pair">
<section><h2>Where the time went</h2>{_parts(report)}</section>
<section><h2>Mean costs</h2>{_table(tables.costs_table(report))}
{f"<h2>Causes</h2>{_table(tables.causes_table(report))}" if report.causes else ""}</section>
</div>
{buildings}<section><h2>Interruptions</h2>{interruptions}</section>
</body>
</html>
"""


def _figures(report: RunReport) -> str:
    figures = {
        "goodput": f"{report.goodput:.1%}",
        "wall time": duration(report.wall_seconds),
        "interruptions": f"{report.interruption_count:,}",
        "MTBI, slot-hours": tables.mtbi(report) or "-",
        "steps lost": f"{report.lost_steps:,}",
    }
    tiles = "".join(
        f"<div><dt>{name}</dt><dd>{value}</dd></div>" for name, value in figures.items()
    )
    return f'<dl class="figures">{tiles}</dl>'


def _parts(report: RunReport) -> str:
    shown = tables.shown_parts(report)
    bar = "".join(
        f'<i class="{part}" style="flex: {report.parts[part] / report.wall_seconds:.5f}" '
        f'title="{PART_NAMES[part]}"></i>'
        for part in shown
        if report.parts[part]
    )
    keys = [f'<i class="key {part}"></i>' for part in shown]
    if report.generating_seconds:
        keys.insert(1, '<i class="key"></i>')
    table = _table(tables.parts_table(report), keys)
    return f'<div class="bar">{bar}</div><div class="summed">{table}</div>'


def _table(table: tables.Table, keys: Sequence[str] = ()) -> str:
    """``keys`` is markup of our own, to go in front of the first rows."""

    def row(tag: str, cells: tuple[str, ...], key: str = "") -> str:
        kinds = [' class="prose"' if at in table.prose else "" for at in range(len(cells))]
        texts = [key + escape(cells[0]), *map(escape, cells[1:])]
        joined = "".join(f"<{tag}{k}>{text}</{tag}>" for k, text in zip(kinds, texts, strict=True))
        return f"<tr>{joined}</tr>"

    body = "\n".join(
        row("td", cells, keys[i] if i < len(keys) else "") for i, cells in enumerate(table.rows)
    )
    note = f"<p>{escape(table.note)}</p>" if table.note else ""
    head = row("th", table.headings)
    return (
        f'<div class="wide"><table><thead>{head}</thead><tbody>{body}</tbody></table></div>{note}'
    )
