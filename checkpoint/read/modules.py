"""Match a module's stored state with the live one, and load it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .. import private
from ..state import objects, values
from ..state.layout import Node


def resizes(module: nn.Module, key: str) -> bool:
    """Whether a buffer's own module decides what shapes it loads, as an observer does."""
    path, _, name = key.rpartition(".")
    owner = dict(module.named_modules(remove_duplicate=False)).get(path)
    if owner is None or name not in private.own_buffers(owner):
        return False
    return not private.checks_shapes_as_torch_does(owner)


def load(module: nn.Module, state: dict[str, Any], loaded: Mapping[str, object]) -> None:
    """`state` is the module's own `state_dict`, and `loaded` what it is to hold."""
    # load_state_dict takes time quadratic in a module's children, so skip it if it is idle.
    filled = all(loaded[key] is state[key] for key in loaded)
    if filled and all(map(private.only_copies_on_load, module.modules())):
        return
    state.update(loaded)  # This keeps the versions that `state` carries.
    # torch copies into every buffer, and refuses that for an expanded one, even its own values.
    expanded = [
        (buffer, buffer.data)
        for buffer in module.buffers()
        if not objects.is_left_to_owner(buffer) and 0 in buffer.stride() and not writable(buffer)
    ]
    for buffer, view in expanded:
        buffer.data = view.contiguous()
    module.load_state_dict(state)
    for buffer, view in expanded:
        if torch.equal(buffer, view):
            buffer.data = view


def writable(tensor: torch.Tensor) -> bool:
    odd = tensor.is_conj() or tensor.is_neg() or tensor.is_inference()
    if odd or tensor.layout is not torch.strided:
        return False
    return all(step or size <= 1 for step, size in zip(tensor.stride(), tensor.shape, strict=True))


def rekeyed(entries: Mapping[str, Node], state: Mapping[str, object]) -> dict[str, Node]:
    """Add the tied weights that an import left out, and allow for DDP wrappers inside a model."""
    return {name: _rekeyed(node, state.get(name)) for name, node in entries.items()}


def _rekeyed(node: Node, live: object) -> Node:
    nodes = values.children(node)
    if nodes is None or values.untag(node)[0] not in ("dict", "ordered_dict"):
        return node
    if isinstance(live, nn.Module):
        changed = for_module(nodes, live)
    elif isinstance(live, Mapping):
        changed = {key: _rekeyed(child, live.get(key)) for key, child in nodes.items()}
    else:
        return node
    return node if changed == nodes else values.mapping_node(changed)


def plain_state(module: nn.Module) -> dict[str, Any]:
    state = objects.module_state(module)
    return {key: state[original] for original, key in objects.plain_keys(module, state).items()}


def for_module(stored: dict[str, Node], module: nn.Module) -> dict[str, Node]:
    live, nodes = plain_state(module), dict(stored)
    extra: dict[str, list[str]] = {}
    for key in stored.keys() - live.keys():
        extra.setdefault(_bare(key), []).append(key)
    for key in live:
        if key not in nodes and len(extra.get(_bare(key), ())) == 1:
            nodes[key] = nodes.pop(extra[_bare(key)].pop())
    tied = {id(live[key]): nodes[key] for key in live if key in nodes}
    for key, value in live.items():
        if key not in nodes and isinstance(value, Tensor) and id(value) in tied:
            nodes[key] = tied[id(value)]
    return nodes


def _bare(key: object) -> str:
    return ".".join(part for part in str(key).split(".") if part != "module")
