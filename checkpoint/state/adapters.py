"""What PEFT calls the tensors of a live model's adapters, in the files that it writes."""

import json
import sys
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from . import objects

DEFAULT = "default"  # This adapter lies in the folder itself, and any other in a subfolder.
_PREFIX = "base_model.model."  # transformers' own add_adapter() has it only in its files.


def has_adapters(module: nn.Module) -> bool:
    return "peft" in sys.modules and bool(getattr(module, "peft_config", None))


def saved_keys(model: Any, adapter: str) -> dict[str, str]:
    """Map the keys of an adapter's file to the model's plain keys.

    Empty if PEFT computes what it saves, so that the file does not hold the trained tensors.
    """
    import peft

    live = objects.module_state(model)
    plain = objects.plain_keys(model, live)
    # PEFT picks and renames these. They have no data, so nothing is copied or gathered.
    marks = {key: torch.empty(getattr(t, "shape", ()), device="meta") for key, t in live.items()}
    known, keys = {id(mark): plain[key] for key, mark in marks.items()}, {}
    if model.peft_config[adapter].is_prompt_learning:
        prefix = f"prompt_encoder.{adapter}."
        if [key for key in live if key.startswith(prefix)] != [f"{prefix}embedding.weight"]:
            return {}
        keys["prompt_embeddings"] = f"{prefix}embedding.weight"
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        saved = peft.get_peft_model_state_dict(model, marks, adapter, save_embedding_layers=False)
    if any(id(mark) not in known and key not in keys for key, mark in saved.items()):
        return {}
    prefix = "" if isinstance(model, peft.PeftModel) else _PREFIX
    names = objects.plain_keys(model, saved)
    return keys | {prefix + names[key]: known[id(t)] for key, t in saved.items() if key not in keys}


def meta_of(state: Mapping[str, object]) -> dict[str, Any]:
    """What a manifest must say for its adapters to be exported without the model."""
    found = {}
    for path, module in objects.stateful_objects(state) if "peft" in sys.modules else ():
        if isinstance(module, nn.Module) and has_adapters(model := objects.unwrapped(module)):
            with suppress(Exception):  # Training does not depend on it, and the export will say.
                found[path] = _describe(model)
    return {"adapters": found} if found else {}


def _describe(model: Any) -> dict[str, Any]:
    import peft

    keys = {name: saved_keys(model, name) for name in model.peft_config}
    # Whatever else the run changes goes along, and PEFT loads it by the model's own keys.
    moving = [key for key, p in model.named_parameters() if p.requires_grad]
    for path, module in model.named_modules():
        if getattr(module, "track_running_stats", False):
            moving += [key for key, _ in module.named_buffers(path, recurse=False)]
    if _is_resized(model):
        layers = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
        resized = {id(parameter) for layer in layers for parameter in layer.parameters()}
        named = model.named_parameters(remove_duplicate=False)
        moving += [key for key, parameter in named if id(parameter) in resized]
    covered = {key for own in keys.values() for key in own.values()}
    prefix = "" if isinstance(model, peft.PeftModel) else _PREFIX
    rest = {prefix + k: k for k in objects.plain_keys(model, moving).values() if k not in covered}
    files = {
        name: {"config": json.dumps(config.to_dict(), default=_plain), "keys": keys[name] | rest}
        for name, config in model.peft_config.items()
    }
    return {"size": len(objects.module_state(model)), "files": files if all(keys.values()) else {}}


def _is_resized(model: Any) -> bool:
    """Whether it has other tokens than the base model, as far as local files tell."""
    with suppress(OSError, ValueError, AttributeError):
        config = model.config
        if config.name_or_path:
            base = type(config).from_pretrained(config.name_or_path, local_files_only=True)
            return bool(base.get_text_config().vocab_size != config.get_text_config().vocab_size)
    return False


def _plain(value: object) -> object:
    return sorted(value) if isinstance(value, set) else str(value)
