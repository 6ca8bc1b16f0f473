"""One call of ``train()``: the library's own loop, with a few of its methods replaced.

The loop is given placeholders for a step's microbatches. When it asks to train on the last, the
job's inner loop runs the real ``training_step`` on this replica's share.
"""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import torch
from accelerate import DistributedType
from torch.utils.data import DataLoader
from transformers import PreTrainedConfig
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, has_length

from paft.checkpoint.internal import ReplicaRanks
from paft.integrations import driver, sources
from paft.integrations.counted import Counted
from paft.integrations.driver import Driver, Over
from paft.integrations.holders import attributes_of
from paft.integrations.patches import replaced
from paft.integrations.resuming import Settings
from paft.integrations.transformers import old_batch, sentences
from paft.integrations.transformers.beside import Beside
from paft.integrations.transformers.evaluation import Evaluation
from paft.integrations.transformers.progress import OF_STATE, OF_TRAINER, TrainerProgress
from paft.integrations.transformers.reporters import Reporter, is_reporter, release
from paft.training import accelerated
from paft.training.data.loader import Loader
from paft.training.data.source import Data
from paft.training.data.stream import Stream
from paft.training.errors import JobError

_NOT_THE_SCRIPTS = (
    *OF_TRAINER,
    "control",
    "model",
    "model_wrapped",
    "lr_scheduler",
    "train_dataset",
    "eval_dataset",
    "current_gradient_accumulation_steps",
    "_eval_dataloaders",
    "_job_options",
    "_job_calls",
    "_fit",
    "_signature_columns",
    "_mixed_mesh_grads",
    "push_in_progress",
    "hub_model_id",
    "prediction_step",
)
_NO_BATCHES = DataLoader[Any](cast(Any, ()), generator=torch.Generator())  # or it draws a seed
_OF_LEADER = ("is_world_process_zero", "is_local_process_zero", "stateful_callbacks")


