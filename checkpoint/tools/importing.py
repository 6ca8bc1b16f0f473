"""Read other tools' files and folders as a state to save."""

import re
from argparse import Namespace
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import safetensors
import torch

from .. import private
from ..errors import CheckpointError, listing
from ..state.layout import OWN
from ..store.chunks import Progress
from . import dcp, folders, lightning, pickled, renaming

Tell = Callable[[str], None]

_WRAPPERS = frozenset({private.COMPILED, private.CHECKPOINTED, private.FSDP1})
_COUNTER = re.compile(r"step|iter|epoch")
_SHARD = re.compile(r".*-\d+-of-0*(?!0|1\.)\d+\.\w+")


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def read_source(
    source: Path,
    *,
    entry: str | None = None,
    skip: Collection[str] = (),
    ties: Mapping[str, str] | None = None,
    renames: Sequence[tuple[str, str]] = (),
    progress: Progress = lambda done, total: None,
    tell: Tell = lambda text: None,
    found_step: Callable[[int], None] = lambda step: None,
) -> dict[str, Any]:
    """The state in a file or folder, in the form that `Checkpointer.restore` expects.

    It all goes under `entry`, if one is given; a bare `state_dict` goes under "model". In a
    trainer's folder, `entry` names the model. `ties` maps keys that a model's state lacks to the
    keys of the tensors that they share. Whatever is left out is told.
    """
    if source.name == dcp.METADATA:
        source = source.parent
    loops: dict[str, Any] = {}  # What a trainer kept of its own loop, by the library's name.
    try:
        if source.is_dir() and not (source / dcp.METADATA).is_file():
            value = _read_folder(source, entry or "model", skip, progress, tell)
            if loop := folders.loop_of(source, tell):
                loops["transformers"] = {"state": loop, "scaler": value.get("scaler")}
        else:
            value = _read(source, skip, progress, tell)
            if lightning.is_lightnings(value):
                found_step(int(value.get("global_step", 0)))
                loops["lightning"] = lightning.loop_of(_without(value, skip, source), tell)
                value, entry = lightning.state_of(value, entry or "model"), None
            value = _without(value, skip, source)
            if entry or _is_weights(value):
                value = {entry or "model": value}
            _tell_of_neighbours(source, tell)
    except OSError as error:
        raise CheckpointError(f"cannot read {error.filename or source}: {error.strerror}") from None
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise CheckpointError(f"{source} does not hold a dict by name; give --entry NAME for it")
    state = {name: _restorable(child, name, tell) for name, child in value.items()}
    for old, new in renames:
        renaming.rename(state, old, new, _is_weights)
    for alias, key in (ties or {}).items():
        models = [child for child in state.values() if _is_weights(child) and key in child]
        if not models:
            raise CheckpointError(f"--tie {alias}={key}: no model in {source} has {key!r}")
        for model in models:
            if alias in model and model[alias] is not model[key]:
                tell(f"left out the stored {alias}, which --tie replaces with {key}")
            model[alias] = model[key]
    return state | {OWN: {"carried": loops}} if loops else state


def tell_of_counters(state: Mapping[str, Any], tell: Tell) -> None:
    """For an import with no step. A script's counter may count from 0 or from 1, or epochs."""
    counters = [f"{k}={v}" for k, v in state.items() if type(v) is int and v and _COUNTER.search(k)]
    if counters:
        tell(f"it has {listing(counters)}, but a job will begin at step 1 unless you give --step")


