"""Copies any value into plain values and tensors, and makes watches that notice its next change."""

import enum
import io
import marshal
import socket
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from functools import cache, cached_property, partial
from itertools import chain
from types import MemberDescriptorType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import Dataset
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from paft.checkpoint.internal import DTYPES, generators
from paft.compat import cpython
from paft.compat.modules import buffers_of, parameters_of
from paft.compat.tensors import local, versions
from paft.training.state import encoding, watches
from paft.training.state.encoding import ATOMS, OPAQUE, Encoded
from paft.training.state.watches import ContainerWatch, TensorWatch, ValueWatch, Watch

NameOf = Callable[[object], Encoded | None]

_BLOCK = 512  # items; it decides only how much is encoded again when a long container changes
_MARSHALLED = frozenset({type(None), bool, int, float, complex, str, bytes})
# These run the loop, load its data or report on it, and each process has its own.
_SERVICES = {"lightning", "pytorch_lightning", "lightning_fabric", "accelerate", "datasets"}
_SERVICES |= {"wandb", "mlflow", "tensorboard", "tensorboardX", "tqdm", "rich", "matplotlib"}
_SERVICE_BASES = {"Trainer", "PreTrainedTokenizerBase", "ProcessorMixin", "CardData"}
_RESOURCES = (type(threading.Lock()), type(threading.RLock()), threading.Thread, threading.Event)
_HANDLES = (*_RESOURCES, io.IOBase, socket.socket)


