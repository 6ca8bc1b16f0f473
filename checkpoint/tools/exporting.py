"""Write a checkpoint as safetensors or as a `torch.distributed.checkpoint` folder."""

import contextlib
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import msgspec
import safetensors.torch
import torch

from ..errors import CheckpointError, listing
from ..read import reader
from ..read.fallback import newest_whole
from ..store import finite
from ..store.chunks import Progress
from ..store.format import Manifest
from ..store.storage import Storage

Format = Literal["safetensors", "dcp"]


def export(
    storage: Storage,
    destination: Path,
    format: Format = "safetensors",
    *,
    step: int | None = None,
    entry: str | None = None,
    progress: Progress | None = None,
    tell: Callable[[str], None] = lambda text: None,
) -> tuple[int, Path]:
    """Gives the step, and the file or folder, which appears whole or not at all.

    `entry` is a path into the state, such as "model/policy". Without it safetensors takes
    "model" if there is one, and otherwise all is exported.
    """
    if format == "safetensors" and destination.suffix != ".safetensors":
        destination /= "model.safetensors"  # The name that `from_pretrained` looks for.
    if destination.is_file() or next(destination.glob("*"), None):
        raise CheckpointError(f"{destination} exists already; remove it or give another name")

    def read(manifest: Manifest) -> tuple[Any, list[str]]:
        if manifest.non_finite:
            tell(finite.describe(manifest.step, manifest.non_finite))
        names = list(dict.fromkeys(stored.name for stored in manifest.entries))
        path = entry or ("model" if format == "safetensors" and "model" in names else "")
        keys = [path] if path in names else path.split("/") if path else []
        if keys:
            _child(dict.fromkeys(names), keys[0])
            wanted = [stored for stored in manifest.entries if stored.name == keys[0]]
            manifest = msgspec.structs.replace(manifest, entries=wanted)
        value, borrowed = reader.read_whole(storage, manifest, progress)
        for key in keys:
            value = _child(value, key)
        return value if isinstance(value, Mapping) else {keys[-1]: value}, borrowed

    step, state = newest_whole(storage, step, read, tell)
    with _publishing(destination) as scratch:
        if format == "dcp":
            _write_dcp(state, scratch)
        else:
            _write_safetensors(state, scratch, tell)
    return step, destination


def _child(value: object, key: str) -> Any:
    children = {str(k): child for k, child in value.items()} if isinstance(value, Mapping) else {}
    if key not in children:
        raise CheckpointError(f"there is no entry {key!r}; choose from {listing(list(children))}")
    return children[key]


@contextlib.contextmanager
def _publishing(destination: Path) -> Iterator[Path]:
    try:
        destination = destination.resolve()
        destination.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".paft-export-", dir=destination.parent) as folder:
            yield Path(folder) / destination.name
            (Path(folder) / destination.name).rename(destination)
    except (OSError, safetensors.SafetensorError) as error:
        raise CheckpointError(f"cannot write {destination}: {error}") from None


def _leaves(value: object, path: str = "") -> Iterator[tuple[str, object]]:
    if isinstance(value, Mapping | list | tuple):
        for key, child in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(child, f"{path}.{key}" if path else str(key))
    else:
        yield path, value


def _write_safetensors(state: object, path: Path, tell: Callable[[str], None]) -> None:
    tensors: dict[str, torch.Tensor] = {}
    first_keys: dict[int, str] = {}
    aliases: dict[str, str] = {}
    others = []
    for key, value in _leaves(state):
        if not isinstance(value, torch.Tensor):
            others.append(key)
        elif key in tensors or key in aliases:
            raise CheckpointError(f"two tensors would be named {key!r}; pick one with --entry")
        elif id(value) in first_keys:
            aliases[key] = first_keys[id(value)]
        else:
            tensors[key], first_keys[id(value)] = value, key
    if not tensors:
        raise CheckpointError("there is no tensor to export; give another --entry, or --format dcp")
    path.touch()
    usual_mode = path.stat().st_mode  # safetensors makes its file private, whatever the umask.
    try:
        safetensors.torch.save_file(tensors, path, metadata=aliases | {"format": "pt"})
    except (KeyError, ValueError) as error:
        raise CheckpointError(f"safetensors has no type for {error}; use --format dcp") from None
    path.chmod(usual_mode)
    if aliases:
        tied = listing([f"{alias} = {key}" for alias, key in aliases.items()], most=5)
        tell(f"tied weights are stored once: {tied}")
    if others:
        tell(f"safetensors holds only tensors, so these are left out: {listing(others, most=5)}")


def _write_dcp(state: Mapping[str, object], folder: Path) -> None:
    from torch.distributed.checkpoint.api import CheckpointException
    from torch.distributed.checkpoint.state_dict_saver import save

    try:
        with warnings.catch_warnings(action="ignore"):  # That there is no process group.
            save(dict(state), checkpoint_id=folder, no_dist=True)
    except CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        raise CheckpointError(f"torch.distributed.checkpoint could not save: {cause}") from None
