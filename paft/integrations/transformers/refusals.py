"""The settings of a ``Trainer`` that a job cannot honour."""

from typing import Any

from paft.integrations.driver import refuse
from paft.integrations.trl.settings import library_class

_IN_BACKWARD = ("lomo", "layerwise")


def of_arguments(args: Any) -> None:
    parallel = args.parallelism_config
    split = [n for n in ("tp_size", "cp_size", "sp_size") if getattr(parallel, n, 1) > 1]
    refuse(
        {
            "deepspeed": (
                args.deepspeed,
                "DeepSpeed sums gradients and keeps the optimizer itself",
            ),
            "fsdp": (args.fsdp, "shard with fully_shard() in a loop of your own, under paft.Job"),
            f"parallelism_config's {', '.join(split)}": (split, "use a loop of your own for that"),
            f"optim={getattr(args.optim, 'value', args.optim)!r}": (
                any(word in args.optim for word in _IN_BACKWARD),
                "it updates during the backward pass, before the replicas' gradients are summed",
            ),
            "auto_find_batch_size": (
                args.auto_find_batch_size,
                "each replica could find another; set per_device_train_batch_size",
            ),
            "ignore_data_skip": (args.ignore_data_skip, "a job always goes on from its place"),
            "enable_jit_checkpoint": (
                args.enable_jit_checkpoint,
                "give checkpoint_dir= instead, where a preempted job stores its last step",
            ),
            "save_on_each_node": (args.save_on_each_node, "only the leader saves"),
            f"DataParallel over {args.n_gpu} GPUs": (
                args.n_gpu > 1,
                "give each its own replica, with `paft run --replicas`",
            ),
        }
    )


def of_trainer(trainer: Any) -> None:
    """Accelerate's own configuration can ask for these too."""
    refuse(
        {
            "DeepSpeed": (
                trainer.is_deepspeed_enabled,
                "remove it from Accelerate's configuration",
            ),
            f"{type(trainer.args).__name__}'s num_generations": (
                hasattr(trainer.args, "num_generations") and not library_class(trainer),
                "of the trainers that generate, only GRPOTrainer and RLOOTrainer share that work",
            ),
            "FSDP": (trainer.is_fsdp_enabled, "remove it from Accelerate's configuration"),
        }
    )
