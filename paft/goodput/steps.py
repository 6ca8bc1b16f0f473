"""The time of steps: what a disturbed one should have taken, and what a rollback undoes."""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from statistics import fmean

from paft import events
from paft.goodput.summary import Part

_NEIGHBOURS = 16  # undisturbed steps on each side
_MOST_HELD = 2000  # events
_EXACT = 2048  # the newest steps; about as many older ones are kept to interpolate between

# An event and, if it commits a disturbed step, the seconds that the step should have taken.
Paced = tuple[events.Event, float | None]


def overheads(step: events.Committed) -> dict[Part, float]:
    """Return the seconds of a step that the replicas reported as not spent on training."""
    return {
        "checkpoint": step.stall,
        "audit": step.audit,
        "capped": step.capped,
        "waiting": step.waiting,
        "redone": step.redone,
        "short_handed": step.absent,
    }


class StepPace:
    """Step times drift, so a disturbed step is measured by the undisturbed ones on both sides. To
    see those that follow, it and the events behind it are held back for a while."""

    def __init__(self) -> None:
        # Each with the count of undisturbed steps before it, if it is a disturbed step.
        self._held: deque[tuple[events.Event, int | None]] = deque()
        self._launch: tuple[list[str], int, int] | None = None
        self._replicas = self._step = 0
        self._troubled = False  # the step under way
        self._undisturbed = 0
        self._since_undisturbed = 0  # steps
        # All three are seconds a microbatch.
        self._full: deque[float] = deque(maxlen=2 * _NEIGHBOURS)
        self._scaled: deque[float] = deque(maxlen=2 * _NEIGHBOURS)  # from short-handed steps
        self._fastest = math.inf

    def push(self, event: events.Event) -> Iterator[Paced]:
        """Take an event, and give back in order those that need wait no longer."""
        mark = None
        if isinstance(event, events.Committed):
            if event.step == self._step:
                return  # a restarted coordinator settled a step that was logged already
            self._step = event.step
            mark = None if self._measure(event) else self._undisturbed
        elif isinstance(event, events.Began):
            self._step, self._troubled = event.step, True
        elif isinstance(event, events.RunStarted):
            yield from self.flush()
            self._relaunch(event)
        elif _troubles(event):
            self._troubled = True
        self._held.append((event, mark))
        while self._held:
            mark = self._held[0][1]
            waits = mark is not None and self._undisturbed < mark + _NEIGHBOURS
            if waits and len(self._held) <= _MOST_HELD:
                break
            yield self._release()

    def flush(self) -> Iterator[Paced]:
        while self._held:
            yield self._release()

    def _relaunch(self, event: events.RunStarted) -> None:
        launch = (event.command, event.replicas, event.replica_size)
        if launch != self._launch:
            self._full.clear()
            self._scaled.clear()
            self._fastest = math.inf
        self._launch, self._replicas = launch, event.replicas

    def _measure(self, step: events.Committed) -> bool:
        """Learn from the step, and say whether it was undisturbed."""
        troubled = self._troubled or step.retries or step.joiners
        self._troubled = False
        # Items differ in length, so their time is measured, and only the rest is estimated.
        rest = step.seconds - step.generating - sum(overheads(step).values())
        each = max(rest, 0.0) / max(step.microbatches, 1)
        if not troubled and step.replicas >= self._replicas:
            self._full.append(each)
            self._undisturbed += 1
            self._since_undisturbed = 0
            return True
        self._since_undisturbed += 1
        self._fastest = min(self._fastest, each)
        if not troubled:
            self._scaled.append(each * step.replicas / self._replicas)
        return False

    def _release(self) -> Paced:
        event, mark = self._held.popleft()
        if mark is None or not isinstance(event, events.Committed):
            return event, None
        return event, self._microbatch_seconds() * max(event.microbatches, 1)

    def _microbatch_seconds(self) -> float:
        if not self._full:
            return _typical(self._scaled) if self._scaled else self._fastest
        if self._since_undisturbed >= _MOST_HELD and self._scaled:
            # The last undisturbed step is long past, and more replicas are at best in proportion.
            return max(_typical(self._full), _typical(self._scaled))
        return _typical(self._full)


def _troubles(event: events.Event) -> bool:
    match event:
        case events.ReplicaLost():
            return event.member
        case events.CoordinatorStarted():
            return event.restarted
    return isinstance(event, events.Waiting)


def _typical(times: deque[float]) -> float:
    """A trimmed mean: a median would miss the skew, and a mean would follow one evaluation."""
    trim = max(len(times) // 10, 1) if len(times) > 2 else 0
    return fmean(sorted(times)[trim : len(times) - trim])


class ProductiveTime:
    """The productive seconds of the committed history, step by step."""

    def __init__(self) -> None:
        self._steps = [0]
        self._totals = [0.0]  # seconds, up to and including each of those steps

    @property
    def step(self) -> int:
        return self._steps[-1]

    def extend(self, step: int, seconds: float) -> None:
        self._steps.append(step)
        self._totals.append(self._totals[-1] + seconds)
        if len(self._steps) > 4 * _EXACT:
            self._thin()

    def move_to(self, step: int) -> tuple[int, float]:
        """Go on from this step. Returns the steps and the seconds that are lost by that."""
        if len(self._steps) == 1:
            self._steps = [step]
            return 0, 0.0
        lost_steps = max(self.step - max(step, self._steps[0]), 0)
        total, kept = self._totals[-1], self._total_at(step)
        end = bisect_right(self._steps, step - 1)
        self._steps[end:], self._totals[end:] = [step], [kept]
        return lost_steps, total - kept

    def _total_at(self, step: int) -> float:
        after = bisect_right(self._steps, step)
        if after in (0, len(self._steps)):
            return self._totals[max(after - 1, 0)]
        low, high = self._steps[after - 1 : after + 1]
        start, end = self._totals[after - 1 : after + 1]
        return start + (end - start) * (step - low) / (high - low)

    def _thin(self) -> None:
        old = len(self._steps) - _EXACT
        # A power of two, so that the steps kept next time are among those kept now.
        stride = 1 << ((self.step - self._steps[0]) // _EXACT).bit_length()
        keep = [i for i, step in enumerate(self._steps) if not 0 < i < old or step % stride == 0]
        self._steps = [self._steps[i] for i in keep]
        self._totals = [self._totals[i] for i in keep]
