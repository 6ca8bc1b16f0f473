"""The settings of a ``Trainer`` that a job cannot honour."""

from typing import Any

from paft.integrations.driver import refuse
from paft.integrations.trl.settings import library_class
from paft.training import accelerated

_IN_BACKWARD = ("lomo", "layerwise")


def of_arguments(args: Any) -> None:
    parallel, fsdp = args.parallelism_config, args.fsdp_config or {}
    split = [n for n in ("tp_size", "cp_size", "sp_size") if getattr(parallel, n, 1) > 1]
    refuse(
        {
            "deepspeed": (
                args.deepspeed,
                "it sums gradients and keeps the optimizer itself; shard with fsdp=True instead",
            ),
            "fsdp_config's version 1": (
                args.fsdp and int(fsdp.get("version", 2)) == 1,
                accelerated.FSDP1,
            ),
            "fsdp_config's xla": (args.fsdp and fsdp.get("xla"), "paft does not run on XLA"),
            f"parallelism_config's {', '.join(split)}": (
                split,
                "give tp_size to the model's DistributedConfig, or use a loop of your own",
            ),
            f"optim={getattr(args.optim, 'value', args.optim)!r}": (
                any(word in args.optim for word in _IN_BACKWARD),
                "it updates during the backward pass, before the replicas' gradients are summed",
            ),
            f"DataParallel over {args.n_gpu} GPUs": (
                args.n_gpu > 1,
                "give each its own replica, with `paft run --replicas`",
            ),
        }
    )


def of_trainer(trainer: Any) -> None:
    accelerated.refuse_other_engines()
    refuse(
        {
            f"{type(trainer.args).__name__}'s num_generations": (
                hasattr(trainer.args, "num_generations") and not library_class(trainer),
                "of the trainers that generate, only GRPOTrainer and RLOOTrainer share that work",
            ),
        }
    )
