"""What a script has set in its optimizers and `state`, which a resume then loads over."""

import time
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn, optim

from paft.checkpoint.errors import listing
from paft.checkpoint.read import moments
from paft.checkpoint.state import objects
from paft.training.errors import JobError
from paft.training.state.inventory import Inventory

_LONGEST = 16  # numbers in a list that is still a setting
_DAY = 86_400.0


def of_optimizers(inventory: Inventory) -> dict[str, str]:
    found = {}
    for number, optimizer in enumerate(inventory.optimizers):
        label = f"optimizer {number}" if number else "the optimizer"
        found[label] = type(optimizer).__name__
        groups = optimizer.param_groups
        for name in dict.fromkeys([*optimizer.defaults, "initial_lr", "max_lr"]):
            texts = [text for group in groups if (text := spell(group.get(name)))]
            if texts:
                found[f"{name} of {label}"] = ", ".join(texts)
    return found


def of_state(inventory: Inventory) -> dict[str, str]:
    """Numbers alone, as text often names the launch."""
    return {
        f"{key} of {name}": text
        for name, value in inventory.entries.items()
        if name not in ("model", "optimizer")
        for key, item in _items(value)
        if (text := spell(item))
    }


def spell(value: object) -> str:
    """A number or a few of them, as text. Empty for anything else, and for a clock's reading."""
    if isinstance(value, Tensor) and value.ndim == 0 and not value.is_meta:
        value = value.item()
    if isinstance(value, list | tuple) and 0 < len(value) <= _LONGEST:
        return str(value) if all(type(each) in (int, float) for each in value) else ""
    if isinstance(value, float) and not value.is_integer() and value > 1:
        now, running = time.time(), time.monotonic()
        if abs(now - value) < _DAY or (0 <= running - value < _DAY and len(repr(value)) > 10):
            return ""
    return str(value) if isinstance(value, int | float) else ""


def check_kinds(inventory: Inventory, stored: Mapping[str, str]) -> Iterator[str]:
    """Refuses one of torch's optimizers for another. Gives a warning for any other change."""
    for number, optimizer in enumerate(inventory.optimizers):
        label, kind = f"optimizer {number}" if number else "the optimizer", type(optimizer).__name__
        if (was := stored.get(label, kind)) != kind:
            text = f"{label} is {kind} in the script, and the checkpoint holds the state of {was}"
            if moments.is_stock(optimizer) and hasattr(optim, was):
                raise JobError(
                    f"{text}; change it back, or start a new run from just the weights, with "
                    "paft.checkpoint.load()"
                )
            yield f"{text}, which is loaded into it"


def overridden(
    script: Mapping[str, str], first: Mapping[str, str], loaded: Mapping[str, str]
) -> dict[str, str]:
    """Of what the script has changed since the run began: the first values of what was undone."""
    return {
        name: first[name]
        for name, value in script.items()
        if " of " in name and value not in (first.get(name, value), loaded.get(name, value))
    }


def explain(script: Mapping[str, str], first: Mapping[str, str]) -> str:
    changes = [f"{name} is {script[name]} in the script, not {was}" for name, was in first.items()]
    return (
        f"{listing(changes, '; ', 4)}. The checkpoint's values are used. To change one for the "
        "rest of the run, set it in the step loop, at the first step that is to have it"
    )


def _items(value: Any) -> Iterator[tuple[str, object]]:
    if hasattr(value, "state_dict") and not isinstance(value, nn.Module | optim.Optimizer):
        value = objects.state_of(value)
    for key, item in value.items() if isinstance(value, Mapping) else ():
        if isinstance(key, str) and not key.startswith("_"):
            yield key, item
