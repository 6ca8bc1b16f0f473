"""Lightning comes as two packages of the same code, whose classes are strangers to each other."""

import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from paft.integrations.versions import require

NAMES = "lightning.pytorch", "pytorch_lightning"
_WORKS = "2.6", "2.6"
_NEEDS = {
    "callbacks:ModelCheckpoint": (
        "file_exists(filepath, trainer)",
        *("_last_global_step_saved", "_last_checkpoint_saved", "_defer_save_until_validation"),
    ),
    "core:LightningModule": ("_device_mesh", "_metric_attributes"),
    "loggers:CSVLogger": ("_experiment", "_version"),
    "loggers:TensorBoardLogger": ("_experiment", "_version"),
    "loggers.csv_logs:ExperimentWriter": ("_check_log_dir_exists()", "metrics_keys"),
    "loops:_AutomaticOptimization": (
        "run(optimizer, batch_idx, kwargs)",
        "_training_step(kwargs)",
        "_make_backward_fn(optimizer)",
        "_make_zero_grad_fn(batch_idx, optimizer)",
        "_optimizer_step(batch_idx, train_step_and_backward_closure)",
    ),
    "loops:_EvaluationLoop": ("run()", "_on_evaluation_epoch_end()", "_has_run"),
    "loops:_FitLoop": (
        *("run()", "on_run_start()", "advance()", "on_advance_end()", "on_run_end()"),
        *("restarting", "max_batches"),
    ),
    "loops:_TrainingEpochLoop": ("on_run_start(data_fetcher)", "_batches_that_stepped", "_results"),
    "strategies:DDPStrategy": (
        "_configure_launcher()",
        "_setup_model(model)",
        "setup_distributed()",
    ),
    "trainer.connectors.checkpoint_connector:_CheckpointConnector": (
        *("resume_start(checkpoint_path)", "restore_training_state()"),
        *("_ckpt_path", "_loaded_checkpoint"),
    ),
    "trainer.connectors.data_connector:_DataConnector": (
        "prepare_data()",
        "_requires_distributed_sampler(dataloader)",
    ),
    "trainer.connectors.logger_connector:_LoggerConnector": (
        "on_batch_end()",
        *("_current_fx", "_first_loop_iter"),
    ),
    "trainer.connectors.signal_connector:_SignalConnector": ("register_signal_handlers()",),
}


@cache
def load(name: str) -> Any:
    package = import_module(name)
    needs = {f"{name}.{path}": members for path, members in _NEEDS.items()}
    require(name.partition(".")[0], package.__version__, _WORKS, needs)
    return package


def imported() -> list[str]:
    return [name for name in NAMES if name in sys.modules]


def of(value: object) -> Any:
    """The package that a trainer, a module or an accelerator is built on."""
    homes = (kind.__module__ for kind in type(value).__mro__)
    return load(next(name for home in homes for name in NAMES if home.startswith(f"{name}.")))


def _first() -> str:
    installed = [name for name in NAMES if find_spec(name.partition(".")[0])]
    return (*imported(), *installed, *NAMES)[0]


FIRST = load(_first())  # for base classes, and for functions that work on either's objects
