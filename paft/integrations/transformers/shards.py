"""The ``checkpoint-N`` folders of a model that ``from_pretrained`` has sharded.

The library gathers such a model's weights into the folder, but can neither load them again nor
save the optimizer. Here a folder holds whole tensors, as an unsharded model's does.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from paft.integrations import whole
from paft.integrations.patches import replaced


def is_sharded(model: object) -> bool:
    """Accelerate has files of its own for a model that it shards."""
    return bool(getattr(model, "is_distributed_loading_by_transformers", False))


def are_asked_for(given: Iterable[object], args: object) -> bool:
    """By a trainer's arguments. TRL loads a model itself if it is given a name."""
    loading = getattr(args, "model_init_kwargs", None) or {}
    return any(map(is_sharded, given)) or bool(loading.get("distributed_config"))


@contextmanager
def taking_whole_tensors(model: Any) -> Iterator[None]:
    """In the block, ``load_state_dict`` gives each rank its shards of whole tensors."""

    def cut(module: nn.Module, stored: dict[str, Any], prefix: str, *_: object) -> None:
        for name, parameter in module.named_parameters(recurse=False):
            if prefix + name in stored:
                stored[prefix + name] = whole.part_of(stored[prefix + name], parameter)

    with ExitStack() as hooks:
        for module in model.modules() if is_sharded(model) else ():
            hooks.enter_context(module.register_load_state_dict_pre_hook(cut))
        yield


@contextmanager
def giving_whole_tensors(trainer: Any) -> Iterator[None]:
    """In the block, the optimizer's state is whole on the host of a rank that saves."""
    if not is_sharded(trainer.model):
        yield
        return
    stored, keeps = dict(trainer.optimizer.state_dict()), trainer.args.should_save
    stored["state"] = {  # sorted, so that all ranks gather in one order
        index: {key: whole.gathered(each[key], keeps=keeps) for key in sorted(each)}
        for index, each in sorted(stored["state"].items())
    }
    with replaced(trainer.optimizer, state_dict=lambda: stored):
        yield


def load_optimizer(trainer: Any, folder: str) -> None:
    """The library would load the whole file onto every device."""
    file, schedule = Path(folder, OPTIMIZER_NAME), Path(folder, SCHEDULER_NAME)
    if not (file.is_file() and schedule.is_file()):
        return
    stored = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    whole.load_optimizer(trainer.optimizer, stored)
    trainer.lr_scheduler.load_state_dict(torch.load(schedule, weights_only=True))
