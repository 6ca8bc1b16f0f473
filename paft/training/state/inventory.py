"""Finds the modules, parameters and optimizers in what a script gives to its job."""

import gc
from collections.abc import Iterator, Mapping
from typing import Any, cast
from weakref import WeakSet

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from xxhash import xxh3_64_hexdigest

from paft.checkpoint.internal import OWN, moments, objects
from paft.compat import modules
from paft.compat.modules import buffers_of, children_of, parameters_of
from paft.compat.tensors import is_dtensor
from paft.training.state.attributes import Key, spell
from paft.training.state.encoding import MAPPINGS, tensors_of

_PLAIN = (int, float, str, type(None))
_STRAY = (
    "the optimizer trains a parameter of shape {} that is not in the model; make the optimizer "
    "after sharding or wrapping the model, or pass every module: Job({{'a': a, 'b': b}}, ...)"
)


class Inventory:
    """The constructor raises for a model or an optimizer that a job cannot train."""

    def __init__(self, model: object, optimizer: object, state: Mapping[str, object]) -> None:
        _check_kinds(model, optimizer, state)
        self.entries: dict[str, object] = {"model": model, "optimizer": optimizer, **state}
        found = [item for name, value in self.entries.items() for item in _walk(value, name)]
        self.roots = {path: value for path, value in found if isinstance(value, nn.Module)}
        self.models = [m for path, m in self.roots.items() if path.split("/")[0] == "model"]
        # Objects other than modules whose attributes or items are tracked.
        self.others: dict[str, object] = {
            f"{n}/": v for n, v in state.items() if type(v) in MAPPINGS
        }
        self.held: dict[str, nn.Module] = {}  # second models, which only attributes reach
        self._tensors = [value for _, value in found if isinstance(value, Tensor)]
        self._find_optimizers([(p, v) for p, v in found if not isinstance(v, nn.Module)])
        self.take_stock()
        if not self.parameters:
            raise ValueError("the model has no parameters")
        if self.strays:
            raise ValueError(self.strays)
        for path, module in self.modules.items():
            for name, tensor in (*parameters_of(module).items(), *buffers_of(module).items()):
                if tensor is not None and tensor.is_meta:
                    raise ValueError(
                        f"{path}{name} is on the meta device, where it has no values; call "
                        "model.to_empty(device=...) and initialise it, and then make the optimizer"
                    )
        self._check_schedulers([value for _, value in found])
        self.fingerprint = self._fingerprint()

    def take_stock(self) -> None:
        """List the modules and parameters again, since the script may have changed them."""
        self.modules: dict[str, nn.Module] = {}  # by a path that ends in its separator
        seen: set[int] = set()
        for path, root in (self.roots | self.held).items():
            self.modules.update(_modules(root, f"{path}/", seen))
        self._fsdp: list[Any] = [m for m in self.modules.values() if modules.is_fsdp(m)]
        self.reshard()
        self.keys: dict[Tensor, Key] = {}
        for path, module in self.modules.items():
            for name, parameter in parameters_of(module).items():
                if parameter is not None:
                    self.keys.setdefault(parameter, (path, name))
        self.sharded = {path for p, (path, _) in self.keys.items() if is_dtensor(p)}
        trained = [p for each in self.optimizers for g in each.param_groups for p in g["params"]]
        stored = set(self._tensors)
        self.loose = list(dict.fromkeys(p for p in trained if p not in self.keys and p in stored))
        own: list[Tensor] = [p for model in self.models for p in model.parameters()]
        self.parameters = list(dict.fromkeys(own + trained))
        stray = next((p for p in trained if p not in self.keys and p not in stored), None)
        self.strays = "" if stray is None else _STRAY.format(list(stray.shape))

    def second_models_to_store(self) -> dict[str, nn.Module]:
        """Return the second models that have tensors of their own. A mere wrapper has none."""
        if not self.held:
            return {}
        seen = {id(part) for root in self.roots.values() for part in tensors_of(root).values()}
        found = {}
        for path, module in self.held.items():
            own = set(map(id, tensors_of(module).values())) - seen
            if own or any(map(modules.has_extra_state, module.modules())):
                found[path] = module
            seen |= own
        return found

    def reshard(self) -> None:
        """Drop the gathered parameters that FSDP2 leaves in place after an evaluation."""
        for module in self._fsdp:
            module.reshard()

    def named(self) -> dict[str, Any]:
        """Return the parameters and optimizers, which attributes may refer to by these names."""
        named: dict[str, Any] = {spell(key): parameter for parameter, key in self.keys.items()}
        for kind, things in ("parameter", self.loose), ("optimizer", self.optimizers):
            named |= {f"{kind} {number}": thing for number, thing in enumerate(things)}
        return named

    def _find_optimizers(self, found: list[tuple[str, Any]]) -> None:
        self.hidden: dict[str, Optimizer] = {}  # optimizers that no entry's state_dict covers
        given = {path: value for path, value in found if path.split("/")[0] == "optimizer"}
        given |= {path: value for path, value in found if isinstance(value, Optimizer)}
        inner = {path: objects.optimizers_in(value) for path, value in found}
        shown = {id(getattr(value, "state", None)) for value in given.values()}
        known: dict[int, Optimizer] = {}
        for path, optimizers in inner.items():
            for number, each in enumerate(optimizers):
                if type(each).__name__ == "ZeroRedundancyOptimizer":
                    raise ValueError(
                        "ZeroRedundancyOptimizer can give its state only by gathering it on one "
                        "rank, which a job cannot wait for; shard the model with fully_shard(), "
                        "which shards the optimizer's state too"
                    )
                if id(each) not in known and id(each.state) not in shown:
                    self.hidden[f"{path}/{number}"] = each
                if id(each) not in known and not moments.is_stock(each):
                    self.others[f"{path}/{number}." if number else f"{path}/"] = each
                known[id(each)] = each
            if path in given and not any(given[path] is each for each in optimizers):
                self.others[f"{path}/wrapper."] = given[path]
        self.optimizers = list(known.values())

    def _check_schedulers(self, values: list[Any]) -> None:
        # A scheduler that is left out would start again from its first rate on a healed replica.
        held = [*values, *(v for each in values for _, v in _walk(getattr(each, "__dict__", {})))]
        schedulers = [each for each in held if isinstance(each, LRScheduler)]
        schedulers += [each for each in values if hasattr(each, "get_last_lr")]
        scheduled = {id(o) for each in schedulers for o in objects.optimizers_in(each)}
        scheduled |= {id(getattr(value, "optimizer", None)) for value in values + schedulers}
        # ReduceLROnPlateau leaves no mark on its optimizer, so search the heap for it.
        kinds = ReduceLROnPlateau, Optimizer
        made = [each for each in gc.get_objects() if issubclass(type(each), kinds)]
        # The optimizers that were made before the job.
        self.earlier = WeakSet(each for each in made if isinstance(each, Optimizer))
        plateaus = (each for each in made if isinstance(each, ReduceLROnPlateau))
        given = {id(each) for each in held}
        unmarked = {id(each.optimizer) for each in plateaus if id(each) not in given}
        for optimizer in values + self.optimizers:
            left_out = modules.has_scheduler(optimizer) and id(optimizer) not in scheduled
            if left_out or id(optimizer) in unmarked:
                raise ValueError(
                    "the optimizer has a learning-rate scheduler that is not in `state`, so it "
                    "would not survive a fault; pass state={'scheduler': scheduler}"
                )

    def _fingerprint(self) -> str:
        """Describe the architecture, whatever its weights are."""
        lazy = nn.parameter.is_lazy
        shapes = [
            (name, None if lazy(tensor) else tuple(tensor.shape), str(tensor.dtype))
            for model in self.models
            for name, tensor in (*model.named_parameters(), *model.named_buffers())
        ]
        trained = [p.requires_grad for p in self.parameters]
        code = xxh3_64_hexdigest(repr((shapes, trained)).encode())[:8]
        count = sum(p.numel() for p in self.parameters if not lazy(p))
        return f"{count:,} parameters (layout {code})"


