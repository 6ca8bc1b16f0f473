"""Which gradients look wrong, and who is to blame when computations of one microbatch differ."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import combinations
from typing import NamedTuple

from paft.protocol.votes import Gradient, Measure

RECENT = 50  # steps
ABOVE, BELOW = 10, 100  # factors beyond the recent range, within which a norm is not suspect
NORM_TOLERANCE = 1e-3  # where only norms are compared
LEAST_TOLERANCE = 1e-4
MARGIN = 30  # the tolerance, over the largest noise that was measured
BLIND = 1.0  # with a tolerance of this, no two gradients can be told apart


def norm(gradient: Gradient) -> float:
    return math.hypot(*(measures[-1].norm for measures in gradient.ranks))


def is_finite(gradient: Gradient) -> bool:
    return math.isfinite(norm(gradient))


class Range:
    """Of recent norms. It leaves out the extreme tenth of the steps, so a spike hides nothing."""

    def __init__(self) -> None:
        self._lows: deque[float] = deque(maxlen=RECENT)
        self._highs: deque[float] = deque(maxlen=RECENT)

    def record(self, gradients: Sequence[Gradient]) -> None:
        if norms := list(filter(math.isfinite, map(norm, gradients))):
            self._lows.append(min(norms))
            self._highs.append(max(norms))

    def test(self, shares: Sequence[Sequence[Gradient]]) -> Callable[[Gradient], bool]:
        """Whether a gradient is usual.

        Without a past, the member with the least norms says what that is: a few wrong values can
        raise a norm by much, and cannot lower it by much.
        """
        if self._highs:
            tenth = len(self._highs) // 10
            low, high = sorted(self._lows)[tenth] / BELOW, sorted(self._highs)[-1 - tenth] * ABOVE
        else:
            tops = (max(filter(math.isfinite, map(norm, own)), default=0.0) for own in shares)
            low, high = 0.0, min(filter(None, tops), default=0.0) * ABOVE
        return lambda gradient: low <= norm(gradient) <= high


def stands_out_on(gradient: Gradient) -> int | None:
    """The rank whose own gradient, before the ranks reduce it, alone is huge or not finite."""
    norms = [measures[0].norm for measures in gradient.ranks]
    *rest, (top, rank) = sorted(
        (math.inf if math.isnan(n) else n, at) for at, n in enumerate(norms)
    )
    return rank if rest and top > ABOVE * rest[-1][0] else None


def agree(one: Gradient, other: Gradient, tolerance: float | None) -> bool:
    """With no tolerance, digests must be equal."""
    return not any(_differing(one, other, tolerance))


class Verdict(NamedTuple):
    tolerance: float | None
    culprit: int | None = None
    rank: int | None = None  # if one alone went wrong, or alone has the noise
    text: str = ""  # how the results differ, unless that is only noise


def judge(
    results: Mapping[int, Sequence[Gradient]],
    tolerance: float | None,
    is_usual: Callable[[Gradient], bool],
    *,
    exact: bool,
) -> Verdict:
    """Each member has computed the microbatch several times.

    One that cannot repeat itself may be faulty. If two cannot, the kernels are not deterministic.
    Faults make NaN of a finite gradient, and never the reverse, so no majority counts for NaN.
    """
    plausible = [[g for g in own if is_usual(g)] or own for own in results.values()]
    unsteady = [own for own in plausible if not all(agree(own[0], g, tolerance) for g in own)]
    if alone := len(results) == 1:
        tolerance = _tolerance_alone(plausible[0], tolerance, exact=exact)
    elif len(unsteady) >= 2:
        noise = sorted(map(_spread, unsteady))[-2]
        tolerance = max(tolerance or LEAST_TOLERANCE, MARGIN * noise)
    every = [(member, gradient) for member, own in results.items() for gradient in own]

    def support(gradient: Gradient) -> tuple[int, bool, int]:
        counts = [sum(agree(gradient, g, tolerance) for g in own) for own in results.values()]
        return sum(map(bool, counts)), is_usual(gradient), sum(counts)

    right = max((g for _, g in every), key=lambda g: (is_finite(g), support(g)))
    spoiled = [(m, g) for m, g in every if is_finite(right) and not is_finite(g)]
    wrong = spoiled or [(m, g) for m, g in every if not agree(right, g, tolerance)]
    if not wrong or (not spoiled and tolerance is not None and tolerance >= BLIND):
        return Verdict(tolerance, rank=_lone_rank(right, plausible[0], None) if alone else None)
    member, gradient = wrong[0]
    text = f"has the norm {norm(gradient):.3g}, not {norm(right):.3g}"
    if f"{norm(gradient):.3g}" == f"{norm(right):.3g}":
        text = "differs in its digest" if tolerance is None else "differs past the tolerance"
    stands_out = spoiled or (is_usual(right) and not any(is_usual(g) for _, g in wrong))
    if support(right)[0] < 2 and not (stands_out or alone):
        return Verdict(tolerance, text=text)
    return Verdict(tolerance, member, _lone_rank(right, [gradient], tolerance), text)


def _tolerance_alone(
    own: Sequence[Gradient], tolerance: float | None, *, exact: bool
) -> float | None:
    """With no peer to show the kernels' noise, the closest half of the results shows it.

    A result far from those is an error. So is any that differs, if they are equal and must be.
    """

    def steady(some: Sequence[Gradient], within: float | None) -> bool:
        return all(agree(*pair, within) for pair in combinations(some, 2))

    def width(*some: Gradient) -> tuple[bool, float]:
        return not steady(some, None), _spread(some)

    halves = (sorted(own, key=partial(width, one))[: max(2, len(own) // 2)] for one in own)
    closest = min(halves, key=lambda half: width(*half))
    narrow = max(tolerance or LEAST_TOLERANCE, MARGIN * _spread(closest))
    strays = not steady(own, narrow)
    if steady(closest if exact or strays else own, tolerance):
        return tolerance
    return narrow if strays else max(narrow, MARGIN * _spread(own))


def _lone_rank(right: Gradient, others: Sequence[Gradient], tolerance: float | None) -> int | None:
    """The one on which all their differences begin."""
    firsts = (next(filter(None, _differing(right, other, tolerance)), []) for other in others)
    ranks = set[int]().union(*firsts)
    return ranks.pop() if len(ranks) == 1 else None


def _differing(one: Gradient, other: Gradient, tolerance: float | None) -> Iterator[list[int]]:
    """The ranks that differ before their own reduction, which spreads an error, and after it."""
    for ours, theirs in zip(
        zip(*one.ranks, strict=True), zip(*other.ranks, strict=True), strict=True
    ):
        pairs = enumerate(zip(ours, theirs, strict=True))
        yield [rank for rank, pair in pairs if not _match(*pair, tolerance)]


def _match(one: Measure, other: Measure, tolerance: float | None) -> bool:
    if None in (one.digest, other.digest) or not math.isfinite(one.norm):
        return _distance(one, other) <= max(tolerance or 0.0, NORM_TOLERANCE)
    return one.digest == other.digest if tolerance is None else _distance(one, other) <= tolerance


def _distance(one: Measure, other: Measure) -> float:
    """Relative. Errors of random signs move the total by about their own norm."""
    if not (math.isfinite(one.norm) and math.isfinite(other.norm)):
        return math.inf if math.isfinite(one.norm) or math.isfinite(other.norm) else 0.0
    gap, scale = abs(one.norm - other.norm), min(one.norm, other.norm)
    if one.total is not None and other.total is not None:
        gap = max(gap, abs(one.total - other.total))
    return gap and (gap / scale if scale else math.inf)


def _spread(gradients: Sequence[Gradient]) -> float:
    distances = (
        _distance(*pair)
        for one, other in combinations(gradients, 2)
        for ours, theirs in zip(one.ranks, other.ranks, strict=True)
        for pair in zip(ours, theirs, strict=True)
    )
    return max(filter(math.isfinite, distances), default=0.0)
