"""Read a `torch.distributed.checkpoint` folder without running anything that it holds.

Its `.metadata` is a pickle, which torch loads unchecked and `weights_only` cannot read. Here the
opcodes only build inert records: no class is imported and no function is called. paft never imports
`pickle`, whose `Unpickler` allocates whatever a file asks for, even with classes that do nothing.
"""

import io
import pickletools
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import CheckpointError
from ..memory.pages import Budget
from ..store.chunks import Progress
from ..store.format import MAX_MANIFEST_BYTES
from . import pickled

METADATA = ".metadata"

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_LITERALS = ("BININT", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BIN", "BINBYTES")
_TUPLES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


@dataclass(eq=False)
class _Inert:
    """Stands for a class or function, or for what a call of it would have made."""

    name: str
    arguments: Any = ()
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)


def _records(data: bytes) -> Any:
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}

    def take(count: int) -> list[Any]:
        return [stack.pop() for _ in range(count)][::-1]

    for opcode, argument, _ in pickletools.genops(data):
        name = opcode.name
        if name in _CONSTANTS or name.startswith(_LITERALS):
            stack.append(_CONSTANTS.get(name, argument))
        elif name in ("EMPTY_DICT", "EMPTY_LIST"):
            stack.append({} if name == "EMPTY_DICT" else [])
        elif name == "MARK":
            marks.append(len(stack))
        elif name in _TUPLES or name == "TUPLE":
            stack.append(
                tuple(take(len(stack) - marks.pop() if name == "TUPLE" else _TUPLES[name]))
            )
        elif name in ("APPEND", "APPENDS"):
            items = take(1 if name == "APPEND" else len(stack) - marks.pop())
            stack[-1].extend(items)
        elif name in ("SETITEM", "SETITEMS"):
            items = take(2 if name == "SETITEM" else len(stack) - marks.pop())
            _mapping(stack[-1]).update(zip(items[::2], items[1::2], strict=True))
        elif name in ("MEMOIZE", "BINPUT", "LONG_BINPUT"):
            memo[len(memo) if name == "MEMOIZE" else argument] = stack[-1]
        elif name in ("BINGET", "LONG_BINGET"):
            stack.append(memo[argument])
        elif name in ("GLOBAL", "STACK_GLOBAL"):
            stack.append(_Inert(".".join(argument.split() if argument else take(2))))
        elif name in ("REDUCE", "NEWOBJ"):
            called, arguments = take(2)
            stack.append(_Inert(called.name, arguments))
        elif name == "BUILD":
            state = stack.pop()
            stack[-1].state = state
        elif name not in ("PROTO", "FRAME", "STOP"):
            raise ValueError(f"it holds the unexpected opcode {name}")
    return stack.pop()


def _mapping(value: Any) -> Any:
    return value.items if isinstance(value, _Inert) else value


def _size(record: _Inert) -> tuple[int, ...]:
    return tuple(record.arguments[0])


def read(folder: Path, skip: Collection[str], progress: Progress) -> dict[str, Any]:
    """The nested state, with whole tensors, and without the top-level entries in `skip`."""
    if (folder / METADATA).stat().st_size > MAX_MANIFEST_BYTES:
        raise CheckpointError(f"{folder / METADATA} is over the limit of 1 GiB")
    try:
        return _read(folder, _records((folder / METADATA).read_bytes()).state, skip, progress)
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
        raise CheckpointError(
            f"{folder} is damaged, or is not a torch.distributed.checkpoint: {error!r}"
        ) from None


def _read(folder: Path, metadata: Any, skip: Collection[str], progress: Progress) -> dict[str, Any]:
    described = _mapping(metadata["state_dict_metadata"])
    planned = _mapping(metadata.get("planner_data")) or {}
    paths = {key: planned.get(key, (key,)) for key in described}
    places = {
        (index.state["fqn"], _size(offset) if (offset := index.state.get("offset")) else None): at
        for index, at in _mapping(metadata["storage_data"]).items()
        if paths[index.state["fqn"]][0] not in skip
    }
    done, total = 0, sum(at.state["length"] for at in places.values())

    def item(key: str, offset: tuple[int, ...] | None) -> Any:
        nonlocal done
        at = places[key, offset].state
        value = _item(folder, at, key, paths[key][0])
        progress(done := done + at["length"], total)
        return value

    budget = Budget()
    state: dict[Any, Any] = {}
    for key, record in described.items():
        if paths[key][0] in skip:
            continue
        *parents, last = paths[key]
        parent = state
        for part in parents:
            parent = parent.setdefault(part, {})
        if record.name.endswith("BytesStorageMetadata"):
            parent[last] = item(key, None)
            continue
        shape, properties = _size(record.state["size"]), record.state["properties"].state
        kind = properties["dtype"] if isinstance(properties, dict) else properties[0]
        whole = parent[last] = budget.empty(kind.name.removeprefix("torch."), shape)
        filled = 0
        for chunk in record.state["chunks"]:
            offset, sizes = _size(chunk.state["offsets"]), _size(chunk.state["sizes"])
            box = whole[tuple(slice(at, at + n) for at, n in zip(offset, sizes, strict=True))]
            if box.numel():
                filled += box.copy_(item(key, offset).detach().reshape(box.shape)).numel()
        if filled != whole.numel():
            raise ValueError(f"the shards of {key} do not cover it")
    return {name: _containers(value) for name, value in state.items()}


def _item(folder: Path, at: dict[str, Any], key: str, entry: str) -> Any:
    name = at["relative_path"]
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise ValueError(f"{name} lies outside the folder")
    if at.get("transform_descriptors") or not name.endswith(".distcp"):
        raise CheckpointError(f"{folder} was not written with FileSystemWriter's default format")
    if not 0 <= at["length"] <= (folder / name).stat().st_size - at["offset"]:
        raise ValueError(f"{name} is cut short")
    with (folder / name).open("rb") as file:
        file.seek(at["offset"])
        data = io.BytesIO(file.read(at["length"]))
    try:
        return pickled.load(data)
    except Exception:  # Bad bytes raise errors of many kinds.
        raise CheckpointError(
            f"{key!r} in {folder} is damaged, or is an object that only running pickled code "
            f"could load; leave it out with --skip {entry}"
        ) from None


def _containers(value: Any) -> Any:
    """Undo the flattening, which numbers the items of lists and turns all keys into text."""
    if type(value) is not dict or not value:
        return value
    items = {key: _containers(child) for key, child in value.items()}
    if all(type(key) is int for key in items):
        if max(items) > 2 * len(items) + 1000:
            raise ValueError("a list is mostly missing")
        return [items.get(index, {}) for index in range(max(items) + 1)]  # Empty dicts vanish.
    if all(type(key) is str and key.isdecimal() and str(int(key)) == key for key in items):
        return {int(key): child for key, child in items.items()}
    return items
