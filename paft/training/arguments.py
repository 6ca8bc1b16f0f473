"""Checks of the numbers that users pass."""

import math
import operator
from typing import SupportsFloat, SupportsIndex


def whole(name: str, value: SupportsIndex, least: int | None = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, SupportsIndex):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    number = operator.index(value)
    if least is not None and number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return number


def weight_of(owner: str, weight: SupportsFloat) -> float:
    if not 0 <= (value := float(weight)) < math.inf:
        raise ValueError(f"{owner}.weight() takes a finite number from 0 up, not {value}")
    return value
