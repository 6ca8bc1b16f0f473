"""What a Lightning ``Trainer`` keeps of its loop, for heals and checkpoints to carry."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from paft.integrations.lightning import library
from paft.integrations.lightning.files import Files
from paft.integrations.lightning.logged import Logged
from paft.integrations.patches import replaced
from paft.training.errors import JobError

_OF_CONNECTOR = (
    "_callback_metrics",
    "_logged_metrics",
    "_progress_bar_metrics",
    "_first_loop_iter",
    "_current_fx",
)


class FitProgress:
    def __init__(self, trainer: Any, logged: Logged, files: Files) -> None:
        self._trainer, self._parts = trainer, {"logged": logged, "files": files}
        self._kinds = library.of(trainer).callbacks
        self.place = 0, 0  # the epoch and the batch that come after the last step
        self.final = False  # the loop has ended, and has counted its last epoch as whole
        self.loaded = False
        self.first_epoch: int | None = None  # of the library's checkpoint that the job starts from

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        epoch_loop, connector = trainer.fit_loop.epoch_loop, trainer._logger_connector
        return {
            "trackers": {name: each.state_dict() for name, each in _trackers(trainer.fit_loop)},
            "loop": (epoch_loop._batches_that_stepped, epoch_loop.val_loop._has_run),
            "place": (self.place, self.final, bool(trainer.should_stop)),
            "resumed": str(trainer.ckpt_path or ""),  # ModelCheckpoint never removes that one
            "metrics": {name: getattr(connector, name) for name in _OF_CONNECTOR},
            **{name: part.state_dict() for name, part in self._stateful().items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        trainer, self.loaded = self._trainer, True
        epoch_loop = trainer.fit_loop.epoch_loop
        for name, tracker in _trackers(trainer.fit_loop):
            tracker.load_state_dict(state["trackers"][name])
        epoch_loop._batches_that_stepped, epoch_loop.val_loop._has_run = state["loop"]
        self.place, self.final, trainer.should_stop = state["place"]
        vars(trainer._logger_connector).update(state["metrics"])
        trainer._checkpoint_connector._ckpt_path = state.get("resumed") or None
        trainer.fit_loop.restarting = False  # this state is later than any ckpt_path's
        for loop in trainer.fit_loop, epoch_loop, epoch_loop.val_loop:
            loop.on_iteration_done()
        for name, part in self._stateful().items():
            if state.get(name):
                # An argument is the script's to say. If the run has changed it, that is carried.
                stops = isinstance(part, self._kinds.EarlyStopping)
                own = {"patience": part.patience} if stops else {}
                part.load_state_dict({**state[name], **own})

    def load_imported(self, kept: Mapping[str, Any]) -> None:
        """Hand what ``paft checkpoint import`` kept to the hooks that wrote it.

        The job has loaded the weights, the optimizer and the schedulers by now.
        """
        trainer, self.first_epoch = self._trainer, kept.get("epoch")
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

    def check_place(self, place: tuple[int, int, int], warn: Callable[[str], None]) -> None:
        """The data's place follows from a checkpoint's step, if the global batch is as it was."""
        epoch, before, length = place
        trainer, stored, now = self._trainer, self.first_epoch, epoch + before / length
        if stored is None or stored <= now <= stored + 1:
            return
        text = (
            f"the checkpoint is in epoch {stored}, but with {trainer.accumulate_grad_batches} "
            f"microbatches a step its step is at epoch {now:.2f}. To keep its global batch, give "
            "microbatches= its processes times their accumulate_grad_batches"
        )
        if stored + 1 < trainer.max_epochs <= now:
            raise JobError(text)
        warn(text)

    def skip_to(self, step: int, place: tuple[int, int]) -> None:
        loop, self.place, self.final = self._trainer.fit_loop.epoch_loop, place, True
        updates = loop.automatic_optimization.optim_progress.optimizer.step.total
        updates.ready = updates.completed = loop._batches_that_stepped = step

    def follow(self, place: tuple[int, int, int] | None) -> None:
        """Count an epoch's batches as the data does, whose length or batch size may be new."""
        trainer, (epoch, batch) = self._trainer, self.place
        count, loop = trainer.accumulate_grad_batches, trainer.fit_loop
        if not place:  # a stream's epochs are all alike
            place = *divmod(trainer.global_step * count, loop.max_batches), loop.max_batches
        if not place[0] == epoch == trainer.current_epoch:
            return
        _, before, length = place
        if batch != (taken := before - before % count):
            self.place, batches = (epoch, taken), loop.epoch_loop.batch_progress.current
            vars(batches).update(dict.fromkeys(vars(batches), taken))
        if loop.max_batches != (length := taken + length - before):
            loop.max_batches = length
            if not isinstance(interval := trainer.val_check_interval, int):
                trainer.val_check_batch = max(1, int(length * interval))

    def reopen(self) -> None:
        """Go on after an end, for a job that was given more steps or epochs."""
        (epoch, batch), fit_loop, self.final = self.place, self._trainer.fit_loop, False
        epochs, batches = fit_loop.epoch_progress, fit_loop.epoch_loop.batch_progress
        for tracker in epochs.current, epochs.total:
            tracker.ready = tracker.started = epoch + bool(batch)
            tracker.processed = tracker.completed = epoch
        vars(batches.current).update(dict.fromkeys(vars(batches.current), batch))
        batches.is_last_batch = False
        if not batch:
            fit_loop.on_advance_start()

    def _stateful(self) -> dict[str, Any]:
        trainer = self._trainer
        # That one cannot load its own state, and its attributes say all.
        loading = (c for c in trainer.callbacks if not isinstance(c, self._kinds.SpikeDetection))
        parts = {f"callback {each.state_key}": each for each in loading}
        parts |= {"datamodule": trainer.datamodule} if trainer.datamodule else {}
        return {**self._parts, **parts, "precision": trainer.precision_plugin}


def _trackers(loop: object, path: str = "") -> Iterator[tuple[str, Any]]:
    loops = library.of(loop).loops
    for name, value in vars(loop).items():
        if isinstance(value, loops.progress._BaseProgress):
            yield path + name, value
        elif isinstance(value, loops._Loop):
            yield from _trackers(value, f"{path}{name}.")