class Encoder:
    def __init__(
        self,
        name_of: NameOf,
        earlier: Mapping[object, Any],
        *,
        lazy: bool,
        above: dict[int, object] | None = None,
    ) -> None:
        """``name_of`` returns a reference for an object that is stored elsewhere, such as a module.

        ``earlier`` is the ``reusable`` of the value's previous encoder. Without ``lazy``, tensors
        are copied at once, and not at their next write.
        """
        self._name_of, self._earlier, self._lazy = name_of, earlier, lazy
        self._starts = {id(b.items[0]): b for b in earlier.values() if type(b) is _Block}
        self.reusable: dict[object, Any] = {}
        self.watches: list[Watch] = []
        self.tensors: list[Tensor] = []
        self.copies: list[Tensor] = []  # the encoded value's copies of those, and of arrays
        self.foreign: list[object] = []  # objects that another process could not decode
        self.has_generators = False
        self._pieces: dict[int, list[Any]] = {}  # the cached codes, by an encoded part's id
        self._above = {} if above is None else above  # by id, the current value's ancestors

    def encode(self, value: Any) -> Encoded:
        kind = type(value)
        if kind in ATOMS or isinstance(value, np.number | np.bool_):
            return value
        plain = kind in encoding.SEQUENCES or kind in encoding.MAPPINGS
        if not plain and (named := self._name_of(value)) is not None:
            return self._opaque(value) if named == OPAQUE else named
        if id(value) in self._above:  # a pointer to a parent, which only the script can set
            return self._opaque(next(reversed(self._above.values())))
        self._above[id(value)] = value
        encoded = self._container(value) if plain else self._other(value)
        self._above.popitem()
        return encoded

    def finish(self) -> None:
        """Drop the previous encoder's parts, or each encoder would keep all earlier ones alive."""
        self._earlier, self._starts = {}, {}

    def code(self, encoded: Encoded) -> bytes:
        """Return bytes to hash, which are equal for equal encoded values in every process."""
        kind, pieces = type(encoded), self._pieces.get(id(encoded))
        if kind in _MARSHALLED:
            return marshal.dumps(encoded, 2)
        if isinstance(encoded, Tensor):
            return pieces[0].code if pieces else watches.code_of(encoded)
        if isinstance(encoded, set | frozenset):  # whose order differs between processes
            return b"{%d}" % sum(map(xxh3_64_intdigest, map(str.encode, map(repr, encoded))))
        if isinstance(encoded, np.ndarray):
            return xxh3_128_digest(encoded.tobytes())
        if not isinstance(encoded, dict | list | tuple | deque):
            return repr(encoded).encode()
        items = chain(encoded, encoded.values()) if isinstance(encoded, dict) else encoded
        codes = [piece.code for piece in pieces] if pieces else map(self.code, items)
        return kind.__name__.encode() + xxh3_128_digest(b"".join(codes))

    def forget_codes(self) -> None:
        """Drop the cached codes of tensors. A flipped bit changes a tensor and its lazy copy."""
        for piece in self.reusable.values() if self.copies else ():
            piece.forget_codes()

    def _opaque(self, value: object) -> Encoded:
        self.foreign.append(value)
        return OPAQUE

    def _container(self, value: Any) -> Encoded:
        if isinstance(value, tuple | frozenset):
            keys, items = [], list(value)
        else:
            self.watches.append(contents := ContainerWatch(value))
            keys, items = contents.keys, contents.items
        base = watches.base_of(value)
        if isinstance(value, set | frozenset):
            if not (ATOMS.issuperset(map(type, items)) or all(map(encoding.is_plain, items))):
                return self._opaque(value)
            return frozenset(items) if base is object else set(items)
        if not ATOMS.issuperset(map(type, keys)) and not all(map(self._is_key, keys)):
            return self._opaque(value)
        blocks: list[_Block] = []
        if len(items) < _BLOCK:
            keys, items = list(map(self.encode, keys)), list(map(self.encode, items))
        else:
            keys, items = self._in_blocks(keys, blocks), self._in_blocks(items, blocks)
        encoded: Any = value if type(value) in (*encoding.SEQUENCES, *encoding.MAPPINGS) else base()
        if isinstance(value, dict):
            if type(value) is not defaultdict:
                encoded = type(encoded)()
            elif value.default_factory in (int, float, list, dict, set):
                encoded = defaultdict(value.default_factory)
            else:
                encoded = {}
            watches.refill(encoded, items, keys)
        else:
            encoded = items if type(encoded) is list else encoding.like(encoded, items)
        if blocks:
            self._pieces[id(encoded)] = blocks
        return encoded

    def _is_key(self, key: object) -> bool:
        simple = encoding.is_plain(key) or isinstance(key, enum.Enum)
        return simple or encoding.tag(self._name_of(key)) == "paft:ref"

    def _in_blocks(self, items: list[Any], blocks: list["_Block"]) -> list[Encoded]:
        """Encode a long container in blocks, and reuse the unchanged ones, so growth is cheap."""
        encoded: list[Encoded] = []
        for run in self._runs(items):
            key = cpython.addresses(run)
            block = self.reusable.get(key)
            if block is None:
                block = self._earlier.get(key)
                if block is None or block.has_changed():
                    block = block or self._starts.get(id(run[0]))
                    earlier = block.encoder.reusable if block else {}
                    encoder = Encoder(self._name_of, earlier, lazy=self._lazy, above=self._above)
                    block = _Block(run, encoder)
                self.reusable[key] = block
                self.watches += [block] if block.encoder.watches else []
                self.tensors += block.encoder.tensors
                self.copies += block.encoder.copies
                self.foreign += block.encoder.foreign
                self.has_generators |= block.encoder.has_generators
            blocks.append(block)
            encoded += block.encoded
        return encoded

    def _runs(self, items: list[Any]) -> Iterator[list[Any]]:
        """Cut items into blocks. A queue loses its first items, so cut where a known block
        began."""
        start = next((at for at, item in enumerate(items[:_BLOCK]) if id(item) in self._starts), 0)
        if start:
            yield items[:start]
        yield from (items[at : at + _BLOCK] for at in range(start, len(items), _BLOCK))

    def _other(self, value: Any) -> Encoded:
        if isinstance(value, Tensor):
            return self._tensor(value)
        if isinstance(value, np.ndarray):
            return self._array(value)
        if generators.is_generator(value):
            self.has_generators = True
            self.foreign += [] if generators.is_plain(value) else [value]
            read, write = partial(generators.state_of, value), partial(generators.load, value)
            self.watches.append(watch := ValueWatch(read, write, encoding.same))
            return "paft:generator", watch.was
        return self._module(value) if isinstance(value, nn.Module) else self._object(value)

    def _tensor(self, value: Tensor) -> Encoded:
        if not encoding.is_storable(value):
            return self._opaque(value)
        if not value.is_inference():
            self.tensors.append(value)
        if value.layout is not torch.strided:
            return self._sparse(value)
        watch = self.reusable.get(id(value))
        if watch is None:
            watch = self._earlier.get(id(value))
            if watch is None or watch.has_changed():
                watch = TensorWatch(value, lazy=self._lazy)
            self.watches.append(watch)
            self.copies.append(watch.copy)
            self.reusable[id(value)], self._pieces[id(watch.copy)] = watch, [watch]
        return watch.copy

    def _sparse(self, value: Tensor) -> Encoded:
        pairs = local(value).to_sparse_coo().coalesce()
        indices, values = pairs.indices().clone(), TensorWatch(pairs.values(), lazy=False)
        encoded = "paft:sparse", str(value.layout).removeprefix("torch."), value.shape, indices
        self.copies += [indices, values.copy]
        self.watches.append(values)
        if not value.is_inference():
            decode = partial(
                encoding.Decoder({}, in_place=False).decode, (*encoded, values.copy), None
            )
            undo = lambda _: value.detach().copy_(decode())  # noqa: E731
            self.watches.append(ValueWatch(partial(versions, [value]), undo, encoding.same))
        return (*encoded, values.copy)

    def _array(self, value: Any) -> Encoded:
        """numpy does not count writes, so a writable array is watched by comparing its bytes."""
        numbers = value.dtype.name in DTYPES and value.dtype.isnative
        if isinstance(value, np.memmap) or not (numbers or value.dtype.kind in "OSU"):
            return self._opaque(value)
        copy = np.array(value, order="C")
        if value.flags.writeable:
            write = lambda _: np.copyto(value, copy)  # noqa: E731
            self.watches.append(ValueWatch(tuple, write, lambda *_: _same_arrays(value, copy)))
        if not numbers:
            return "paft:items", copy.dtype.str, copy.shape, self.encode(copy.ravel().tolist())
        self.copies.append(torch.from_numpy(copy))
        return "paft:array", self.copies[-1]

    def _module(self, value: nn.Module) -> Encoded:
        """Encode a module that the inventory lacks, because the script made it during the run."""
        parts = list(value.modules())
        like = self._name_of(encoding.Like(value))
        self.foreign += [] if like else [value]
        tables = (table(part) for part in parts for table in (vars, parameters_of, buffers_of))
        self.watches += [ContainerWatch(table) for table in tables if isinstance(table, dict)]
        tensors = {key: self.encode(part) for key, part in encoding.tensors_of(value).items()}
        flags = [part.training for part in parts], [p.requires_grad for p in value.parameters()]
        return "paft:module", tensors, like, *flags

    def _object(self, value: Any) -> Encoded:
        kind: type = type(value)
        name = encoding.class_name(kind)
        if not encoding.can_be_made(kind):
            self.foreign.append(value)
        if isinstance(value, enum.Enum):
            return "paft:enum", name, value.name
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return "paft:fields", name, list(map(self.encode, value))
        is_container, slots = isinstance(value, watches.CONTAINERS), _slots(kind)
        table = getattr(value, "__dict__", None)
        if _serves_the_process(value, table or {}) or not (
            is_container or slots or table is not None
        ):
            return self._opaque(value)
        fields = {} if table is None else self._container(table)
        if not (is_container or slots):
            return "paft:object", name, fields

        def read() -> list[Any]:
            return [getattr(value, slot, encoding.UNSET) for slot in slots]

        def write(items: list[Any]) -> None:
            encoding.set_slots(value, dict(zip(slots, items, strict=True)))

        self.watches += [ValueWatch(read, write, watches.same_objects)] if slots else []
        filled = {
            s: self.encode(v) for s, v in zip(slots, read(), strict=True) if v is not encoding.UNSET
        }
        return "paft:object", name, fields, filled, self._container(value) if is_container else None


