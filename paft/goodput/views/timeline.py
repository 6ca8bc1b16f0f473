"""A run as an SVG picture, over a fixed number of columns, so that its size is not the log's."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from enum import IntEnum
from html import escape

from paft import events
from paft.goodput.log import ReplicaStates, precedes_launch
from paft.goodput.summary import RunReport
from paft.text import duration, printable

COLUMNS = 1024
_MOST_LANES = 512  # beyond that, neighbours share a lane
_LEFT, _RIGHT, _TOP = 96, 24, 44
_CURVE = 130  # the height of the curve of steps
_MOST_RUNS = 12_000  # of one shade in one lane; beyond that, columns are merged
_MARK_COLUMNS = 4  # of the interruptions in so many columns, the costliest gets a mark
_RUN = re.compile(rb"([^\0])\1*", re.DOTALL)


class Shade(IntEnum):
    """Where two meet in a column the later here is shown, so that no brief fault is hidden."""

    BLANK = 0
    TRAINING = 1
    LOST = 2
    STARTING = 3
    HEALING = 4
    DOWN = 5


_RAISE_TO = [bytes(max(old, shade) for old in range(256)) for shade in Shade]
_LOSE = bytes.maketrans(bytes([Shade.TRAINING]), bytes([Shade.LOST]))
_SHADES = {
    Shade.TRAINING: ("training", "#4c9f8b"),
    Shade.STARTING: ("starting", "#f0b84a"),
    Shade.HEALING: ("healing", "#7d66d9"),
    Shade.DOWN: ("down", "#d6392f"),
    Shade.LOST: ("lost work", "#b3bac2"),
}
_STYLE = """
.timeline { --paper: #fff; --ink: #1c232b; --faint: #5f6b78; --rule: #e1e5ea; }
@media (prefers-color-scheme: dark) {
  .timeline { --paper: #1b2027; --ink: #e6eaef; --faint: #97a3b1; --rule: #323a45; }
}
.timeline .paper { fill: var(--paper); }
.timeline text { font: 13px system-ui, sans-serif; fill: var(--faint); }
.timeline .rule { stroke: var(--rule); }
.timeline .curve { stroke: var(--ink); stroke-width: 1.5; fill: none; stroke-linejoin: round; }
.timeline .saved { stroke: #2f7fd6; stroke-width: 2; }
.timeline .loss { fill: #d6392f; }
"""


class Timeline:
    def __init__(self, report: RunReport, log: Iterable[events.Event]) -> None:
        self.seconds = max(report.ended - report.started, 1e-3)
        self.replicas_a_lane = max(math.ceil(report.replicas / _MOST_LANES), 1)
        self.lanes: defaultdict[int, bytearray] = defaultdict(lambda: bytearray(COLUMNS))
        self.steps: dict[int, int] = {}  # by column, the step at its end, where that changed
        self.lowest_step: int | None = None
        self.checkpoints: set[int] = set()  # columns
        self._started = self._now = report.started
        self._states = ReplicaStates()
        self._since: dict[int, tuple[float, Shade]] = {}
        self._kept = 0  # the work before this column belongs to a launch that was done
        self._outcome: events.Outcome | None = None
        for event in log:
            if event.time > report.ended:
                break  # a live run has gone on since the report
            if not precedes_launch(event):
                self._add(event)
        self._paint_all(report.ended)

    def column(self, time: float) -> int:
        return min(max(int((time - self._started) / self.seconds * COLUMNS), 0), COLUMNS - 1)

    def _add(self, event: events.Event) -> None:
        before = self._now
        self._now = now = max(before, event.time)
        match event:
            case events.Committed():
                self.steps[self.column(now)] = event.step
                return
            case events.RunStarted():
                self._paint_all(before)
                self._since.clear()
                if self._outcome == "done":
                    self._kept = self.column(now)
                self._outcome = None
            case events.Began():
                if self.lowest_step is None or event.step < self.lowest_step:
                    self.lowest_step = event.step
                self._undo(event.step)
                self.steps[self.column(now)] = event.step
            case events.Healed():
                self._paint(event.replica, now - event.seconds, now, Shade.HEALING)
            case events.ReplicaLost():
                self._paint(event.replica, now - event.cause.unnoticed, now, Shade.DOWN)
            case events.Saving(kind="durable"):
                self.checkpoints.add(self.column(now))
            case events.Finished():
                self._outcome = event.outcome
        for replica in self._states.add(event):
            state = self._states.replicas[replica].state
            shade = Shade.BLANK if state == "ended" else Shade[state.upper()]
            if isinstance(event, events.RunStarted):
                shade = Shade.STARTING  # not down: the launcher is still warming up
            if replica in self._since:
                since, old = self._since[replica]
                self._paint(replica, since, now, old)
            self._since[replica] = (now, shade)

    def _undo(self, step: int) -> None:
        """Shade the training since that step's commit as lost."""
        if next(reversed(self.steps.values()), 0) <= step:
            return
        reached = (column for column in reversed(self.steps) if self.steps[column] <= step)
        start = max(next(reached, -1) + 1, self._kept)
        self._paint_all(self._now)
        for lane in self.lanes.values():
            lane[start:] = lane[start:].translate(_LOSE)

    def _paint_all(self, until: float) -> None:
        for replica, (since, shade) in self._since.items():
            self._paint(replica, since, until, shade)
            self._since[replica] = (until, shade)

    def _paint(self, replica: int, since: float, until: float, shade: Shade) -> None:
        lane = self.lanes[replica // self.replicas_a_lane]
        span = slice(self.column(since), self.column(until) + 1)
        lane[span] = lane[span].translate(_RAISE_TO[shade])


def draw_timeline(report: RunReport, timeline: Timeline) -> str:
    lanes = max(timeline.lanes, default=0) + 1
    pitch = max(min(30, 640 // lanes), 1)
    lanes_top = _TOP + _CURVE + 34
    bottom = lanes_top + lanes * pitch
    width, height = _LEFT + COLUMNS + _RIGHT, bottom + 34
    return "\n".join(
        [
            f'<svg class="timeline" xmlns="http://www.w3.org/2000/svg" role="img" '
            f'viewBox="0 0 {width} {height}" aria-label="Steps and replicas over time">',
            f'<style>{_STYLE}</style><rect class="paper" width="{width}" height="{height}"/>',
            f'<g transform="translate({_LEFT} 0)">',
            *_legend(),
            *_time_axis(timeline.seconds, bottom),
            *_curve(timeline),
            *_lanes(timeline, lanes_top, pitch),
            *_marks(report, timeline, lanes_top - 4),
            "</g></svg>",
        ]
    )


def _label(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{text}</text>'


def _legend() -> Iterator[str]:
    keys = [(n, f'<path d="M0 0h12v12h-12z" fill="{colour}"/>') for n, colour in _SHADES.values()]
    keys.append(("interruption", '<path class="loss" d="M6 11l-5 -10h10z"/>'))
    keys.append(("checkpoint", '<path class="saved" d="M6 0v12"/>'))
    x = 0
    for name, key in keys:
        yield f'<g transform="translate({x} 12)">{key}{_label(18, 11, name)}</g>'
        x += 44 + 7 * len(name)


def _time_axis(seconds: float, bottom: int) -> Iterator[str]:
    units = ((86400, "d"), (3600, "h"), (60, "min"))
    size, unit = next(((n, unit) for n, unit in units if seconds >= 4 * n), (1, "s"))
    span = seconds / size
    decade = 10 ** math.floor(math.log10(span / 10))
    gap = next(decade * n for n in (1, 2, 5, 10) if span / (decade * n) <= 12)
    for tick in range(int(span / gap) + 1):
        x = tick * gap / span * COLUMNS
        yield f'<path class="rule" d="M{x:.0f} {_TOP}V{bottom + 4}"/>'
        yield _label(x, bottom + 20, f"{tick * gap:g} {unit}", "middle")


def _curve(timeline: Timeline) -> Iterator[str]:
    base = _TOP + _CURVE
    low, high = timeline.lowest_step or 0, max(timeline.steps.values(), default=0)
    yield f'<path class="rule" d="M0 {base}h{COLUMNS}M0 {_TOP}h{COLUMNS}"/>'
    yield _label(-8, base + 4, f"step {low:,}", "end")
    yield _label(-8, _TOP + 4, f"{max(high, low + 1):,}", "end")
    if timeline.steps:
        scale = _CURVE / max(high - low, 1)
        points = [(x, base - (step - low) * scale) for x, step in timeline.steps.items()]
        stairs = "".join(f"H{x}V{y:.1f}" for x, y in points[1:])
        yield f'<path class="curve" d="M{points[0][0]} {points[0][1]:.1f}{stairs}H{COLUMNS}"/>'
    ticks = "".join(f"M{x} {base + 1}v9" for x in sorted(timeline.checkpoints))
    yield f'<path class="saved" d="{ticks}"/>'


def _lanes(timeline: Timeline, top: int, pitch: int) -> Iterator[str]:
    lanes = {number: bytes(lane) for number, lane in sorted(timeline.lanes.items())}
    wide = 1
    while wide < COLUMNS and sum(len(_RUN.findall(lane)) for lane in lanes.values()) > _MOST_RUNS:
        lanes = {n: bytes(map(max, lane[::2], lane[1::2])) for n, lane in lanes.items()}
        wide *= 2
    strokes: dict[int, list[str]] = {shade: [] for shade in _SHADES}
    label_every = 1 << math.ceil(math.log2(max(24 / pitch, 1)))
    for number, lane in lanes.items():
        y = top + (number + 0.5) * pitch
        if number % label_every == 0:
            yield _label(-8, y + 4, f"replica {number * timeline.replicas_a_lane}", "end")
        for run in _RUN.finditer(lane):
            strokes[run[1][0]].append(f"M{run.start() * wide} {y:g}h{len(run[0]) * wide}")
    for shade, (name, colour) in sorted(_SHADES.items()):
        pen = f'stroke-width="{pitch - pitch // 5}"'
        if pitch < 3 and shade == Shade.TRAINING:
            pen += ' opacity="0.45"'
        elif pitch < 3 and shade != Shade.LOST:
            pen = 'stroke-width="3" stroke-linecap="square"'  # or a fault would be a mere speck
        yield (
            f'<path d="{"".join(strokes[shade])}" stroke="{colour}" {pen} '
            f'shape-rendering="crispEdges"><title>{name}</title></path>'
        )


def _marks(report: RunReport, timeline: Timeline, y: int) -> Iterator[str]:
    by_cost = sorted(report.interruptions, key=lambda loss: loss.cost_seconds)
    placed = [(timeline.column(report.started + loss.at_seconds), loss) for loss in by_cost]
    for x, loss in {x // _MARK_COLUMNS: (x, loss) for x, loss in placed}.values():
        who = "" if loss.replica is None else f"replica {loss.replica}: "
        tip = f"step {loss.step}: {who}{loss.text[:200]}; cost {duration(loss.cost_seconds)}"
        title = f"<title>{escape(printable(tip))}</title>"
        yield f'<path class="loss" d="M{x} {y}l-5 -10h10z">{title}</path>'
