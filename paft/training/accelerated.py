"""What a job must know of the objects that Accelerate prepares. It never imports Accelerate."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any


def is_prepared(value: object) -> bool:
    return type(value).__module__.startswith("accelerate.")


def accumulation() -> int:
    """The ``gradient_accumulation_steps`` of the script's accelerator."""
    module = sys.modules.get("accelerate.state")
    return int(module.GradientState().num_steps) if module else 1


@contextmanager
def without_accumulation(warn: Callable[[str], None] | None) -> Iterator[None]:
    """``accumulate`` counts this replica's batches to skip updates, and ``backward`` divides."""
    if (steps := accumulation()) == 1:
        yield
        return
    if warn:
        warn(
            f"the accelerator's gradient_accumulation_steps={steps} is not used: the job's data "
            "sets the size of a step, and every step makes an update"
        )
    state = sys.modules["accelerate.state"].GradientState()
    state.plugin_kwargs["num_steps"], state.sync_gradients = 1, True
    try:
        yield
    finally:
        state.plugin_kwargs["num_steps"] = steps


def scalers(optimizer: object) -> dict[str, Any]:
    """The accelerator's gradient scaler, which its optimizers hold."""
    each: Any = optimizer.values() if isinstance(optimizer, Mapping) else [optimizer]
    found = [o.scaler for o in each if is_prepared(o) and getattr(o, "scaler", None)]
    return {"scaler": found[0]} if found else {}


def place(batch: Any, loader: object) -> Any:
    """A prepared loader moves its batches to the device."""
    if is_prepared(loader) and (device := getattr(loader, "device", None)) is not None:
        return sys.modules["accelerate.utils"].send_to_device(batch, device)
    return batch
