"""Match an optimizer's stored state with its live parameters."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from . import values
from .layout import Node, TensorInfo

_SHAPED_LIKE_PARAMETER = frozenset({"exp_avg", "momentum_buffer", "square_avg", "sum"})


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
    parameters = parameters_of(optimizer)
    index_of = {id(parameter): index for index, parameter in parameters.items()}
    group_of = [group for group, count in enumerate(here) for _ in range(count)]
    known = type(optimizer).__module__.startswith("torch.optim")  # Others may be low-rank.
    matched, problems = {}, []
    for index, node in (values.children(nodes.get("state")) or {}).items():
        if index not in parameters:
            matched[index] = node
            continue
        tensors = {key: info_of(name) for key, name in tensors_in(node).items()}
        name = next((info.parameter for info in tensors.values() if info.parameter), None)
        live = index_of.get(id(named[name])) if name and name in named else index
        if live is None or live in matched or group_of[live] != group_of[index]:
            problems.append(f"{path}: {name} is stored in group {group_of[index]}, but not here")
            continue
        matched[live] = node
        shape = parameters[live].shape
        problems += [
            f"{path}/state/{index}/{key}: {list(info.shape)} stored, {list(shape)} here"
            for key, info in tensors.items()
            if known and key in _SHAPED_LIKE_PARAMETER and info.shape != shape
        ]
    return matched, problems


def parameters_of(optimizer: Optimizer) -> dict[int, torch.Tensor]:
    return dict(enumerate(p for group in optimizer.param_groups for p in group["params"]))


def tensors_in(node: Node) -> dict[Any, str]:
    """The names of the tensors that a stored mapping holds directly."""
    tagged = {key: values.untag(child) for key, child in (values.children(node) or {}).items()}
    return {key: name for key, (tag, name) in tagged.items() if tag == "tensor"}
