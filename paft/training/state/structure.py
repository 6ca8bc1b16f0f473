"""Records a job's shape: its modules, parameters, buffers and parameter groups, and which train.

A restarted script builds the shape that the run began with. The changes since then are stored, so
that the replica can repeat them before it loads a state.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from weakref import WeakSet, ref

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from paft.compat.modules import buffers_of, children_of, non_persistent, parameters_of
from paft.compat.tensors import is_dtensor
from paft.training.state.encoding import class_name, classes_named, undefined
from paft.training.state.watches import ChangeDetector

Shape = dict[str, dict[int, Any]]  # "modules", "parameters" and "groups", each by number


class Structure:
    """Numbers modules and parameters. Those that the run began with keep the first numbers."""

    def __init__(
        self,
        roots: Sequence[nn.Module],
        loose: Sequence[Tensor],
        optimizers: Sequence[Optimizer],
        local: WeakSet[nn.Module],
    ) -> None:
        """``loose`` are parameters that are in no module."""
        self._roots, self._loose, self._optimizers = roots, loose, optimizers
        self._first: dict[str, list[ref[Any]]] = {"modules": [], "parameters": []}
        self._initial: Shape = {}
        self.local = local  # modules that each process makes for itself
        self._initial, numbered = self._describe()
        self._first = {kind: list(map(ref, things)) for kind, things in numbered.items()}
        self.watch()

    def close(self) -> None:
        """``Module.to`` cannot move a sharded parameter to which there is a weak reference."""
        self._first["parameters"] = []

    def watch(self) -> None:
        modules = dict.fromkeys(part for root in self._roots for part in root.modules())
        tables: list[dict[str, Any]] = [children_of(module) for module in modules]
        # FSDP2 swaps a module's parameters for gathered ones while it computes.
        plain = [t for t in map(parameters_of, modules) if not any(map(is_dtensor, t.values()))]
        self._parameters = [p for table in plain for p in table.values() if p is not None]
        self._buffered = [(module, buffers_of(module)) for module in modules]
        self._sees_all = len(plain) == len(modules)
        self._latest: tuple[object, Shape] | None = None  # `changes`, with its `_sizes`
        tables += plain
        slots = [(table, name) for table in tables for name in table]
        self.detector = ChangeDetector(tables, slots, views=[_Trained(self._optimizers)])

    def changes(self) -> Shape:
        """Describe what differs from the shape that the script began with.

        Every snapshot asks, so the answer is kept until a tensor's size or a table changes.
        """
        sizes = self._sizes() if self._sees_all and not self.detector.has_changed() else None
        if sizes and self._latest and self._latest[0] == sizes:
            return self._latest[1]
        changes = {
            kind: {n: each for n, each in parts.items() if each != self._initial[kind].get(n)}
            for kind, parts in self._describe()[0].items()
        }
        self._latest = sizes, changes if any(changes.values()) else {}
        return self._latest[1]

    def conform(self, changes: Shape) -> None:
        """Rebuild the live modules and parameter groups as ``changes`` describes them."""
        shape = {kind: {**parts, **changes.get(kind, {})} for kind, parts in self._initial.items()}
        made: dict[tuple[str, int], Any] = {}
        device = next((p.device for root in self._roots for p in root.parameters()), None)

        def find(kind: str, number: int | None) -> Any:
            if number is not None and (kind, number) not in made:
                first = self._first[kind]
                live = first[number]() if number < len(first) else None
                if kind == "parameters":
                    tensor = _tensor(live, shape[kind][number], device)
                    made[kind, number] = nn.Parameter(tensor, False) if live is None else tensor
                else:
                    made[kind, number] = (
                        _new_module(shape[kind][number][0]) if live is None else live
                    )
                    fill(made[kind, number], *shape[kind][number][1:])
            return None if number is None else made[kind, number]

        def fill(module: nn.Module, parameters: Any, buffers: Any, children: Any) -> None:
            _arrange(parameters_of(module), {name: find("parameters", n) for name, n in parameters})
            _arrange(children_of(module), {name: find("modules", n) for name, n in children})
            for name in _buffers(module).keys() - dict(buffers).keys():
                del buffers_of(module)[name]
            for name, described in buffers:
                buffers_of(module)[name] = _tensor(buffers_of(module).get(name), described, device)
                non_persistent(module).discard(name)
            for name in (*parameters_of(module), *children_of(module), *buffers_of(module)):
                vars(module).pop(name, None)

        for number in range(len(self._roots)):
            find("modules", number)
        for number, optimizer in enumerate(self._optimizers):
            groups, stored = optimizer.param_groups, shape["groups"][number]
            groups[len(stored) :] = []
            groups += [dict(optimizer.defaults) for _ in stored[len(groups) :]]
            for group, members in zip(groups, stored, strict=True):
                group["params"] = [find("parameters", member) for member in members]

    def _sizes(self) -> object:
        """All that decides the shape, and that the detector does not watch."""
        return (
            list(map(_described, (*self._parameters, *self._loose))),
            [(module, _buffers(module)) for module, buffers in self._buffered if buffers],
            [[len(group["params"]) for group in each.param_groups] for each in self._optimizers],
        )

    def _describe(self) -> tuple[Shape, dict[str, list[Any]]]:
        shape: Shape = {"modules": {}, "parameters": {}}
        things = {kind: [each() for each in first] for kind, first in self._first.items()}
        numbers = {id(each): n for alive in things.values() for n, each in enumerate(alive)}
        pending: list[nn.Module] = []

        def number(kind: str, thing: Any) -> int | None:
            if thing is None:
                return None
            if id(thing) not in numbers:
                numbers[id(thing)] = len(things[kind])
                things[kind].append(thing)
            if (found := numbers[id(thing)]) not in shape[kind]:
                shape[kind][found] = None if kind == "modules" else _described(thing)
                if kind == "modules":
                    pending.append(thing)
            return found

        for root in self._roots:
            number("modules", root)
        for parameter in self._loose:
            number("parameters", parameter)
        for module in pending:
            own = numbers[id(module)]
            kind, _, _, children = self._initial.get("modules", {}).get(own) or (None, 0, 0, ())
            first = dict(children)
            shape["modules"][own] = (
                kind or class_name(type(module)),
                [(name, number("parameters", p)) for name, p in parameters_of(module).items()],
                sorted(_buffers(module).items()),
                [
                    (name, first[name] if child in self.local else number("modules", child))
                    for name, child in children_of(module).items()
                    if child not in self.local or name in first
                ],
            )
        shape["groups"] = {
            at: [[number("parameters", p) for p in group["params"]] for group in each.param_groups]
            for at, each in enumerate(self._optimizers)
        }
        return shape, things


class Freezing:
    """Records which parameters train. A script may change that, so it is part of the state."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._initial = {parameter: parameter.requires_grad for parameter in parameters}
        self._frozen = [parameter for parameter in parameters if not parameter.requires_grad]

    def follow(self, parameters: Sequence[Tensor]) -> None:
        """Take a new list of parameters. A new parameter counts as frozen until now."""
        frozen, known = set(self._frozen), self._initial
        self._initial = {parameter: known.get(parameter, False) for parameter in parameters}
        self._frozen = [p for p in parameters if p in frozen or p not in known]

    def frozen(self) -> list[Tensor]:
        """Return the parameters whose gradients are not summed: the same list, unless they differ.

        A parameter that was once trainable stays in the sum, because loops freeze and unfreeze
        parts between their passes.
        """
        if any(parameter.requires_grad for parameter in self._frozen):
            self._frozen = [parameter for parameter in self._frozen if not parameter.requires_grad]
        return self._frozen

    def changes(self) -> dict[str, list[int]]:
        """Return the positions of the parameters that differ from the script's start."""
        frozen, pairs = set(self._frozen), list(enumerate(self._initial.items()))
        changes = {
            "flipped": [at for at, (p, trained) in pairs if p.requires_grad != trained],
            "thawed": [at for at, (p, trained) in pairs if not trained and p not in frozen],
        }
        return changes if any(changes.values()) else {}

    def adopt(self, changes: Mapping[str, Sequence[int]]) -> None:
        flipped, unfrozen = set(changes.get("flipped", ())), set(changes.get("thawed", ()))
        pairs = list(enumerate(self._initial.items()))
        for at, (parameter, trained) in pairs:
            parameter.requires_grad = trained != (at in flipped)
        self._frozen = [p for at, (p, trained) in pairs if not trained and at not in unfrozen]


