"""A run laid out over a fixed number of columns, so that its size is not the log's."""

import math
from collections import defaultdict
from collections.abc import Iterable
from enum import IntEnum

from paft import events
from paft.goodput.log import precedes_launch
from paft.goodput.replicas import ReplicaState, ReplicaStates
from paft.goodput.summary import Report

COLUMNS = 1024
_MOST_LANES = 512  # beyond that, neighbours share a lane


class Shade(IntEnum):
    """Where two meet in a column the later here is shown, so that no brief fault is hidden."""

    BLANK = 0
    TRAINING = 1
    LOST = 2
    STARTING = 3
    HEALING = 4
    DOWN = 5


_SHADES: dict[ReplicaState, Shade] = {
    "training": Shade.TRAINING,
    "starting": Shade.STARTING,
    "down": Shade.DOWN,
    "ended": Shade.BLANK,
}
_RAISE_TO = [bytes(max(old, shade) for old in range(256)) for shade in Shade]
_LOSE = bytes.maketrans(bytes([Shade.TRAINING]), bytes([Shade.LOST]))


class Timeline:
    def __init__(self, report: Report, log: Iterable[events.Event]) -> None:
        self.seconds = max(report.ended - report.started, 1e-3)
        self.replicas_a_lane = max(math.ceil(report.replicas / _MOST_LANES), 1)
        self.lanes: defaultdict[int, bytearray] = defaultdict(lambda: bytearray(COLUMNS))
        self.steps: dict[int, int] = {}  # by column, the step at its end, where that changed
        self.lowest_step: int | None = None
        self.checkpoints: set[int] = set()  # columns
        self._started = self._now = report.started
        self._roster = ReplicaStates()
        self._since: dict[int, tuple[float, Shade]] = {}
        self._kept = 0  # the work before this column belongs to a launch that was done
        self._outcome: events.Outcome | None = None
        for event in log:
            if event.time > report.ended:
                break  # a live run has gone on since the report
            if not precedes_launch(event):
                self._add(event)
        self._close(report.ended)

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
                self._close(before)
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
        for replica in self._roster.add(event):
            shade = _SHADES[self._roster.replicas[replica].state]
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
        for replica, (since, shade) in self._since.items():
            self._paint(replica, since, self._now, shade)
            self._since[replica] = (self._now, shade)
        for lane in self.lanes.values():
            lane[start:] = lane[start:].translate(_LOSE)

    def _close(self, until: float) -> None:
        for replica, (since, shade) in self._since.items():
            self._paint(replica, since, until, shade)
        self._since.clear()

    def _paint(self, replica: int, since: float, until: float, shade: Shade) -> None:
        lane = self.lanes[replica // self.replicas_a_lane]
        span = slice(self.column(since), self.column(until) + 1)
        lane[span] = lane[span].translate(_RAISE_TO[shade])
