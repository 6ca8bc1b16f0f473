"""What TRL's settings mean in a job, where they count processes or keep a count of their own."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.utils.data import IterableDataset

from paft.integrations import driver
from paft.integrations.patches import replaced
from paft.training.arguments import whole
from paft.training.connection.environment import Environment

# Attributes of a trainer that stay with their process, or that the job carries in another form.
LOCAL = (
    "_step",
    "_buffered_inputs",
    "_current_train_step_time",
    "_entropy_window_stats",
    "_logs",
    "_pending_extra_logs",
    "_pending_metrics",
    "_last_loaded_step",
    "tools",
    "environments",
    "_env_tools",
    "_environment_pool",
    "_batch_environments",
    "_sync_tool_dicts",
    "_async_tool_dicts",
    "async_loop",
    "async_loop_thread",
    "async_loop_ready_event",
    "commit_scheduler",
    # Replaced for a while:
    "_generate",
    "_calculate_rewards",
    "_get_per_token_logps_and_entropies",
    "environment_factories",
    "log_completions",
    "log",
    "prediction_step",
    "evaluation_loop",
    "get_train_dataloader",
)


def library_class(trainer: object) -> Any:
    """TRL's class that generates, if the trainer is of one."""
    kinds = (kind for kind in type(trainer).__mro__ if kind.__module__.startswith("trl."))
    return next((kind for kind in kinds if kind.__name__ in ("GRPOTrainer", "RLOOTrainer")), None)


def sizes(trainer: Any, accumulation: int, microbatches: int) -> tuple[int, int]:
    """A generation's microbatches, and the rows that a rank generates in one call.

    Both are as under torchrun, on the processes that the job stands for.
    """
    args, processes = trainer.args, max(1, microbatches // accumulation)
    slices, batch = args.steps_per_generation, args.per_device_train_batch_size
    if not getattr(args, "sized_for_job", False):
        slices = microbatches if slices == accumulation else slices * processes
    if (rows := slices * batch * args.world_size) % args.num_generations:
        raise ValueError(
            f"the job generates {rows} completions at a time, which is not a multiple of "
            f"num_generations={args.num_generations}; change that, or set generation_batch_size"
        )
    size = getattr(trainer, "rollout_size", batch * math.ceil(slices / processes))
    return slices, whole("rollout_size", size)


def refuse(trainer: Any, processes: int, weights_differ: bool) -> None:
    args, streams = trainer.args, isinstance(trainer.train_dataset, IterableDataset)
    driver.refuse(
        {
            "vllm_mode='server' in a job of several replicas": (
                args.use_vllm
                and args.vllm_mode == "server"
                and max(processes, Environment().replicas) > 1,
                "the server takes weights from one trainer; use 'colocate', or a rollout_func",
            ),
            "DiLoCo in a trainer that generates": (
                weights_differ,
                "buildings would train on completions of one another's weights",
            ),
            "tensor parallelism in a trainer that generates": (
                trainer.get_tp_size() > 1,
                "shard with fsdp=True instead",
            ),
            "split_batches in a trainer that generates": (
                trainer.accelerator.split_batches,
                "set generation_batch_size to size the whole job's batch",
            ),
            "streamed prompts in a replica of several ranks": (
                streams and args.world_size > 1,
                "the ranks would split the groups; give a datasets.Dataset",
            ),
        }
    )


@contextmanager
def steady_checkpointing(model: nn.Module) -> Iterator[None]:
    """TRL turns activation checkpointing off to generate. The library's way to turn it on again
    adds a hook and a new function to the model each time, on that replica alone."""

    def switch(on: bool) -> None:
        for module in using:
            module.gradient_checkpointing = on  # type: ignore[assignment]

    using = [each for each in model.modules() if vars(each).get("gradient_checkpointing")]
    with replaced(
        model,
        activation_checkpointing_disable=lambda: switch(False),
        activation_checkpointing_enable=lambda *_: switch(True),
    ):
        yield


@contextmanager
def fixed_entropy_bonus(trainer: Any) -> Iterator[None]:
    """TRL adapts it in a step's last microbatch, from sums that it keeps over the others."""
    if not getattr(trainer, "use_adaptive_entropy", False):
        yield
        return
    names = ("entropy_coef", "_last_world_entropy", "_entropy_window_stats")
    with replaced(trainer, **{name: getattr(trainer, name) for name in names}):
        with replaced(trainer.accelerator.gradient_state, sync_gradients=False):
            yield
        sums = trainer.accelerator.reduce(trainer._entropy_window_stats, reduction="sum")
    trainer._metrics["train"]["entropy sums"].append(sums.tolist())


def adapt_entropy(trainer: Any, sums: Sequence[Sequence[float]]) -> None:
    """``sums`` has each microbatch's entropy over all its tokens, and their count."""
    args, (total, tokens) = trainer.args, map(math.fsum, zip(*sums, strict=True))
    trainer._last_world_entropy = total / max(tokens, 1)
    trainer.entropy_coef = (
        min(trainer.entropy_coef + args.entropy_coef_delta, args.entropy_coef_max)
        if trainer._last_world_entropy <= args.entropy_target
        else max(trainer.entropy_coef - args.entropy_coef_delta, args.entropy_coef_min)
    )
    trainer._metrics["train"]["entropy_coef"].append(trainer.entropy_coef)
