"""Copies of whatever a module holds, as plain values and tensors that can be compared and stored.

A *form* is such a copy. What has no plain equal is a tuple that starts with a tag.
"""

import copy
import dataclasses
import enum
import inspect
import sys
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import PosixPath
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import Dataset

from paft.checkpoint.state import generators
from paft.checkpoint.state.layout import DTYPES
from paft.collectives import packing
from paft.compat.tensors import is_dtensor

Form: TypeAlias = Any

ATOMS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, PosixPath, torch.dtype, torch.Size}
)
OPAQUE = ("paft:opaque",)  # stands for whatever the receiver has in its place
_MAPPINGS = (dict, OrderedDict, Counter, defaultdict)
_SEQUENCES = (list, tuple, deque, set, frozenset)
_NAMESPACES = (SimpleNamespace, Namespace)
# Their objects belong to the process, and hold nothing that a model learns.
_MACHINERY = sys.stdlib_module_names - {"__main__"} | {"torch", "paft", "numpy"}
_DEEPEST = 8
LARGEST_ACTIVATION = 1 << 20  # bytes of a tensor that is part of a batch's graph


class TooLargeError(Exception):
    """Looking at all of it after every batch would cost more than it is worth."""


class Freezer:
    """Makes one value's form, and notes what must be watched to know when that is out of date."""

    def __init__(self, name_of: Callable[[object], Form | None], items: int, room: float) -> None:
        """``name_of`` gives the form of what is held elsewhere. Tensors past ``room`` bytes are
        not copied."""
        self._name_of, self._items, self._room = name_of, items, room
        self.containers: list[Any] = []
        self.tensors: list[Tensor] = []
        self.copies: list[Tensor] = []  # what the form holds of them
        self.foreign: list[object] = []  # what another process could not make from the form
        self.unversioned = False  # only its values can tell whether it has changed
        self.aliased = False

    def freeze(self, value: Any, depth: int = 0) -> Form:
        kind = type(value)
        self._spend(1)
        if kind in ATOMS or isinstance(value, np.number | np.bool_):
            return value
        if depth > _DEEPEST:
            return self._opaque(value)
        if kind in _SEQUENCES:
            return self._sequence(value, depth + 1)
        if kind in _MAPPINGS:
            return self._mapping(value, depth + 1)
        if (named := self._name_of(value)) is not None:
            return self._opaque(value) if named == OPAQUE else named
        if isinstance(value, Tensor):
            return self._tensor(value)
        if kind is np.ndarray and value.dtype.name in DTYPES and value.dtype.isnative:
            self.unversioned |= value.nbytes <= self._room
            return "paft:array", self._copy(torch.from_numpy(np.require(value, None, ["C", "W"])))
        if generators.is_generator(value):
            self.unversioned = True
            self.foreign.append(value)
            return "paft:generator", generators.state_of(value)
        return self._object(value, depth + 1)

    def _spend(self, items: float) -> None:
        self._items -= items  # type: ignore[assignment]
        if self._items < 0:
            raise TooLargeError

    def _opaque(self, value: object) -> Form:
        self.foreign.append(value)
        return OPAQUE

    def _sequence(self, value: Any, depth: int) -> Form:
        self._spend(len(value) / 10)
        if not isinstance(value, tuple | frozenset):
            self.containers.append(value)
        if ATOMS.issuperset(map(type, value)):
            return copy.copy(value)
        if isinstance(value, set | frozenset):
            return self._opaque(value)
        return like(value, [self.freeze(item, depth) for item in value])

    def _mapping(self, value: dict[Any, Any], depth: int) -> Form:
        self.containers.append(value)
        form: dict[Any, Any] = type(value)()
        if isinstance(value, defaultdict):
            plain = value.default_factory in (int, float, list, dict, set)
            form = defaultdict(value.default_factory) if plain else {}
        for key, item in value.items():
            frozen = self.freeze(key, depth)
            if type(key) not in ATOMS and tag(frozen) != "paft:ref" and not _is_plain(key):
                return self._opaque(value)
            form[frozen] = self.freeze(item, depth)
        return form

    def _tensor(self, value: Tensor) -> Form:
        if nn.parameter.is_lazy(value) or value.is_meta or value.is_nested:
            return self._opaque(value)
        part = packing.local(value)
        known = type(part) is Tensor and str(part.dtype).removeprefix("torch.") in DTYPES
        activation = value.grad_fn is not None and part.numel() * part.itemsize > LARGEST_ACTIVATION
        if not known or activation:
            return self._opaque(value)
        if value.is_inference():
            self.unversioned = True
        else:
            self.tensors.append(value)
        if part.layout is torch.strided:
            return self._copy(part)
        pairs = part.to_sparse_coo().coalesce()
        layout = str(part.layout).removeprefix("torch.")
        indices, values = self._copy(pairs.indices()), self._copy(pairs.values())
        return "paft:sparse", layout, part.shape, indices, values

    def _copy(self, tensor: Tensor) -> Tensor:
        if tensor.nbytes <= self._room:
            self._room -= tensor.nbytes
            tensor = tensor.clone()
        else:
            self.aliased = True
        self.copies.append(tensor)
        return tensor

    def _object(self, value: Any, depth: int) -> Form:
        kind, name = type(value), class_name(type(value))
        if isinstance(value, nn.Module):  # kept out of its owner's sight, as averages often are
            self.foreign.append(value)
            held = dict(value.named_parameters()) | dict(value.named_buffers())
            return "paft:module", {key: self.freeze(part, depth) for key, part in held.items()}
        if _find(name) is not kind:
            self.foreign.append(value)
        if isinstance(value, enum.Enum):
            return "paft:enum", name, value.name
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return "paft:fields", name, [self.freeze(item, depth) for item in value]
        machinery = kind.__module__.partition(".")[0] in _MACHINERY and kind not in _NAMESPACES
        apart = (Optimizer, Dataset, Mapping, type)
        if machinery or isinstance(value, apart) or not hasattr(value, "__dict__"):
            return self._opaque(value)
        return "paft:object", name, self._mapping(vars(value), depth)