class _Trained:
    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers

    def __iter__(self) -> Iterator[Tensor]:
        groups = (group for each in self._optimizers for group in each.param_groups)
        return iter([parameter for group in groups for parameter in group["params"]])


def _buffers(module: nn.Module) -> dict[str, Any]:
    """Describe the buffers that the module's ``state_dict`` holds and a checkpoint can store."""
    return {
        name: _described(buffer)
        for name, buffer in buffers_of(module).items()
        if buffer is not None and buffer.layout is torch.strided
        if name not in non_persistent(module)
    }


def _described(tensor: Tensor) -> tuple[torch.Size, torch.dtype] | None:
    return None if nn.parameter.is_lazy(tensor) else (tensor.shape, tensor.dtype)


def _tensor(live: Any, described: Any, device: torch.device | None) -> Any:
    if described is None or (live is not None and _described(live) == described):
        return live
    shape, dtype = described
    if nn.parameter.is_lazy(live):
        live.materialize(shape, dtype=dtype)
        return live
    fresh = torch.zeros(shape, dtype=dtype, device=device if live is None else live.device)
    if not isinstance(live, nn.Parameter):
        return fresh
    live.grad, live.data = None, fresh
    return live


def _new_module(name: str) -> nn.Module:
    """Make an empty module of a class that the script has defined, without running its code."""
    kind = next((kind for kind in classes_named(name) if issubclass(kind, nn.Module)), None)
    if kind is None:
        raise undefined("added a module", name)
    module = object.__new__(kind)
    nn.Module.__init__(module)
    return module


def _arrange(table: dict[str, Any], wanted: Mapping[str, Any]) -> None:
    if list(table) != list(wanted):
        table.clear()
    table.update(wanted)