def _read_folder(
    folder: Path, model: str, skip: Collection[str], progress: Progress, tell: Tell
) -> dict[str, Any]:
    parts = folders.parts(folder)
    if model != "model" and model in parts:
        raise CheckpointError(f"{parts[model]} already takes the name {model!r}; give another")
    state: dict[str, Any] = {}
    used = {folder / folders.TRAINER_STATE}
    for name, path in parts.items():
        if name in skip:
            continue
        try:
            value = _read(path, (), progress, tell)
        except CheckpointError as error:
            if name == "model":
                raise
            raise CheckpointError(f"{error} (--skip {name} leaves it out)") from None
        if path.is_dir() and len(value) == 1:  # accelerate wraps it in {"model": ...} or the like.
            (value,) = value.values()
        if name == "model":
            name, value = model, _without(value, skip, path)
            if note := folders.adapter_note(path):
                tell(note)
        state[name] = value
        used.update([path, *(_indexed(path) if folders.is_index(path) else ())])
    for prefix, path in folders.further_weights(folder).items():
        more = _read(path, (), progress, tell)
        state.setdefault(model, {}).update({prefix + key: each for key, each in more.items()})
        used.add(path.parent)
    if not state:
        raise CheckpointError(f"{folder} holds nothing to import")
    unused = sorted(set(folder.iterdir()) - used)
    left = [f"{path.name}/" if path.is_dir() else path.name for path in unused]
    if left:
        tell(f"left out: {listing(left, most=100)}")
    return state


def _tell_of_neighbours(source: Path, tell: Tell) -> None:
    """Say what belongs to the same checkpoint as a source that was named by itself."""
    if source.is_dir():
        others = [p for p in source.iterdir() if p.suffix != ".distcp" and p.name != dcp.METADATA]
        if others:
            tell(f"left out: {listing(sorted(path.name for path in others), most=100)}")
        return
    if note := folders.adapter_note(source):
        tell(note)
    parts = [p for p in source.parent.iterdir() if folders.entry_of(p) not in (None, "model")]
    if others := [path for path in parts if path != source]:
        names = listing(sorted(path.name for path in others))
        tell(f"left out, beside {source.name}: {names}; import the folder to take them too")


def _without(value: Any, skip: Collection[str], source: Path) -> Any:
    if isinstance(value, Mapping):
        value = {key: child for key, child in value.items() if key not in skip}
        if not value:
            raise CheckpointError(f"{source} holds nothing to import")
    return value


def _read(source: Path, skip: Collection[str], progress: Progress, tell: Tell) -> Any:
    if source.is_dir():
        return dcp.read(source, skip, progress)
    if folders.is_index(source):
        return _read_shards(source, progress, tell)
    if _SHARD.fullmatch(source.name):
        tell(
            f"{source.name} is one shard of a model; the others are left out, and its index has all"
        )
    return _read_file(source, progress, tell)


def _read_shards(index: Path, progress: Progress, tell: Tell) -> dict[str, Any]:
    files = _indexed(index)
    tensors: dict[str, Any] = {}
    before, total = 0, sum(path.stat().st_size for path in files)

    def within(done: int, _: int) -> None:
        progress(before + done, total)

    for path, keys in files.items():
        shard = _read_file(path, within, tell)
        if missing := [key for key in keys if not isinstance(shard, Mapping) or key not in shard]:
            raise CheckpointError(
                f"{path} lacks {listing(missing, most=3)}, which {index.name} lists"
            )
        # Of a key that several shards hold, the index names the one that counts.
        tensors = {**shard, **tensors, **{key: shard[key] for key in keys}}
        before += path.stat().st_size
    return tensors


def _read_file(source: Path, progress: Progress, tell: Tell) -> Any:
    with source.open("rb") as file:
        # Such a file starts with the 8-byte length of its JSON header.
        if file.read(9)[7:] == b"\0{" or source.suffix == ".safetensors":
            return _read_safetensors(source, progress, tell)
        file.seek(0)
        try:
            return pickled.load(file)
        except pickled.UnsafeError as unsafe:
            raise CheckpointError(
                f"{source} holds a {unsafe}, which only running pickled code could load. If you "
                "trust the file, load it yourself and save its state_dict()s and plain values."
            ) from None
        except Exception:  # Bad bytes raise errors of many kinds.
            text = f"{source} is damaged, or is not a safetensors or torch.save file"
            raise CheckpointError(text) from None


def _indexed(index: Path) -> dict[Path, list[str]]:
    """The files of a sharded model, and the keys in each."""
    try:
        places = msgspec.json.decode(index.read_bytes(), type=_Index).weight_map
    except msgspec.DecodeError as error:
        raise CheckpointError(f"{index} is not the index of a sharded model: {error}") from None
    files: dict[Path, list[str]] = {}
    for key, name in sorted(places.items(), key=lambda item: item[1]):
        if Path(name).name != name:
            raise CheckpointError(f"{index} names {name!r}, which lies outside its folder")
        files.setdefault(index.parent / name, []).append(key)
    return files


