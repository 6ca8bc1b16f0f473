"""The settings of a Lightning ``Trainer`` that a job cannot honour."""

import inspect
from typing import Any

from torch import nn

from paft.compat.modules import is_batch_norm
from paft.integrations.driver import refuse
from paft.integrations.lightning import library

_CALLBACKS = {
    "GradientAccumulationScheduler": "the microbatches of a step are fixed",
    "StochasticWeightAveraging": "it replaces the scheduler mid-run; use WeightAveraging",
    "ModelPruning": "a restarted script would lack its masks; prune before fit()",
    "BatchSizeFinder": "each replica could find another; find it in a run of its own",
    "LearningRateFinder": "it takes steps that do not count; find it in a run of its own",
}
ONE_REPLICA = (
    "it would span only one replica's ranks; give --replica-size all the processes that it is to "
    "span, and have more replicas share the accumulation, with microbatches=accumulate_grad_batches"
)


def of_devices(strategy: Any, here: int, tensor_ranks: int) -> None:
    """The replica has ``here`` ranks on this host."""
    devices, nodes, ranks = len(strategy.parallel_devices), strategy.num_nodes, strategy.world_size
    refuse(
        {
            f"devices={devices}": (
                devices not in (1, here),
                f"a replica has {here} on this host; leave it out, and give `paft run` "
                "--replicas and --replica-size",
            ),
            f"num_nodes={nodes}": (
                nodes > 1 and nodes * here != ranks,
                "leave it out, and use `paft run --hosts`",
            ),
            f"tensor_parallel_size={tensor_ranks}": (
                ranks % tensor_ranks,
                f"it must divide --replica-size, which is {ranks}",
            ),
        }
    )


def of_fit(trainer: Any) -> None:
    module, kinds = trainer.lightning_module, library.of(trainer).callbacks
    refuse(
        {
            "automatic_optimization=False": (
                not module.automatic_optimization,
                "updates must wait for the replicas' sum; write such a loop with paft.Job",
            ),
            "training_step(dataloader_iter)": (
                "dataloader_iter" in inspect.signature(module.training_step).parameters,
                "any replica must be able to run any batch",
            ),
            "reload_dataloaders_every_n_epochs": (
                trainer.reload_dataloaders_every_n_epochs,
                "the data is fixed for the whole job; let its sampler go by set_epoch",
            ),
            "a val_check_interval of time": (
                trainer._val_check_time_interval is not None,
                "replicas would validate at different steps; give a number of batches",
            ),
            "overfit_batches": (trainer.overfit_batches, "use limit_train_batches"),
        }
        | {
            name: (any(isinstance(c, getattr(kinds, name)) for c in trainer.callbacks), reason)
            for name, reason in _CALLBACKS.items()
        }
    )


def of_module(trainer: Any, *, sharded: bool, tensor_ranks: int) -> None:
    """Once it is configured, and before DDP wraps it."""
    strategy, norms = trainer.strategy, _synced_norms(trainer)
    several = strategy.world_size > 1 and trainer.state.fn == "fit"
    refuse(
        {
            f"tensor_parallel_size={tensor_ranks}": (
                tensor_ranks > 1 and not sharded,
                "the module does not shard itself; parallelize it in configure_model()",
            ),
            "sync_batchnorm on CPUs": (
                several and norms and strategy.root_device.type == "cpu",
                "torch has SyncBatchNorm only for GPUs; leave it out, or use GroupNorm",
            ),
            "sync_batchnorm in a module that shards itself": (
                several and sharded and not all(isinstance(n, nn.SyncBatchNorm) for n in norms),
                "call SyncBatchNorm.convert_sync_batchnorm in configure_model(), before sharding",
            ),
        }
    )


def of_job(trainer: Any, *, spread: bool, one_epoch: bool) -> None:
    """``spread`` says that DDP would have more processes for it than a replica has."""
    refuse(
        {
            "sync_batchnorm": (
                spread and any(each.training for each in _synced_norms(trainer)),
                f"{ONE_REPLICA}. Or leave it out, with a batch_size that is large enough for "
                "that, or use GroupNorm",
            ),
            "a scheduler that goes by epochs": (
                one_epoch and any(c.interval == "epoch" for c in trainer.lr_scheduler_configs),
                "this iterable's epochs have no known length; set limit_train_batches to that",
            ),
        }
    )


def _synced_norms(trainer: Any) -> list[nn.Module]:
    modules = trainer.lightning_module.modules() if trainer.strategy._layer_sync else ()
    return list(filter(is_batch_norm, modules))
