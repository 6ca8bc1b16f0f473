"""Changes to other libraries that must be there before a script makes its job.

Each counts the processes of one replica, and knows nothing of the others.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from paft.training import turns
from paft.training.features import trackers


def install() -> None:
    """Patch those that are imported, and the others when they are."""
    for name in _PATCHES.keys() & sys.modules.keys():
        _PATCHES[name](sys.modules[name])
    sys.meta_path.insert(0, _Finder())


class _Finder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        def execute(module: Any) -> None:
            type(loader).exec_module(loader, module)
            _PATCHES[name](module)

        if spec := PathFinder.find_spec(name, path) if name in _PATCHES else None:
            loader: Any = spec.loader
            loader.exec_module = execute
        return spec


def _in_turn(kind: type, name: str, by_host: bool) -> None:
    own = getattr(kind, name)

    @wraps(own)
    @contextmanager
    def first(self: object, *args: Any, **kwargs: Any) -> Iterator[None]:
        local = args[0] if args else kwargs.get("local", by_host)
        with turns.turn(local=local), own(self, *args, **kwargs):
            yield

    setattr(kind, name, first)


def _of_state(module: Any) -> None:
    _in_turn(module.PartialState, "main_process_first", False)
    _in_turn(module.PartialState, "local_main_process_first", True)


def _of_arguments(module: Any) -> None:
    _in_turn(module.TrainingArguments, "main_process_first", True)


def _of_accelerator(module: Any) -> None:
    def num_processes(self: Any) -> Any:
        reader = sys._getframe(1).f_globals.get("__name__", "")
        by_script = not reader.startswith(("accelerate.", "transformers.", "trl."))
        if by_script and not getattr(self, "_schedulers", True):
            self.gradient_state.counted_before_scheduler = True  # which schedulers share
        return self.state.num_processes

    module.Accelerator.num_processes = property(num_processes)


def _of_generation(kind: Any) -> None:
    """TRL sizes a generation batch by one replica's ranks, and the job will size it again."""
    own = kind.__post_init__

    @wraps(own)
    def check(self: Any) -> None:
        self.sized_for_job = self.generation_batch_size is not None
        if self.sized_for_job or "PAFT_REPLICA" not in os.environ:
            own(self)
            return
        groups = max(1, self.num_generations or 1)  # one may take several replicas' rows
        self.steps_per_generation = groups * (
            self.steps_per_generation or self.gradient_accumulation_steps
        )
        own(self)
        self.steps_per_generation //= groups
        self.generation_batch_size //= groups

    kind.__post_init__ = check


_PATCHES: dict[str, Callable[[Any], None]] = {
    "hydra.core.utils": trackers.patch_hydra,
    "torch.utils.tensorboard.writer": trackers.patch_tensorboard,
    "transformers.integrations.integration_utils": trackers.patch_transformers,
    "wandb.sdk.wandb_run": trackers.patch_wandb,
    "accelerate.state": _of_state,
    "accelerate.accelerator": _of_accelerator,
    "transformers.training_args": _of_arguments,
    "trl.trainer.grpo_config": lambda module: _of_generation(module.GRPOConfig),
    "trl.trainer.rloo_config": lambda module: _of_generation(module.RLOOConfig),
}
