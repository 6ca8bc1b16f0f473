"""The optimizers' rates and other numbers, which change an update and leave no trace in its
gradient."""

import math
from typing import Any

from torch.optim import Optimizer

from paft.training.state.settings import label

Settings = dict[str, list[float]]


def of_optimizers(optimizers: list[Optimizer]) -> Settings:
    """Those held in tensors are left out, as reading them would wait for a GPU."""
    found: Settings = {}
    for number, optimizer in enumerate(optimizers):
        for group in optimizer.param_groups:
            for name in optimizer.defaults:
                value: Any = group.get(name)
                for each in value if isinstance(value, tuple | list) else [value]:
                    # Flags are left out too: load_state_dict() adds some to the defaults.
                    is_number = isinstance(each, int | float) and not isinstance(each, bool)
                    if is_number and math.isfinite(each):
                        found.setdefault(f"{name} of {label(number)}", []).append(float(each))
    return found


def difference(before: Settings, now: Settings, tolerance: float) -> str:
    for name in sorted(before.keys() & now.keys()):
        for was, value in zip(before[name], now[name], strict=False):
            if abs(was - value) > tolerance * abs(was):
                return f"{name} is {value}, not {was}"
    return ""
