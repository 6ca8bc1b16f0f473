"""Hands what ``paft checkpoint import`` kept of Lightning's file to the hooks that wrote it."""

from collections.abc import Mapping
from typing import Any

from paft.integrations.driver import replaced


def load(trainer: Any, kept: Mapping[str, Any]) -> None:
    """The job has loaded the weights, the optimizer and the schedulers by now."""
    module, connector = trainer.lightning_module, trainer._checkpoint_connector
    trained = "current_model_state" if "state_dict" in kept else "state_dict"
    checkpoint = {
        **kept,
        trained: module.state_dict(),
        "optimizer_states": [each.state_dict() for each in trainer.optimizers],
        "lr_schedulers": [each.scheduler.state_dict() for each in trainer.lr_scheduler_configs],
    }
    module.on_load_checkpoint(checkpoint)
    with replaced(connector, _loaded_checkpoint=checkpoint):
        connector.restore_datamodule()
        connector.restore_callbacks()
        connector.restore_precision_plugin_state()
