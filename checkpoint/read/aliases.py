"""Match an imported model's keys with a live module's, where only that module can tell how."""

from collections.abc import Mapping

from torch import Tensor, nn

from ..state import objects, values
from ..state.layout import Node


def rekeyed(entries: Mapping[str, Node], state: Mapping[str, object]) -> dict[str, Node]:
    """Add the tied weights that a file left out, and allow for DDP wrappers inside a model."""
    return {name: _rekeyed(node, state.get(name)) for name, node in entries.items()}


def _rekeyed(node: Node, live: object) -> Node:
    nodes = values.children(node)
    if nodes is None or values.untag(node)[0] not in ("dict", "ordered_dict"):
        return node
    if isinstance(live, nn.Module):
        changed = _for_module(nodes, live)
    elif isinstance(live, Mapping):
        changed = {key: _rekeyed(child, live.get(key)) for key, child in nodes.items()}
    else:
        return node
    return node if changed == nodes else values.mapping_node(changed)


def _for_module(stored: dict[str, Node], module: nn.Module) -> dict[str, Node]:
    state = objects.module_state(module)
    live = {key: state[original] for original, key in objects.plain_keys(module, state).items()}
    nodes = dict(stored)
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
