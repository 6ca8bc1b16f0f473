"""What the files are in a folder of transformers, accelerate, diffusers or PEFT."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import CheckpointError, listing
from . import dcp

TRAINER_STATE = "trainer_state.json"

_STEPS = "checkpoint-"  # A Trainer's folders, which may lie beside its final model.
_MODELS = ("model", "pytorch_model", "diffusion_pytorch_model", "adapter_model")
# accelerate numbers all but the first of a kind, and its FSDP folders from 0.
_PART = re.compile(
    r"(?:(?P<kind>optimizer|scheduler|scaler)|(?:pytorch_)?model(?:_fsdp)?)"
    r"(?:_(?P<number>\d+))?(?:\.pt|\.bin|\.safetensors)?"
)
_INDEX = re.compile(r"\.index(\.\w+)?\.json\Z")  # A variant, such as fp16, goes inside it.
_CUSTOM = re.compile(r"(custom_checkpoint_\d+)\.pkl")


def parts(folder: Path) -> dict[str, Path]:
    """The file, or DCP folder, that holds each entry of the state."""
    found: dict[str, Path] = {}
    # Safetensors come before other files of the same model.
    for path in sorted(folder.iterdir(), key=lambda path: path.suffix, reverse=True):
        if (entry := entry_of(path)) is not None:
            found.setdefault(entry, path)
    others = {entry: path for entry, path in sorted(found.items()) if entry != "model"}
    model = _model(folder, set(others.values())) or found.get("model")
    if model is None and further_weights(folder):
        return others
    if model is None:
        names = listing(sorted(path.name for path in folder.iterdir()), most=8)
        raise CheckpointError(
            f"{folder} is no torch.distributed.checkpoint folder, and has no single model; "
            f"name a file or folder in it ({names or 'it is empty'})"
        )
    return {"model": model, **others}


def further_weights(folder: Path) -> dict[str, Path]:
    """The files in subfolders that belong to the model, by what goes before their keys.

    PEFT puts named adapters there, and sentence-transformers the modules after the first.
    """
    found = {}
    for inner in sorted(folder.iterdir()):
        adapter = (inner / "adapter_config.json").is_file() and not inner.name.startswith(_STEPS)
        module = (folder / "modules.json").is_file() and re.fullmatch(r"(\d+)_\w+", inner.name)
        if inner.is_dir() and (adapter or module) and (path := _model(inner, set())):
            found[f"{module[1]}." if module else f"{inner.name}/"] = path
    return found


def entry_of(path: Path) -> str | None:
    if path.is_dir() and not (path / dcp.METADATA).is_file():
        return None
    if match := _CUSTOM.fullmatch(path.name):
        return match[1]
    if match := _PART.fullmatch(path.name):
        number = int(match["number"] or 0)
        return (match["kind"] or "model") + (f"_{number}" if number else "")
    return None


def is_index(path: Path) -> bool:
    return _INDEX.search(path.name) is not None


def step_of(folder: Path) -> int | None:
    """The step at which a transformers `Trainer` wrote the folder."""
    if not (folder / TRAINER_STATE).is_file():
        return None
    step = _json(folder / TRAINER_STATE).get("global_step")
    if type(step) is not int:
        raise CheckpointError(f"{folder / TRAINER_STATE} has no global_step; give --step")
    return step


def loop_of(folder: Path, tell: Callable[[str], None]) -> str | None:
    """A Trainer's state, as JSON. The best model stays in its own folder."""
    if not (state := _json(folder / TRAINER_STATE)):
        return None
    if best := state.get("best_model_checkpoint"):
        places = folder.absolute().with_name(Path(best).name), Path(best).absolute()
        there = next((str(place) for place in places if place.is_dir()), None)
        state["best_model_checkpoint"] = there
        tell(
            f"keep {there}, which has the best model so far"
            if there
            else f"the best model so far was in {best}, which is gone"
        )
    return json.dumps(state)


def adapter_note(model: Path) -> str | None:
    if not model.name.startswith("adapter_model."):
        return None
    base = _json(model.parent / "adapter_config.json").get("base_model_name_or_path")
    return (
        f"{model.name} holds a PEFT adapter, without its base model{f' {base}' if base else ''}. "
        "The script that goes on from it must load that same base"
    )


def _model(folder: Path, taken: set[Path]) -> Path | None:
    files = {
        _INDEX.sub(".index", path.name): path
        for path in sorted(folder.iterdir(), key=lambda path: -len(path.name))  # No variant wins.
        if path.is_file() and path not in taken
    }
    for suffix in (".safetensors.index", ".safetensors", ".bin.index", ".bin"):
        found = {name.removesuffix(suffix): p for name, p in files.items() if name.endswith(suffix)}
        if known := [found[stem] for stem in _MODELS if stem in found]:
            return known[0]
        if len(found) == 1 and suffix != ".bin":  # `training_args.bin` is no model.
            return found.popitem()[1]
    return None


def _json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())  # msgspec refuses the NaN in a Trainer's log.
    except (OSError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}
