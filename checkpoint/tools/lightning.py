"""What is in a checkpoint of Lightning's."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import is_tensor

from ..errors import CheckpointError, listing
from ..state import values

_MARK = "pytorch-lightning_version"
_TRAINED = "current_model_state"  # With weight averaging, `state_dict` has the average.


def is_lightnings(value: object) -> bool:
    return isinstance(value, Mapping) and _MARK in value and "state_dict" in value


def state_of(saved: Mapping[str, Any], model: str) -> dict[str, Any]:
    """Under the names that paft's strategy gives them."""
    state = {model: saved.get(_TRAINED, saved["state_dict"])}
    for key, name in ("optimizer_states", "optimizer"), ("lr_schedulers", "scheduler"):
        state |= {f"{name}{n or ''}": each for n, each in enumerate(saved.get(key) or ())}
    return state


def loop_of(saved: Mapping[str, Any], tell: Callable[[str], None]) -> dict[str, Any]:
    """The rest, which the strategy hands to the hooks and callbacks that wrote it."""
    used = {_TRAINED if _TRAINED in saved else "state_dict", "optimizer_states", "lr_schedulers"}
    rest = {key: value for key, value in saved.items() if key not in used}
    if left := sorted(key for key, value in rest.items() if not _is_storable(value)):
        tell(f"left out: {listing(left, most=100)}")
    return {key: value for key, value in rest.items() if key not in left}


def _is_storable(value: object) -> bool:
    try:
        values.encode(value, "", lambda each, at: is_tensor(each) or values.refuse(each, at))
    except CheckpointError:
        return False
    return True