def tensors_in(value: object) -> set[Tensor]:
    """Return the tensors in nested containers, and the parameters of the modules there."""
    found = [each for _, each in _walk(value)]
    parts = [part for each in found if isinstance(each, nn.Module) for part in each.modules()]
    for part in filter(modules.is_fsdp, parts):
        cast(Any, part).reshard()
    parameters = (p for part in parts for p in part.parameters(recurse=False))
    return {*parameters, *(each for each in found if isinstance(each, Tensor))}


def _check_kinds(model: object, optimizer: object, state: Mapping[str, object]) -> None:
    def is_optimizer(value: object) -> bool:
        return objects.is_stateful(value) and bool(objects.optimizers_in(value))

    checks = (
        ("model", model, "Module", lambda value: isinstance(value, nn.Module)),
        ("optimizer", optimizer, "Optimizer", is_optimizer),
    )
    for name, given, kind, fits in checks:
        values = list(given.values()) if isinstance(given, Mapping) else [given]
        if not values or not all(map(fits, values)):
            raise TypeError(
                f"{name} must be a torch {kind} or a dict of them, not {type(given).__name__}"
            )
    for name, value in state.items():
        if name in ("model", "optimizer", OWN):
            raise ValueError(f"state[{name!r}] clashes with the job's own {name}; rename it")
        if not isinstance(value, dict) and not objects.is_stateful(value):
            raise TypeError(
                f"state[{name!r}] is a {type(value).__name__}, which cannot be updated in "
                "place; give an object with state_dict and load_state_dict, or a dict"
            )


def _walk(value: object, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the objects inside nested containers, each with its path."""
    pending: list[tuple[str, Any, frozenset[int]]] = [(path, value, frozenset())]
    while pending:
        path, held, above = pending.pop()
        if not isinstance(held, Mapping | list | tuple) or objects.is_stateful(held):
            yield path, held
        elif id(held) not in above:
            items = held.items() if isinstance(held, Mapping) else enumerate(held)
            above |= {id(held)}
            inner = [(key, v) for key, v in items if not isinstance(v, _PLAIN)]
            pending += [(f"{path}/{key}", v, above) for key, v in reversed(inner)]


def _modules(module: nn.Module, path: str, seen: set[int]) -> Iterator[tuple[str, nn.Module]]:
    """Yield each module with its path, which leaves wrappers out as a checkpoint's keys do."""
    if id(module) in seen:
        return
    seen.add(id(module))
    wrapped = modules.wrapped_by(module)
    yield (f"{path}({type(module).__name__})." if wrapped else path), module
    for name, child in children_of(module).items():
        if child is not None:
            yield from _modules(child, path if name in wrapped else f"{path}{name}.", seen)
