"""Give an import the keys of the live state. The library that wrote a file says what they mean."""

import copy
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ..errors import CheckpointError
from ..state import adapters, objects, sharding, values
from ..state.layout import KEPT, OWN, Node, TensorInfo
from . import imported_entries, modules

Read = Callable[[Collection[str]], dict[str, Tensor]]
"""Gives stored tensors, whole."""


class Fitting:
    """An import as `entries` that a `Restoration` can bind. Making one changes no live state."""

    def __init__(
        self,
        entries: Mapping[str, Node],
        infos: Mapping[str, TensorInfo],
        state: Mapping[str, object],
        read: Read,
    ) -> None:
        self.infos, self._state, self._read = dict(infos), state, read
        self.made: dict[str, Tensor] = {}  # This rank's part of what a library has converted.
        self.kept: list[str] = []  # What the import lacks, and the script's own value stands for.
        self.entries = {
            name: self._fit(node, state[name], name) if name in state and name != OWN else node
            for name, node in imported_entries.arranged(entries, infos, state).items()
        }

    def _fit(self, node: Node, live: Any, path: str) -> Node:
        if node is KEPT:
            self.kept.append(path)
        if not (nodes := values.children(node)):
            return node
        if isinstance(live, nn.Module):
            return values.mapping_node(self._for_module(nodes, live, path))
        if isinstance(live, Optimizer) and "param_groups" not in nodes:
            return self._unflattened(nodes, live) or node
        if isinstance(live, Mapping) and any(objects.stateful_objects(live)):
            fitted = {k: self._fit(child, live[k], f"{path}/{k}") for k, child in nodes.items()}
            return values.mapping_node(fitted)
        return node

    def _for_module(self, stored: dict[str, Node], module: nn.Module, path: str) -> dict[str, Node]:
        live = modules.plain_state(module)
        stored = modules.for_module(stored, module)
        if "n_averaged" not in live:  # AveragedModel's count, when only its weights are wanted
            stored.pop("n_averaged", None)
        prefix, host = _host(module)
        adapted = host is not None and adapters.has_adapters(host)
        if host is not None and not all(self._fits(stored[k], live.get(k)) for k in stored):
            own = {key.removeprefix(prefix): live[key] for key in live if key.startswith(prefix)}
            theirs = {k.removeprefix(prefix): v for k, v in stored.items() if k not in live}
            if adapted:
                theirs = _adapted(theirs, host)
            else:
                theirs |= {key: stored[prefix + key] for key in own if prefix + key in stored}
                theirs = self._converted(theirs, host, own, f"{path}/{prefix}")
            inside = {prefix + key if key in own else key: node for key, node in theirs.items()}
            outside = (k for k in stored if k in live and (adapted or not k.startswith(prefix)))
            stored = {key: stored[key] for key in outside} | inside
        stored = modules.for_module(_reprefixed(stored, live), module)
        buffers = objects.plain_keys(module, dict(module.named_buffers())).values()
        for key in set(buffers) - live.keys():  # An earlier version of the model stored these.
            stored.pop(key, None)
        parameters = dict(module.named_parameters(remove_duplicate=False))
        plain = objects.plain_keys(module, parameters)
        trained = {plain[key]: parameter.requires_grad for key, parameter in parameters.items()}
        lacking = [key for key in live if key not in stored and not trained.get(key)]
        # An adapter's file never has its base model.
        self.kept += [f"{path}/{key}" for key in lacking if not (adapted and key in trained)]
        return stored | dict.fromkeys(lacking, KEPT)

    def _fits(self, node: Node, live: object) -> bool:
        tag, name = values.untag(node)
        if tag != "tensor" or not isinstance(live, Tensor) or nn.parameter.is_lazy(live):
            return live is not None
        return self.infos[name].shape == live.shape

    def _converted(
        self, stored: dict[str, Node], model: Any, live: dict[str, Any], path: str
    ) -> dict[str, Node]:
        """Rename and convert as `from_pretrained` would, with one tensor's parts in memory."""
        from transformers import conversion_mapping
        from transformers import core_model_loading as loading

        rules = conversion_mapping.get_model_conversion_mapping(model)
        renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        nodes, parts = {}, dict[str, list[tuple[str, str]]]()
        for key in sorted(stored, key=loading.dot_natural_key):
            base = model.base_model_prefix
            new, pattern = loading.rename_source_key(key, renamings, converters, base, live)
            if new in live and pattern:
                parts.setdefault(new, []).append((key, pattern))
            else:
                nodes[new if new in live else key] = stored[key]
        for first, sources in parts.items():
            shared = next(each for each in converters if sources[0][1] in each.source_patterns)
            rule: Any = copy.deepcopy(shared)  # It collects tensors.
            tensors = self._read([values.untag(stored[key])[1] for key, _ in sources])
            for key, pattern in sources:
                rule.add_tensor(first, key, pattern, tensors[values.untag(stored[key])[1]])
            try:
                made = rule.convert(first, model=model, config=model.config)
            except Exception as error:
                raise CheckpointError(f"transformers cannot make {path}{first}: {error}") from error
            for key, value in made.items():
                whole = value[0] if isinstance(value, list) else value
                nodes[key] = self._add(f"{path}{key}", whole, live.get(key))
        return nodes

    def _add(self, name: str, whole: Tensor, live: Tensor | None) -> Node:
        dtype, name = str(whole.dtype).removeprefix("torch."), f"{name} (converted)"
        self.infos[name] = TensorInfo(name, dtype, tuple(whole.shape))
        if live is not None and sharding.is_sharded(live) and live.shape == whole.shape:
            box = zip(sharding.offset(live), sharding.local(live).shape, strict=True)
            whole = whole[tuple(slice(at, at + size) for at, size in box)].clone()
        self.made[name] = whole
        return {"tensor": name}

    def _unflattened(self, stored: dict[str, Node], optimizer: Optimizer) -> Node:
        """Undo DCP's `flatten_optimizer_state_dict`, whose keys are like `state.NAME.exp_avg`."""
        by_name: dict[str, dict[str, Node]] = {}
        for key, node in stored.items():
            owner, _, field = str(key).rpartition(".")
            by_name.setdefault(owner, {})[field] = node
        models = objects.parameters_by_path(self._state).values()
        names = {id(parameter): key for model in models for key, parameter in model.items()}
        groups, moments, count = [], dict[int, Node](), 0
        for group in optimizer.param_groups:
            own = dict(enumerate((names.get(id(p)) for p in group["params"]), count))
            described = (by_name.get(f"param_groups.{name}") for name in own.values())
            if (settings := next(filter(None, described), None)) is None:
                return None
            groups.append(values.mapping_node(settings | {"params": list(own)}))
            held = {number: by_name.get(f"state.{name}") for number, name in own.items()}
            moments |= {number: values.mapping_node(each) for number, each in held.items() if each}
            count += len(own)
        return values.mapping_node({"state": values.mapping_node(moments), "param_groups": groups})


