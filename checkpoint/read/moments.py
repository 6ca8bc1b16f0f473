"""Match an optimizer's stored state with its live parameters."""

import copy
import inspect
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from ..errors import listing
from ..state import subclasses, values
from ..state.layout import Node, TensorInfo
from ..state.objects import optimizers_in

_SHAPED_LIKE_PARAMETER = frozenset({"exp_avg", "momentum_buffer", "square_avg", "sum"})
# What schedulers and named parameters put into a group.
ADDED = frozenset(
    {"initial_lr", "max_lr", "min_lr", "swa_lr", "max_momentum", "base_momentum", "param_names"}
)


def match(
    optimizer: Optimizer,
    nodes: Mapping[Any, Node],
    info_of: Callable[[str], TensorInfo],
    named: Mapping[str, torch.Tensor],
    path: str,
) -> tuple[dict[Any, Node], list[str]]:
    """The stored state of each parameter by its live index, and what does not fit.

    torch goes by position alone, which swaps the moments of equal shapes if the order has changed.
    So the parameter's name decides, wherever it is known on both sides.
    """
    groups = (values.children(nodes.get("param_groups")) or {}).values()
    stored = [(values.children(group) or {}).get("params") for group in groups]
    counts = [len(values.children(indices) or ()) for indices in stored]
    here = [len(group["params"]) for group in optimizer.param_groups]
    if counts != here:
        return {}, [f"{path}: groups of {counts} parameters stored, {here} here"]
    if problem := _other_kind(optimizer, groups):
        return {}, [f"{path}: {problem}"]
    parameters = parameters_of(optimizer)
    index_of = {id(parameter): index for index, parameter in parameters.items()}
    group_of = [group for group, count in enumerate(here) for _ in range(count)]
    by_label = _by_label(optimizer, groups, named)
    known = is_stock(optimizer)  # Others may be low-rank.
    matched, problems = {}, []
    for index, node in (values.children(nodes.get("state")) or {}).items():
        if index not in parameters:
            matched[index] = node
            continue
        tensors = {key: info_of(name) for key, name in tensors_in(node).items()}
        name = next((info.parameter for info in tensors.values() if info.parameter), None)
        live = (
            index_of.get(id(named[name])) if name and name in named else by_label.get(index, index)
        )
        if live is None or live in matched or group_of[live] != group_of[index]:
            name = name or f"parameter {index}"
            problems.append(f"{path}: {name} is stored in group {group_of[index]}, but not here")
            continue
        matched[live] = node
        if torch.nn.parameter.is_lazy(parameters[live]):
            continue
        shape = parameters[live].shape
        problems += [
            f"{path}/state/{index}/{key}: {list(info.shape)} stored, {list(shape)} here"
            for key, info in tensors.items()
            if known and key in _SHAPED_LIKE_PARAMETER and info.shape != shape
        ]
    return matched, problems


def _by_label(
    optimizer: Optimizer, groups: Iterable[Node], named: Mapping[str, torch.Tensor]
) -> dict[int, int]:
    """Live indices by stored ones, if the stored groups' `param_names` are those of all here."""
    listed = ((values.children(group) or {}).get("param_names") for group in groups)
    stored = [name for names in listed if isinstance(names, list) for name in names]
    keys = {id(parameter): path.rpartition("/")[2] for path, parameter in named.items()}
    live = [
        name
        for group in optimizer.param_groups
        for name in group.get("param_names") or [keys.get(id(p)) for p in group["params"]]
    ]
    index_of = {name: index for index, name in enumerate(live)}
    if not len(index_of) == len(live) == len(stored) or set(map(str, stored)) != index_of.keys():
        return {}
    return {index: index_of[name] for index, name in enumerate(stored)}


def _other_kind(optimizer: Optimizer, groups: Iterable[Node]) -> str | None:
    """One side alone may have more options: torch's releases and schedulers add some."""
    for node, group in zip(groups, optimizer.param_groups, strict=True):
        stored = set(values.children(node) or ())
        theirs, ours = stored - set(group) - ADDED, set(optimizer.defaults) - stored
        if theirs and ours:
            return (
                f"the state of {_kind_with(stored)} is stored, with {listing(sorted(theirs))} "
                f"where this {type(optimizer).__name__} has {listing(sorted(ours))}"
            )
    return None


def _kind_with(options: set[Any]) -> str:
    for name in torch.optim.__all__:
        if isinstance(kind := getattr(torch.optim, name), type):
            taken = inspect.signature(kind).parameters.keys()
            if taken == options - ADDED:
                return f"an optimizer like {name}"
    return "another kind of optimizer"


def load(optimizer: Optimizer, loaded: dict[str, Any], same_type: Mapping[int, bool]) -> None:
    """`same_type` says, by a parameter's id, whether it was stored with the type that it has."""
    # torch makes new groups and a new state, and wrappers and scripts still hold the old ones.
    holders = [each for each in {optimizer, *optimizers_in(optimizer)} if "state" in vars(each)]
    held = [(each, each.param_groups, each.state) for each in holders]
    loaded = subclasses.closed(loaded, parameters_of(optimizer))
    stored = dict(loaded["state"])
    for group in loaded["param_groups"]:  # torch then keeps the live ones, which are in their order
        group.pop("param_names", None)
    optimizer.load_state_dict(loaded)
    for each, groups, state in held:
        if "param_groups" in vars(each) and len(groups) == len(each.param_groups):
            for group, fresh in zip(groups, each.param_groups, strict=True):
                _refill(group, fresh)
            each.param_groups = groups
        _refill(state, each.state)
        each.state = state
    for index, parameter in parameters_of(optimizer).items():
        faithful = same_type.get(id(parameter), not is_stock(optimizer))
        if faithful and index in stored and parameter in optimizer.state:
            optimizer.state[parameter] = _uncast(optimizer.state[parameter], stored[index])


def is_stock(optimizer: object) -> bool:
    return type(optimizer).__module__.startswith("torch.optim")


def _refill(old: dict[Any, Any], new: dict[Any, Any]) -> None:
    if old is not new:
        old.clear()
        old.update(new)


def _uncast(cast: Any, stored: Any) -> Any:
    """Undo `load_state_dict`'s copy of a parameter's state, at any depth.

    It gives every tensor the parameter's type, and garbles text and whatever else is iterable.
    """
    if isinstance(stored, torch.Tensor) and isinstance(cast, torch.Tensor):
        return cast if cast.dtype == stored.dtype else stored.to(cast.device)
    if isinstance(stored, dict) and isinstance(cast, dict):
        result = copy.copy(stored)
        result.clear()
        for key, item in cast.items():
            result[key] = _uncast(item, stored[key]) if key in stored else item
        return result
    if type(stored) is type(cast) and isinstance(stored, list | tuple | deque):
        if len(stored) != len(cast):
            return cast
        items = map(_uncast, cast, stored)
        return deque(items, stored.maxlen) if isinstance(stored, deque) else type(stored)(items)
    return stored if isinstance(stored, str) else cast


def parameters_of(optimizer: Optimizer) -> dict[int, torch.Tensor]:
    return dict(enumerate(p for group in optimizer.param_groups for p in group["params"]))


def tensors_in(node: Node) -> dict[Any, str]:
    """The names of the tensors that a stored mapping holds directly."""
    tagged = {key: values.untag(child) for key, child in (values.children(node) or {}).items()}
    return {key: name for key, (tag, name) in tagged.items() if tag == "tensor"}
