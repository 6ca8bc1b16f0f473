"""Read safetensors, `torch.save` and `torch.distributed.checkpoint` files as a state to save."""

import warnings
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import msgspec
import safetensors
import torch

from . import dcp
from .chunks import Progress
from .errors import CheckpointError, listing

_INDEX = ".safetensors.index.json"
_WRAPPERS = ("module.", "_orig_mod.")  # What DDP and torch.compile put before every key.


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def read_source(
    source: Path,
    *,
    entry: str | None = None,
    skip: Collection[str] = (),
    ties: Mapping[str, str] | None = None,
    progress: Progress = lambda done, total: None,
    tell: Callable[[str], None] = lambda text: None,
) -> dict[str, Any]:
    """The state in a file or folder, in the form that `Checkpointer.restore` expects.

    It all goes under `entry`, if one is given; a bare `state_dict` goes under "model".
    `ties` maps keys that a model's state lacks to the keys of the tensors that they share.
    """
    try:
        value = _read(source, skip, progress)
    except OSError as error:
        raise CheckpointError(f"cannot read {error.filename or source}: {error.strerror}") from None
    if isinstance(value, Mapping):
        value = {key: child for key, child in value.items() if key not in skip}
        if not value:
            raise CheckpointError(f"{source} holds nothing to import")
    if entry or _is_weights(value):
        value = {entry or "model": value}
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise CheckpointError(f"{source} does not hold a dict by name; give --entry NAME for it")
    state = {name: _restorable(child, name, tell) for name, child in value.items()}
    for alias, key in (ties or {}).items():
        models = [child for child in state.values() if _is_weights(child) and key in child]
        if not models:
            raise CheckpointError(f"--tie {alias}={key}: no model in {source} has {key!r}")
        for model in models:
            model[alias] = model[key]
    return state


def _read(source: Path, skip: Collection[str], progress: Progress) -> Any:
    if source.name == dcp.METADATA:
        source = source.parent
    if (source / dcp.METADATA).is_file():
        return dcp.read(source, skip, progress)
    if source.is_dir():
        found = sorted(source.glob(f"*{_INDEX}")) or sorted(source.glob("*.safetensors"))
        if len(found) != 1:
            names = listing(sorted(path.name for path in found or source.iterdir()), most=8)
            raise CheckpointError(
                f"{source} is no torch.distributed.checkpoint folder, and has no single "
                f"safetensors model; name a file in it ({names or 'it is empty'})"
            )
        source = found[0]
    if source.name.endswith(_INDEX):
        return _read_safetensors(_indexed(source), progress)
    with source.open("rb") as file:
        # Such a file starts with the 8-byte length of its JSON header.
        if file.read(9)[7:] == b"\0{" or source.suffix == ".safetensors":
            return _read_safetensors([source], progress)
        file.seek(0)
        try:
            with warnings.catch_warnings(action="ignore"):
                return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # Bad bytes raise errors of many kinds.
            unsafe = str(error).partition("Unsupported global: GLOBAL ")[2].partition(" ")[0]
    if unsafe:
        raise CheckpointError(
            f"{source} holds a {unsafe}, which only running pickled code could load. If you trust "
            "the file, load it yourself and save its state_dict()s and plain values."
        )
    raise CheckpointError(f"{source} is damaged, or is not a safetensors or torch.save file")


def _indexed(index: Path) -> list[Path]:
    try:
        names = set(msgspec.json.decode(index.read_bytes(), type=_Index).weight_map.values())
    except msgspec.DecodeError as error:
        raise CheckpointError(f"{index} is not a safetensors index: {error}") from None
    if outside := [name for name in names if Path(name).name != name]:
        raise CheckpointError(f"{index} names {outside[0]!r}, which lies outside its folder")
    return [index.parent / name for name in sorted(names)]


def _read_safetensors(files: list[Path], progress: Progress) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}
    aliases: dict[str, str] = {}
    done, total = 0, sum(path.stat().st_size for path in files)
    for path in files:
        try:
            with safetensors.safe_open(path, "pt") as file:
                aliases |= file.metadata() or {}
                for key in file.offset_keys():
                    tensors[key] = file.get_tensor(key)
                    progress(done := done + tensors[key].nbytes, total)
        except safetensors.SafetensorError as error:
            raise CheckpointError(f"{path} is not a whole safetensors file: {error}") from None
    # `safetensors.torch.save_model` and `paft checkpoint export` note tied weights this way.
    aliases.pop("format", None)
    return {alias: tensors[key] for alias, key in aliases.items() if key in tensors} | tensors


def _is_weights(value: object) -> bool:
    return isinstance(value, Mapping) and all(
        isinstance(key, str) and (torch.is_tensor(child) or key.endswith("_extra_state"))
        for key, child in value.items()
    )


def _restorable(value: Any, path: str, tell: Callable[[str], None]) -> Any:
    if type(value) is dict and "param_groups" in value:
        return _numbered(value)
    if not isinstance(value, dict) or not value:
        return value
    if not _is_weights(value):
        changed = {key: _restorable(child, f"{path}/{key}", tell) for key, child in value.items()}
        return changed if type(value) is dict else value
    # Models are stored under the keys that they would have without their wrappers.
    for prefix in _WRAPPERS * 2:
        if all(key.startswith(prefix) for key in value):
            tell(f"{path}: removed {prefix!r} from the start of every key")
            value = {key.removeprefix(prefix): tensor for key, tensor in value.items()}
    return value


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
        moments = {numbers.get(key, key): held for key, held in optimizer.get("state", {}).items()}
    except (TypeError, KeyError, AttributeError):
        return optimizer  # It only looked like an optimizer's state.
    return {**optimizer, "state": moments, "param_groups": groups}
