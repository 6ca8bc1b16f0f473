"""What a ``Trainer`` keeps of its loop and its logs, for heals and checkpoints to carry."""

import copy
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from transformers.trainer_callback import ExportableState

from paft.integrations.patches import replaced

OF_STATE = (
    "epoch",
    "global_step",
    "num_input_tokens_seen",
    "total_flos",
    "log_history",
    "best_metric",
    "best_global_step",
    "best_model_checkpoint",
)
OF_TRAINER = (
    "_tr_loss",
    "_total_loss_scalar",
    "_globalstep_last_logged",
    "_initial_global_step",
    "current_flos",
    # TRL's:
    "_metrics",
    "_total_train_tokens",
)


class TrainerProgress:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def state_dict(self) -> dict[str, Any]:
        trainer, state = self._trainer, self._trainer.state
        return {
            "state": {name: getattr(state, name) for name in OF_STATE},
            "trainer": {name: vars(trainer)[name] for name in OF_TRAINER if name in vars(trainer)},
            "callbacks": {name: c.state().get("attributes", {}) for name, c in self._restorable()},
            # A job that only reached its last step goes on if it is given more.
            "stopped": trainer.control.should_training_stop and state.global_step < state.max_steps,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        trainer, state = self._trainer, copy.deepcopy(state)
        vars(trainer.state).update(state["state"])
        vars(trainer).update(state["trainer"])
        trainer._tr_loss = trainer._tr_loss.to(trainer.args.device)
        trainer.control.should_training_stop = state["stopped"]
        for name, callback in self._restorable():
            vars(callback).update(state.get("callbacks", {}).get(name, {}))

    def load_imported(self, kept: Mapping[str, Any]) -> int:
        """Go on from what ``paft checkpoint import`` kept of the loop. Returns that loop's step."""
        trainer, state = self._trainer, json.loads(kept["state"])
        step: int = state.pop("global_step", 0)  # the job's is the import's, as by --step
        vars(trainer.state).update({name: state[name] for name in state.keys() & OF_STATE})
        if kept["scaler"] and trainer.accelerator.scaler:
            trainer.accelerator.scaler.load_state_dict(kept["scaler"])
        if trainer.args.restore_callback_states_from_checkpoint:
            for name, stored in (state.get("stateful_callbacks") or {}).items():
                ours = [c for c in trainer.callback_handler.callbacks if type(c).__name__ == name]
                each = stored if isinstance(stored, list) else [stored]
                for callback, own in zip(ours, each, strict=False):
                    vars(callback).update(own.get("attributes", {}))
        return step

    def _restorable(self) -> list[tuple[str, Any]]:
        """Callbacks that a life may have loaded from a checkpoint that is ahead of the job."""
        trainer = self._trainer
        if not trainer.args.restore_callback_states_from_checkpoint:
            return []
        numbered = enumerate(trainer.callback_handler.callbacks)
        return [
            (f"{n} {type(c).__name__}", c) for n, c in numbered if isinstance(c, ExportableState)
        ]

    @contextmanager
    def additions(self, mode: str = "train") -> Iterator[dict[str, Any]]:
        """Collects what one batch adds to the logs, and leaves them as they were."""
        trainer, added = self._trainer, dict[str, Any]()
        logs = getattr(trainer, "_metrics", {})
        before, seen = logs.get(mode), trainer.state.num_input_tokens_seen
        tokens = getattr(trainer, "_total_train_tokens", 0)
        if before is not None:
            logs[mode] = defaultdict(list)
        lines = added["lines"] = []
        with replaced(trainer, log=lambda logs, *_, **__: lines.append(dict(logs))):
            yield added
        added["seen"] = trainer.state.num_input_tokens_seen - seen
        trainer.state.num_input_tokens_seen = seen
        if before is not None:
            added["metrics"], logs[mode] = dict(logs[mode]), before
        if hasattr(trainer, "_total_train_tokens"):
            added["tokens"] = trainer._total_train_tokens - tokens
            trainer._total_train_tokens = tokens

    def add(self, added: dict[str, Any], mode: str = "train") -> None:
        """As if that batch had run here."""
        trainer = self._trainer
        trainer.state.num_input_tokens_seen += added["seen"]
        trainer.current_flos += added.get("flos", 0)
        if "tokens" in added:
            trainer._total_train_tokens += added["tokens"]
        for name, values in added.get("metrics", {}).items():
            logs = trainer._metrics[mode]
            if name == "num_tokens" and "tokens" in added:
                logs[name] = [trainer._total_train_tokens]
            else:
                logs.setdefault(name, []).extend(values)
        for line in added["lines"]:
            trainer.log(line)
