"""Write a checkpoint as safetensors or as a `torch.distributed.checkpoint` folder."""

import contextlib
import re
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
from ..state import adapters
from ..store import finite
from ..store.chunks import Progress
from ..store.format import Manifest
from ..store.storage import Storage

Format = Literal["safetensors", "dcp"]

_SUFFIX = ".safetensors"
_OF_PEFT = re.compile(r"\b(base_layer|base_model\.model|prompt_encoder\.\w+\.embedding)\.")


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
    folder = destination if format == "safetensors" and destination.suffix != _SUFFIX else None
    if folder:
        destination /= "model.safetensors"  # The name that `from_pretrained` looks for.
    _require_free(destination)

    def read(manifest: Manifest) -> tuple[tuple[Any, Any], list[str]]:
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
        value = value if isinstance(value, Mapping) else {keys[-1]: value}
        return (value, manifest.meta.get("adapters", {}).get(path)), borrowed

    step, (state, described) = newest_whole(storage, step, read, tell)
    if folder and described and described["files"] and described["size"] == len(state):
        _write_adapters(state, described["files"], folder, tell)
        return step, folder
    adapted = described or any(_OF_PEFT.search(key) for key, _ in _leaves(state))
    if adapted and format == "safetensors":
        tell(
            "these are the keys of a model with PEFT adapters, which from_pretrained does not "
            "know. Build it as the script does, and load it with safetensors.torch.load_model"
        )
    with _publishing(destination) as scratch:
        if format == "dcp":
            _write_dcp(state, scratch)
        else:
            _write_safetensors(state, scratch, tell)
    return step, destination


def _require_free(path: Path) -> None:
    if path.is_file() or next(path.glob("*"), None):
        raise CheckpointError(f"{path} exists already; remove it or give another name")


def _write_adapters(
    state: Mapping[str, object], files: Mapping[str, Any], folder: Path, tell: Callable[[str], None]
) -> None:
    """As PEFT's `save_pretrained` lays them out. A folder is an adapter once it has its config."""
    homes = {name: folder if name == adapters.DEFAULT else folder / name for name in files}
    if odd := [name for name in files if Path(name).name != name or name == ".."]:
        raise CheckpointError(f"the adapter {odd[0]!r} cannot be a folder; export to a file")
    for home in homes.values():
        _require_free(home / "adapter_model.safetensors")
        _require_free(home / "adapter_config.json")
    for name, file in files.items():
        # Copies, as PEFT wants tied weights under each of their keys.
        tensors = {saved: _child(state, key).clone() for saved, key in file["keys"].items()}
        with _publishing(homes[name] / "adapter_model.safetensors") as scratch:
            _write_safetensors(tensors, scratch, tell)
        with _publishing(homes[name] / "adapter_config.json") as scratch:
            scratch.write_text(file["config"])
        tell(f"{homes[name]} is a PEFT adapter; load it with PeftModel.from_pretrained(base, ...)")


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
