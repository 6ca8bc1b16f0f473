"""What is in a checkpoint of Lightning's."""

from argparse import Namespace
from collections import OrderedDict
from collections.abc import Callable, Mapping
from pathlib import PosixPath
from typing import Any

from ..errors import listing

_MARK = "pytorch-lightning_version"
_HOMES = ("lightning.fabric.utilities.data", "lightning_fabric.utilities.data")
_OLDER_HOMES = ("lightning.pytorch.utilities.parsing", "pytorch_lightning.utilities.parsing")
# Hyperparameters are often of these types. Loading them runs none of the file's code.
HARMLESS: list[Any] = [
    Namespace,
    PosixPath,
    *((OrderedDict, f"{home}.AttributeDict") for home in (*_HOMES, *_OLDER_HOMES)),
]


def is_lightnings(value: object) -> bool:
    return isinstance(value, Mapping) and _MARK in value and "state_dict" in value


def state_of(saved: Mapping[str, Any], model: str, tell: Callable[[str], None]) -> dict[str, Any]:
    """Under the names that paft's strategy gives them."""
    state = {model: saved["state_dict"]}
    for key, name in ("optimizer_states", "optimizer"), ("lr_schedulers", "scheduler"):
        state |= {f"{name}{n or ''}": each for n, each in enumerate(saved.get(key) or ())}
    used = {_MARK, "state_dict", "optimizer_states", "lr_schedulers", "global_step"}
    if left := sorted(map(str, saved.keys() - used)):
        tell(f"left out: {listing(left, most=100)}")
    return state
