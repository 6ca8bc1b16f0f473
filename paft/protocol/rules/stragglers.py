"""Finds replicas that stay slower than their peers."""

import statistics
from collections.abc import Mapping, Sequence

RATIO = 2.0
MARGIN = 0.02  # seconds a microbatch; less than this is the scheduler's noise
PATIENCE = 10  # steps running, to be called slow and to be called well again


def slowest(paces: Sequence[float]) -> int | None:
    """The one rank of a replica that is far slower than its others."""
    rank = max(range(len(paces)), key=paces.__getitem__)
    others = [pace for each, pace in enumerate(paces) if each != rank]
    return rank if others and _is_slow(paces[rank], max(others)) else None


def _is_slow(own: float, usual: float) -> bool:
    return own > RATIO * usual and own > usual + MARGIN


class StragglerDetector:
    def __init__(self) -> None:
        self._streaks: dict[int, int] = {}
        self._ratios: dict[int, float] = {}

    def cost(self, life: int) -> float:
        return self._ratios.get(life, 1.0)

    def record(self, seconds: Mapping[int, float]) -> dict[int, float]:
        """Take one step's time per microbatch. Return those that are newly slow, with ratios."""
        if len(seconds) < 2:
            return {}
        usual = max(statistics.median_low(seconds.values()), 1e-6)
        streaks, ratios, found = {}, {}, {}
        for life, own in seconds.items():
            slow = _is_slow(own, usual)
            known = life in self._ratios
            streaks[life] = self._streaks.get(life, 0) + 1 if slow != known else 0
            if streaks[life] >= PATIENCE:
                streaks[life] = 0
                if slow:
                    ratios[life] = found[life] = own / usual
            elif known:
                ratios[life] = self._ratios[life]
        self._streaks, self._ratios = streaks, ratios
        return found