class Thawer:
    """Makes live values of forms, in the live objects themselves wherever they fit."""

    def __init__(self, named: Mapping[str, object], *, in_place: bool) -> None:
        """Without ``in_place``, a tensor that differs is replaced, and not written."""
        self._named, self._in_place = named, in_place

    def thaw(self, form: Form, live: Any) -> Any:
        if isinstance(form, Tensor):
            return self._tensor(form, live)
        if tag(form):
            return self._tagged(form, live)
        if isinstance(form, dict):
            return self._mapping(form, live)
        if type(form) not in _SEQUENCES:
            return form
        held = list(live) if type(live) is type(form) else []
        held += [None] * (len(form) - len(held))
        items = list(map(self.thaw, form, held))
        if type(live) is not type(form) or isinstance(form, tuple | frozenset):
            return like(form, items)
        refill(live, items)
        return live

    def _mapping(self, form: dict[Any, Any], live: Any) -> Any:
        result = live if type(live) in _MAPPINGS else copy.copy(form)
        held = live if result is live else {}
        keys = [self.thaw(key, None) for key in form]
        items = map(self.thaw, form.values(), map(held.get, keys))
        refill(result, dict(zip(keys, items, strict=True)))
        return result

    def _tensor(self, form: Tensor, live: Any) -> Tensor:
        if not isinstance(live, Tensor) or live.layout is not torch.strided:
            return form.clone()
        part = packing.local(live)
        if same(form, part) and live.grad_fn is None:
            return live
        writable = self._in_place and not live.is_inference() and live.grad_fn is None
        if not writable and not is_dtensor(live):
            return form.to(live.device, copy=True)
        expanded = any(
            n > 1 and not step for n, step in zip(part.shape, part.stride(), strict=True)
        )
        if (part.shape, part.dtype) == (form.shape, form.dtype) and not expanded:
            part.copy_(form)
        else:
            live.data = form.to(live.device, copy=True)
        return live

    def _tagged(self, form: tuple[Any, ...], live: Any) -> Any:
        match form:
            case "paft:ref", name:
                return self._named.get(name, live)
            case "paft:array", values:
                array = values.cpu().numpy()
                fits = isinstance(live, np.ndarray) and live.shape == array.shape
                if not (fits and live.dtype == array.dtype and live.flags.writeable):
                    return array.copy()
                live[...] = array
            case "paft:generator", state if generators.is_generator(live):
                generators.load(live, state)
            case "paft:sparse", layout, shape, indices, values:
                pairs = torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)
                return pairs.coalesce().to_sparse(layout=getattr(torch, layout)).clone()
            case "paft:module", tensors if isinstance(live, nn.Module):
                held = dict(live.named_parameters()) | dict(live.named_buffers())
                for key in tensors.keys() & held.keys():
                    Thawer(self._named, in_place=True).thaw(tensors[key], held[key])
            case "paft:enum", name, member if kind := _class_for(name, live):
                return kind[member]
            case "paft:fields", name, items if kind := _class_for(name, live):
                return kind(*self.thaw(items, list(live) if type(live) is kind else None))
            case "paft:object", name, fields if kind := _class_for(name, live):
                live = live if type(live) is kind else kind.__new__(kind)
                self._mapping(fields, vars(live))
        return live