def _read_safetensors(path: Path, progress: Progress, tell: Tell) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}
    done, total = 0, path.stat().st_size
    try:
        with safetensors.safe_open(path, "pt") as file:
            notes = dict(file.metadata() or {})
            for key in file.offset_keys():
                tensors[key] = file.get_tensor(key)
                progress(done := done + tensors[key].nbytes, total)
    except safetensors.SafetensorError as error:
        raise CheckpointError(f"{path} is not a whole safetensors file: {error}") from None
    notes.pop("format", None)
    # `safetensors.torch.save_model` and `paft checkpoint export` note tied weights this way.
    aliases = {alias: tensors[key] for alias, key in notes.items() if key in tensors}
    if others := sorted(notes.keys() - aliases.keys()):
        tell(f"left out the metadata of {path.name}: {listing(others, most=5)}")
    return aliases | tensors


def _is_weights(value: object) -> bool:
    return isinstance(value, Mapping) and all(
        isinstance(key, str) and (torch.is_tensor(child) or key.endswith(private.EXTRA_STATE))
        for key, child in value.items()
    )


def _restorable(value: Any, path: str, tell: Tell) -> Any:
    if type(value) is dict and "param_groups" in value:
        return _numbered(value)
    if type(value) is Namespace:
        value = vars(value)
    if type(value) in (list, tuple):
        return type(value)(_restorable(item, f"{path}/{at}", tell) for at, item in enumerate(value))
    if not isinstance(value, dict) or not value:
        return value
    if _is_weights(value):
        return _unwrapped(value, path, tell)
    changed = {key: _restorable(child, f"{path}/{key}", tell) for key, child in value.items()}
    return type(value)(changed) if type(value) in (dict, OrderedDict) else value


def _unwrapped(weights: dict[str, Any], path: str, tell: Tell) -> dict[str, Any]:
    """Models are stored under the keys that they would have without their wrappers.

    An inner `module` may be DDP's or the model's own, so that is left for the restore to match.
    """
    split = [key.split(".") for key in weights]
    removed = sorted(_WRAPPERS.intersection(part for parts in split for part in parts[:-1]))
    split = [[part for part in parts[:-1] if part not in _WRAPPERS] + parts[-1:] for parts in split]
    while all(parts[0] == "module" and len(parts) > 1 for parts in split):
        split = [parts[1:] for parts in split]
        removed.append("module")
    if not removed:
        return weights
    plain: dict[str, Any] = {}
    for parts, (key, tensor) in zip(split, weights.items(), strict=True):
        first = plain.setdefault(".".join(parts), tensor)
        # A module may be held both bare and compiled.
        if first is not tensor and not (torch.is_tensor(first) and first.is_set_to(tensor)):
            raise CheckpointError(f"{path}: without its wrappers, {key!r} is another tensor's key")
    tell(f"{path}: removed {listing([repr(f'{name}.') for name in removed])} from the keys")
    return plain


def _numbered(optimizer: dict[str, Any]) -> dict[str, Any]:
    """Key moments by number, as optimizers do, and not by name, as DCP's `get_state_dict` does.

    An optimizer would load named moments without complaint, and use none of them.
    """
    numbers: dict[Any, int] = {}
    try:
        groups = [
            {**group, "params": [numbers.setdefault(p, len(numbers)) for p in group["params"]]}
            for group in optimizer["param_groups"]
        ]
        for group, old in zip(groups, optimizer["param_groups"], strict=True):
            if old["params"] and all(type(name) is str for name in old["params"]):
                group.setdefault("param_names", list(old["params"]))
        moments = {numbers.get(key, key): held for key, held in optimizer.get("state", {}).items()}
    except (TypeError, KeyError, AttributeError):
        return optimizer  # It only looked like an optimizer's state.
    return {**optimizer, "state": moments, "param_groups": groups}