def _host(module: nn.Module) -> tuple[str, nn.Module | None]:
    """The one model of transformers or PEFT that a module is or holds, and its keys' prefix."""
    homes = ("transformers.modeling_utils", "PreTrainedModel"), ("peft", "PeftModel")
    kinds = tuple(getattr(sys.modules[home], name) for home, name in homes if home in sys.modules)
    found: dict[str, nn.Module] = {}
    for path, each in module.named_modules():
        if isinstance(each, kinds) and not any(f"{path}.".startswith(other) for other in found):
            found[path and f"{path}."] = each
    if len(found) != 1:
        return "", None
    ((prefix, host),) = found.items()
    return objects.plain_keys(module, [f"{prefix}_"])[f"{prefix}_"][:-1], host


def _adapted(stored: dict[str, Node], model: Any) -> dict[str, Node]:
    """An import gives the keys of an adapter from a subfolder as `FOLDER/KEY`."""
    names: dict[str, str] = {}
    for adapter in model.peft_config:
        own = adapters.saved_keys(model, adapter)
        names |= {f"{adapter}/{saved}": key for saved, key in own.items()}
        names |= own if adapter == adapters.DEFAULT or len(model.peft_config) == 1 else {}
    return {names.get(key, key.rpartition("/")[2]): node for key, node in stored.items()}


def _reprefixed(stored: dict[str, Node], live: Collection[str]) -> dict[str, Node]:
    """For a model that was saved inside a wrapper, such as a LightningModule, or is in one now."""

    def prefixes(keys: Collection[str]) -> list[str]:
        parts = imported_entries.common_start(key.split(".")[:-1] for key in keys)
        return ["".join(f"{part}." for part in parts[:count]) for count in range(len(parts) + 1)]

    for old in prefixes(stored):
        for new in prefixes(live):
            renamed = {new + key.removeprefix(old): node for key, node in stored.items()}
            if all(key in live for key in renamed):
                return renamed
    return stored