def tag(form: Form) -> str | None:
    first = form[0] if type(form) is tuple and form else None
    return first if type(first) is str and first.startswith("paft:") else None


def same(one: Form, other: Form, close: Callable[[Any, Any], bool] | None = None) -> bool:
    """Whether two forms are equal. ``close`` may pass numbers and tensors that are not."""
    if one is other:
        return True
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        if (one.shape, one.dtype) != (other.shape, other.dtype):
            return False
        other = other.to(one.device)
        if one.itemsize > 1 and torch.equal(one, other):
            return True
        bits = torch.equal(packing.as_bytes(one), packing.as_bytes(other))  # NaN, and rare types
        return bits or bool(close and close(one, other))
    if type(one) is not type(other):
        return bool(close and close(one, other))
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(same(one[k], other[k], close) for k in one)
    if isinstance(one, list | tuple | deque):
        pairs = zip(one, other, strict=False)
        return len(one) == len(other) and all(same(a, b, close) for a, b in pairs)
    if isinstance(one, np.ndarray):
        return np.array_equal(one, other)
    return bool(one == other or (one != one and other != other) or (close and close(one, other)))


def outline(form: Form) -> Any:
    """A form without the values of its tensors and numbers."""
    if isinstance(form, Tensor):
        return form.shape, form.dtype
    if isinstance(form, dict):
        return {key: outline(item) for key, item in form.items()}
    return list(map(outline, form)) if isinstance(form, list | tuple | deque) else type(form)


def like(sequence: Any, items: Iterable[Any]) -> Any:
    return deque(items, sequence.maxlen) if type(sequence) is deque else type(sequence)(items)


def refill(container: Any, items: Collection[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, item in items.items():  # type: ignore[attr-defined]
            container[key] = item
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


def class_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _is_plain(key: object) -> bool:
    return type(key) in ATOMS or (type(key) is tuple and all(map(_is_plain, key)))


def _class_for(name: str, live: object) -> Any:
    return type(live) if class_name(type(live)) == name else _find(name)


def _find(name: str) -> type | None:
    """A class of mere data that is already imported. A stored name must not run code."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = inspect.getattr_static(found, part, None)
    if not isinstance(found, type):
        return None
    record = issubclass(found, enum.Enum) or (
        issubclass(found, tuple) and hasattr(found, "_fields")
    )
    return found if record or found in _NAMESPACES or dataclasses.is_dataclass(found) else None
