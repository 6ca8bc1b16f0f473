"""Goes on from what ``paft checkpoint import`` kept of a ``Trainer``'s loop."""

import json
from collections.abc import Mapping
from typing import Any

from paft.integrations.transformers.progress import OF_STATE


def load(trainer: Any, kept: Mapping[str, Any]) -> None:
    state = json.loads(kept["state"])
    # The step is the import's, which --step may have chosen.
    vars(trainer.state).update({k: state[k] for k in state.keys() & OF_STATE if k != "global_step"})
    if kept["scaler"] and trainer.accelerator.scaler:
        trainer.accelerator.scaler.load_state_dict(kept["scaler"])
    if trainer.args.restore_callback_states_from_checkpoint:
        for name, stored in (state.get("stateful_callbacks") or {}).items():
            ours = [c for c in trainer.callback_handler.callbacks if type(c).__name__ == name]
            each = stored if isinstance(stored, list) else [stored]
            for callback, own in zip(ours, each, strict=False):
                vars(callback).update(own.get("attributes", {}))
