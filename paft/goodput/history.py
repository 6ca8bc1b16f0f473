"""The productive time of the committed history, step by step, so that a rollback can undo it."""

from bisect import bisect_right

_EXACT = 2048  # the newest steps; about as many older ones are kept to interpolate between


class ProductiveTime:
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