class _Block:
    """Consecutive items of a long container, with their own encoder."""

    def __init__(self, items: list[Any], encoder: Encoder) -> None:
        self.items, self.encoder = items, encoder
        kinds = set(map(type, items))
        self._marshalled = kinds <= _MARSHALLED
        self.encoded = items if kinds <= ATOMS else list(map(encoder.encode, items))
        encoder.finish()

    @cached_property
    def code(self) -> bytes:
        """Join the items' codes, so that the result does not depend on where blocks begin."""
        if self._marshalled:
            return marshal.dumps(self.encoded, 2)[len(marshal.dumps([], 2)) :]
        return b"".join(map(self.encoder.code, self.encoded))

    def forget_codes(self) -> None:
        if self.encoder.copies:
            vars(self).pop("code", None)
            self.encoder.forget_codes()

    def has_changed(self) -> bool:
        return watches.any_changed(self.encoder.watches)

    def undo(self) -> None:
        watches.undo_all(self.encoder.watches)


def _serves_the_process(value: object, table: Mapping[str, object]) -> bool:
    """Whether it is a loader, a logger or the like, which holds nothing that a model learns."""
    kind: type = type(value)
    if isinstance(value, Optimizer | Dataset | type) or encoding.is_machinery(kind):
        return True
    is_service, is_installed = _home(kind)
    if is_service:
        return not isinstance(value, dict)
    return is_installed and any(isinstance(part, _HANDLES) for part in table.values())


@cache
def _home(kind: type) -> tuple[bool, bool]:
    """Return whether the class is one of the services, and whether it is from an installed
    package."""
    libraries = {*_SERVICES, "transformers", "huggingface_hub"}
    bases = {base.__name__ for base in kind.__mro__ if encoding.package_of(base) in libraries}
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    is_service = encoding.package_of(kind) in _SERVICES or not bases.isdisjoint(_SERVICE_BASES)
    return is_service, "-packages/" in file


@cache
def _slots(kind: type) -> list[str]:
    members = (
        item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items()
    )
    return [name for name, member in members if isinstance(member, MemberDescriptorType)]


def _same_arrays(live: Any, copy: Any) -> bool:
    now = np.ascontiguousarray(live)
    size = copy.nbytes
    return now.nbytes == size and cpython.same_bytes(now.ctypes.data, copy.ctypes.data, size)
