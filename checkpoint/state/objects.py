"""The live objects that a state holds: modules, optimizers and others with a `state_dict`."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from .. import private
from ..errors import CheckpointError
from . import generators
from .values import PerRank


class Described(dict[str, object]):
    """A state whose owner knows more of it than `state_dict` shows, and keeps that under `OWN`.

    That entry is left out while it is empty, and it is loaded last.
    """

    def written(self) -> Collection[int]:
        """The ids of the parameters that a forward pass writes."""
        raise NotImplementedError

    def steady(self) -> Collection[int]:
        """The ids of the tensors in its entry that nothing writes. Ask after reading that."""
        raise NotImplementedError

    def stand_ins(self) -> Mapping[int, torch.Tensor]:
        """By the ids of tensors that may be written: copies that cost nothing until then."""
        raise NotImplementedError

    def fit(self, own: Mapping[str, Any]) -> None:
        """Take the shape of a stored state. The tensors in its entry have no values yet."""
        raise NotImplementedError


def check_state(state: object) -> None:
    if not isinstance(state, Mapping) or not all(isinstance(name, str) for name in state):
        raise CheckpointError(
            f"state must be a dict with string keys, such as {{'model': model}}; "
            f"got a {type(state).__name__}"
        )


def is_stateful(value: object) -> bool:
    has_methods = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return has_methods or generators.is_generator(value)


def state_of(value: Any) -> Any:
    return value.state_dict() if hasattr(value, "state_dict") else generators.state_of(value)


def load(value: Any, state: Any) -> None:
    if hasattr(value, "load_state_dict"):
        value.load_state_dict(state)
    else:
        generators.load(value, state)


def optimizers_in(value: object) -> list[Optimizer]:
    """An optimizer and those that it wraps. A wrapper that has no hooks of its own is left out."""
    found: dict[int, Any] = {}
    pending = [value]
    while pending:
        if id(holder := pending.pop(0)) not in found:
            found[id(holder)] = holder
            for part in getattr(holder, "__dict__", {}).values():
                parts = part.values() if type(part) is dict else part
                for inner in parts if type(part) in (dict, list, tuple) else [part]:
                    if isinstance(inner, Optimizer):
                        pending.append(inner)
    return [o for o in found.values() if isinstance(o, Optimizer) and private.takes_step_hooks(o)]


def stateful_objects(value: object, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield every object with a `state_dict` inside nested containers, with its path."""
    if isinstance(value, PerRank):
        yield from stateful_objects(value.value, path)
    elif is_stateful(value):
        yield path, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            if not isinstance(item, int | float | str):
                yield from stateful_objects(item, f"{path}/{key}" if path else str(key))


def plain_keys(module: nn.Module, keys: Iterable[str]) -> dict[str, str]:
    """Map a module's keys to what they would be without DDP's and `torch.compile`'s wrappers."""

    def plain(key: str) -> str:
        if "module." not in key and private.COMPILED not in key:
            return key
        kept = []
        owner: nn.Module | None = module
        for part in key.split("."):
            parallel = isinstance(owner, nn.parallel.DistributedDataParallel | nn.DataParallel)
            if part not in (private.COMPILED, private.CHECKPOINTED) and not parallel:
                kept.append(part)
            owner = None if owner is None else private.children(owner).get(part)
        return ".".join(kept)

    return {key: plain(key) for key in keys}


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside DDP's and `torch.compile`'s wrappers."""
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrapped(module.module)
    inner = private.children(module).get(private.COMPILED)
    return module if inner is None else unwrapped(inner)


def module_state(module: nn.Module) -> dict[str, Any]:
    """A module's `state_dict`, holding the parameters themselves where it can."""
    if type(module).state_dict is nn.Module.state_dict:
        return module.state_dict(keep_vars=True)
    return module.state_dict()  # An override may take no arguments.


def is_left_to_owner(value: object) -> bool:
    """Whether it is a lazy or sparse tensor, which a `Described` state stores by itself."""
    if not isinstance(value, torch.Tensor):
        return False
    sparse = value.layout is not torch.strided and not isinstance(value, nn.Parameter)
    return sparse or nn.parameter.is_lazy(value)


def parameters_by_path(state: Mapping[str, object]) -> dict[str, dict[str, nn.Parameter]]:
    """The parameters of each module in a state, under their plain keys."""
    found = {}
    for path, module in stateful_objects(state):
        if isinstance(module, nn.Module):
            parameters = dict(module.named_parameters())
            keys = plain_keys(module, parameters)
            found[path] = {keys[key]: parameter for key, parameter in parameters.items()}
    return found