class Fit:
    _local: tuple[str, ...] = ()  # further attributes of the trainer that are not the job's state

    _shares_batches = True  # of an evaluation

    def __init__(self, trainer: Any, resources: ExitStack, options: Mapping[str, Any]) -> None:
        self._trainer, args = trainer, trainer.args
        data, accumulation = trainer.train_dataset, args.gradient_accumulation_steps
        self._data_ranks = args.world_size // trainer.get_tp_size()
        self._count = driver.microbatches_of(
            data, accumulation, self._data_ranks, options, args.train_batch_size
        )
        self._processes = max(1, self._count // accumulation)  # that torchrun would have started
        self._progress, self._saving = TrainerProgress(trainer), False
        seed = {"seed": args.seed} if options.get("seed") is None else {}
        self._driver = Driver(resources, {**options, **seed})
        self._driver.unread = trainer._unread
        self._evaluation = Evaluation(
            trainer, self._driver, resources, self._processes, shares=self._shares_batches
        )
        methods: dict[str, Callable[..., Any]] = {
            "_init_training_state": self._init_state,
            "create_scheduler": self._create_scheduler,
            "_prepare_for_training": self._prepare,
            "_run_epoch": self._run_epoch,
            "get_batch_samples": self._begin_step,
            "training_step": self._train,
            "_save_checkpoint": self._save,
            "_finalize_training": self._finalize,
            "_load_rng_state": lambda _: None,
            "floating_point_ops": lambda _: 0,
            "_track_num_input_tokens": lambda _: None,
        }
        if hasattr(trainer, "get_resumed_dataloader"):  # earlier versions have none
            methods["get_resumed_dataloader"] = lambda loader, _: loader
        if isinstance(data, Stream):
            methods["get_train_dataloader"] = lambda: data
        elif trainer.accelerator.split_batches:
            methods["get_train_dataloader"] = lambda: accelerated.split(
                self._own.get_train_dataloader(), self._processes, trainer.accelerator.even_batches
            )
        self._own = SimpleNamespace(**{name: getattr(trainer, name) for name in methods})
        handler = trainer.callback_handler
        handler.callbacks = [
            Reporter(each, self._follow_leader, self._once) if is_reporter(each) else each
            for each in handler.callbacks
        ]
        resources.enter_context(replaced(trainer, **methods))
        resources.callback(release, handler)
        self._ignores_skip = args.ignore_data_skip
        resources.enter_context(
            replaced(args, gradient_accumulation_steps=self._count, ignore_data_skip=False)
        )

    @property
    def leads(self) -> bool:
        return self._saving or self._driver.leads

    def _follow_leader(self) -> bool:
        """Until the job is joined every replica looks like process zero, as each may become it."""
        trainer = self._trainer
        joined = self._driver.runtime is not None
        trainer.state.is_world_process_zero = trainer.args.process_index == 0 and (
            self.leads or not joined
        )
        trainer.state.is_local_process_zero = trainer.args.local_process_index == 0 and (
            self.leads or not joined
        )
        return self.leads

    def _once(self, function: Callable[[], Any]) -> Any:
        result = self._driver.once(function) if self._driver.runtime else function()
        self._follow_leader()
        return result

    def _init_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        """The loop over epochs begins at 0, as the job may be behind the checkpoint."""
        handler = self._trainer.callback_handler
        kinds = list(map(type, handler.callbacks))
        self._own._init_training_state(*args, **kwargs)
        if list(map(type, handler.callbacks)) != kinds:  # those that it restores go to the end
            handler.callbacks.sort(key=lambda each: kinds.index(type(each)))
        return 0, 0

    def _create_scheduler(self, *args: Any, **kwargs: Any) -> Any:
        scheduler, trainer = self._own.create_scheduler(*args, **kwargs), self._trainer
        if not self._driver.runtime:
            self._driver.settings = Settings([trainer.optimizer], [trainer.lr_scheduler])
        return scheduler

    def _prepare(self, *args: Any, **kwargs: Any) -> Any:
        state = self._trainer.accelerator.state
        needless = state.num_processes == 1 and not self._trainer.is_fsdp_enabled
        alone = {"distributed_type": DistributedType.NO} if needless else {}
        self._follow_leader()
        with replaced(state, **alone):  # a DDP of one process would only cost time and memory
            return self._own._prepare_for_training(*args, **kwargs)

    def _data_of(self, loader: Any) -> Data:
        args, most = self._trainer.args, len(loader) if has_length(loader) else None
        data = sources.data_of(loader, self._count, self._data_ranks, most, args.train_batch_size)
        if isinstance(data, Loader):  # whose epochs may be shorter than its len() says
            data.epochs = self._trainer.state.num_train_epochs
        return data

    def _join(self, model: Any, loader: Any) -> None:
        def require_steps(step: int) -> None:
            if has_length(loader):
                old_batch.require_steps(trainer, step, self._count, len(loader))

        trainer, args = self._trainer, self._trainer.args
        require_steps(trainer.state.global_step)
        self._driver.importers["transformers"] = lambda kept: require_steps(
            self._progress.load_imported(kept)
        )
        sentences.set_up(trainer, model)
        source = self._data_of(loader)
        skips = not self._ignores_skip or isinstance(source, Loader)  # which skips at no cost
        self._data = Counted(source, self._count_items, skips=skips)
        data = trainer.train_dataset, trainer.eval_dataset, trainer.data_collator
        watched = {
            f"callback {number} ({type(each).__name__})": attributes_of(each, data=data)
            for number, each in enumerate(trainer.callback_handler.callbacks)
            if not isinstance(each, Reporter)
        }
        local = *_NOT_THE_SCRIPTS, *vars(self._own), *self._local
        if inspect.isfunction(trainer.compute_metrics):  # which subclasses set aside to evaluate
            local += ("compute_metrics",)
        watched["trainer"] = attributes_of(trainer, *local, data=data)
        watched["trainer.args"] = attributes_of(args)
        watched["trainer.state"] = attributes_of(trainer.state, *OF_STATE, *_OF_LEADER)
        ranks = ReplicaRanks(args.process_index, args.world_size)
        self._beside = Beside(trainer.optimizer, [model, trainer._job_options.get("state")], ranks)
        self._set_training(model)
        self._driver.join(
            model,
            trainer.optimizer,
            self._data,
            state={"scheduler": trainer.lr_scheduler, **self._beside.state},
            progress=self._progress,
            watched=watched,
            steps=range(trainer.state.global_step, trainer.state.max_steps),
        )
        if (step := self._driver.step) > trainer.state.global_step:  # an imported checkpoint
            trainer.state.global_step = step
            trainer._initial_global_step = trainer._globalstep_last_logged = step
        if (place := self._driver.place) and (
            jump := old_batch.jump(trainer.state, self._count, place)
        ):
            self._driver.warn(jump)
        self._follow_leader()

    def _run_epoch(self, *, model: Any, train_dataloader: Any, **given: Any) -> None:
        trainer, self._model = self._trainer, model
        if not self._driver.runtime:
            self._join(model, train_dataloader)
        steps = given["num_update_steps_per_epoch"]
        epoch, taken = divmod(trainer.state.global_step, steps)
        if place := self._driver.place:
            epoch, before, length = place
            taken = before // self._count
            steps = taken - (before - length) // self._count
        else:  # a step goes on across the end of a stream
            given["steps_in_epoch"] = steps * self._count
        last = trainer.state.global_step + steps - taken
        given |= {
            "num_update_steps_per_epoch": steps,
            "epoch": epoch,
            "epochs_trained": epoch,
            "steps_trained_in_current_epoch": taken * self._count,
            "resume_from_checkpoint": "",  # not None, so that it skips those steps
        }
        with suppress(Over):
            if self._driver.loop and not trainer.control.should_training_stop:
                self._own._run_epoch(model=model, train_dataloader=_NO_BATCHES, **given)
            place = self._driver.place
            is_last = place and place[0] >= trainer.state.num_train_epochs
            if is_last and not trainer.control.should_training_stop:
                self._driver.advance()  # which ends the job
        control = trainer.control
        control.should_training_stop |= not self._driver.loop
        cut_short = trainer.state.global_step < last and not control.should_training_stop
        driver.refuse({"should_epoch_stop": (cut_short, "a job takes every batch of an epoch")})

    def _set_training(self, model: Any) -> None:
        """``training_step`` does this too, but by then peers may be reading the state."""
        model.train()
        self._trainer.optimizer.train()

    def _begin_step(self, _: Iterator[Any], count: int, device: torch.device) -> tuple[Any, Any]:
        self._set_training(self._model)
        loop = self._driver.advance()
        if loop.number != (number := self._trainer.state.global_step + 1):
            raise JobError(
                f"the Trainer is at step {number} and the job at step {loop.number}; leave "
                "state.global_step to the Trainer"
            )
        count = len(loop.microbatches)  # the Trainer goes by len(), which may be an estimate
        self._waiting, total = count, self._data.total(loop.microbatches)
        return [{}] * count, None if total is None else torch.tensor(total, device=device)

    def _count_items(self, batch: Any) -> tuple[Any, float | None]:
        (batch,), items = self._own.get_batch_samples(iter([batch]), 1, self._trainer.args.device)
        return batch, None if items is None else float(items)

    def _items_for(self, position: int, items: torch.Tensor | None) -> torch.Tensor | None:
        """Unless they share their counts, processes divide by their own, and are then averaged."""
        if items is None or self._trainer.args.average_tokens_across_devices:
            return items
        assert self._driver.loop
        microbatches = self._driver.loop.microbatches
        processes = min(self._processes, len(microbatches))
        own = self._data.total(microbatches[position % processes :: processes])
        return items.new_tensor(processes * (own or 0.0))

    def _train(self, model: Any, _: Any, items: torch.Tensor | None = None) -> torch.Tensor:
        def run(position: int, inputs: Any) -> dict[str, Any]:
            divisor = self._items_for(position, items)
            with self._progress.additions() as added:
                added["loss"] = float(self._own.training_step(model, inputs, divisor))
                added["flos"] = float(self._own.floating_point_ops(inputs))
                self._own._track_num_input_tokens(inputs)
            return added

        self._waiting -= 1
        outputs = [] if self._waiting else self._driver.compute(run)
        if outputs:
            self._beside.average()
        self._follow_leader()
        for added in outputs:
            self._progress.add(added)
        loss = sum((added["loss"] for added in outputs), 0.0)
        return torch.tensor(loss, device=self._trainer.args.device)

    def _save(self, model: Any, trial: Any) -> None:
        def save() -> Any:
            name = f"{PREFIX_CHECKPOINT_DIR}-{trainer.state.global_step}"
            folder = Path(trainer._get_output_dir(trial=trial), name)
            with suppress(FileNotFoundError):  # a step that is done again finds its folder
                os.utime(folder)  # older ones are told by their times
                if trainer.args.should_save:
                    (folder / TRAINER_STATE_NAME).unlink()  # or it would look whole meanwhile
            with replaced(self, _saving=True), self._driver.allow(trainer.args.ddp_timeout):
                configs = {id(c): c for m in model.modules() if (c := vars(m).get("config"))}
                before = [
                    (c, dict(vars(c))) for c in configs.values() if isinstance(c, PreTrainedConfig)
                ]
                self._own._save_checkpoint(model, trial)
                for config, fields in before:  # saving fills some in, on this replica alone
                    vars(config).update(fields)
            return trainer.state.best_model_checkpoint

        trainer = self._trainer
        trainer.store_flos()
        trainer.state.best_model_checkpoint = (
            self._once(save) or trainer.state.best_model_checkpoint
        )

    def _finalize(self, *args: Any, **kwargs: Any) -> Any:
        """The job's last state is the last step's, and not the best one that is loaded now."""
        self._driver.finish()
        trainer, leads = self._trainer, self._follow_leader()
        best = trainer.args.load_best_model_at_end and trainer.state.best_model_checkpoint
        gone = leads and trainer.args.should_save and best and not Path(best).is_dir()
        why = f"{best} is gone; raise save_total_limit, and let every replica see output_dir"
        driver.refuse({"load_best_model_at_end": (gone, why)})
        leaves_files = {} if leads else {"save_total_limit": None}
        with replaced(trainer.args, **leaves_files):
            return self._own._finalize_training(*args, **kwargs)
