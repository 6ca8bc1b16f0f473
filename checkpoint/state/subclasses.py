"""An optimizer's tensors that are made of other tensors, such as quantized moments.

Such a tensor is stored as a dict of its parts, which torch's `__tensor_flatten__` names. Under a
sharded parameter those are the rank's own, since only the class knows how its parts would join.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from typing import Any

import torch

from .. import private
from ..errors import CheckpointError
from . import sharding, values

_CLASS = "paft:class"


def opened(state: dict[str, Any]) -> dict[str, Any]:
    """An optimizer's `state_dict` with plain tensors alone, which alias the live ones."""
    return _mapped(state, lambda _, value: _open(value))


def closed(state: dict[str, Any], parameters: Mapping[int, torch.Tensor]) -> dict[str, Any]:
    """The inverse of `opened`."""
    return _mapped(state, lambda index, value: _close(value, parameters.get(index)))


def parts_of(value: Any) -> Iterator[Any]:
    """The plain tensors of such a tensor. Any other value is its own only part."""
    if (whole := _composite(value)) is None:
        yield value
        return
    for name in whole.__tensor_flatten__()[0]:
        yield from parts_of(getattr(whole, name))


def _mapped(state: dict[str, Any], change: Callable[[Any, Any], Any]) -> dict[str, Any]:
    if not isinstance(state.get("state"), dict):
        return state
    changed = {
        index: {key: change(index, v) for key, v in each.items()} if type(each) is dict else each
        for index, each in state["state"].items()
    }
    return {**state, "state": changed}


def _composite(value: Any) -> Any:
    if type(value) in values.PLAIN_TENSORS or not isinstance(value, torch.Tensor):
        return None
    local = private.local_part(value) if sharding.is_sharded(value) else value
    of_torch = type(local).__module__.startswith("torch.")  # such as a collective's pending result
    return local if hasattr(local, "__tensor_flatten__") and not of_torch else None


def _open(value: Any) -> Any:
    if (whole := _composite(value)) is None:
        return value
    names, context = whole.__tensor_flatten__()
    return {
        _CLASS: (type(whole).__module__, type(whole).__qualname__),
        "parts": {name: _open(getattr(whole, name)) for name in names},
        "context": context,
        "shape": whole.shape,
        "stride": whole.stride(),
        "split": sharding.split(value),
    }


def _close(value: Any, parameter: Any) -> Any:
    if type(value) is not dict or _CLASS not in value:
        return value
    module, name = value[_CLASS]
    # Nothing is imported for a stored name, and nothing but a tensor's class is called.
    kind: Any = sys.modules.get(module)
    kind = reduce(
        lambda owner, part: getattr(owner, "__dict__", {}).get(part), name.split("."), kind
    )
    is_tensor = isinstance(kind, type) and issubclass(kind, torch.Tensor)
    if not (is_tensor and hasattr(kind, "__tensor_unflatten__")):
        raise CheckpointError(
            f"the optimizer's stored state has a {module}.{name}, and this script has imported no "
            "such class of tensor; use the optimizer that it was stored with"
        )
    parts = {key: _close(part, None) for key, part in value["parts"].items()}
    made = kind.__tensor_unflatten__(parts, value["context"], value["shape"], value["stride"])
    if value["split"] != sharding.split(parameter):
        raise CheckpointError(f"a stored {name} is not sharded as its parameter is here")
    if value["split"] is None:
        return made
    where = parameter.device_mesh, parameter.placements
    return sys.modules["torch.distributed.tensor"].DTensor.from_local(
        made, *where, shape=parameter.shape, stride=parameter.stride()
    )
