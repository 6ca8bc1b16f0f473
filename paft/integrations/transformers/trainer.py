"""The mixin: it takes the job's options, and leaves files and the hub to the leader."""

import logging
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from transformers.trainer_jit_checkpoint import JITCheckpointCallback

from paft.integrations import driver
from paft.integrations.calls import Calls
from paft.integrations.patches import replaced
from paft.integrations.transformers import folders, refusals, shards
from paft.integrations.transformers.fit import Fit
from paft.integrations.trl.fit import GeneratingFit
from paft.integrations.trl.settings import library_class
from paft.training.connection.environment import Environment
from paft.training.errors import JobError

if TYPE_CHECKING:
    _Base = transformers.Trainer
else:
    _Base = object


def _applies(record: logging.LogRecord) -> bool:
    """The library takes the process group of a replica of one rank for a mistaken launch."""
    about_group = "but parallel_mode != ParallelMode.DISTRIBUTED" in str(record.msg)
    return not about_group or torch.distributed.get_world_size() > 1


logging.getLogger("transformers.training_args").addFilter(_applies)


class FaultTolerant(_Base):
    """Put it before any subclass of ``transformers.Trainer``.

    ``paft.Job``'s options go by name to the constructor.
    """

    _fit: Fit | None = None
    _unread = ""
    _built = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        options = {name: kwargs.pop(name) for name in driver.OPTIONS & kwargs.keys()}
        self._job_options = driver.checked(options)
        self._job_calls = Calls(self._job_options)
        given = [*args, *kwargs.values()]
        arguments = next((e for e in given if isinstance(e, transformers.TrainingArguments)), None)
        if arguments:
            refusals.of_arguments(arguments)  # before the library looks for what they need
        if arguments and not arguments.save_only_model and shards.are_asked_for(given, arguments):
            with replaced(arguments, save_only_model=True):  # or the library refuses them
                super().__init__(*args, **kwargs)
            self.args.save_only_model = False  # TRL may have made a copy
        else:
            super().__init__(*args, **kwargs)
        refusals.of_trainer(self)
        if on_signal := self.pop_callback(JITCheckpointCallback):  # the job does that for itself
            on_signal.on_train_end(self.args, self.state, self.control)  # which frees SIGTERM
            if self._job_options.get("checkpoint_dir") is None:
                self._job_options["checkpoint_dir"] = Path(str(self.args.output_dir), "paft")
        self._built = True
        self.state.is_world_process_zero = self.is_world_process_zero()
        self.state.is_local_process_zero = self.is_local_process_zero()

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        folder, self._unread = folders.to_resume(resume_from_checkpoint, self.args)
        searches = self.args.auto_find_batch_size
        try:
            with replaced(self.args, auto_find_batch_size=False):
                return super().train(folder, *args, **kwargs)
        except torch.OutOfMemoryError as error:
            if not searches:
                raise
            raise JobError(
                "a device is out of memory, and auto_find_batch_size cannot shrink the batches of "
                "a job under way; lower per_device_train_batch_size or per_device_eval_batch_size"
            ) from error

    def init_hf_repo(self, *args: Any, **kwargs: Any) -> None:
        if self._built or Environment().first_leader:  # a restart must not depend on the hub
            super().init_hf_repo(*args, **kwargs)

    def is_world_process_zero(self) -> bool:
        return self._leads() and super().is_world_process_zero()

    def is_local_process_zero(self) -> bool:
        return self._leads() and super().is_local_process_zero()

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        if self._leads():
            super().save_model(*args, **kwargs)

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        return super().push_to_hub(*args, **kwargs) if self._leads() else None

    def _push_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        if self.hub_model_id is None:
            self.init_hf_repo()
        super()._push_from_checkpoint(*args, **kwargs)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        with folders.loading_weights(self, resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)

    def _load_best_model(self) -> None:
        with folders.loading_weights(self, self.state.best_model_checkpoint):
            super()._load_best_model()

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        with shards.giving_whole_tensors(self):
            super()._save_optimizer_and_scheduler(output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint and shards.is_sharded(self.model):
            shards.load_optimizer(self, checkpoint)
        else:
            super()._load_optimizer_and_scheduler(checkpoint)

    def _leads(self) -> bool:
        """In the constructor every replica does, as each needs what process zero sets up."""
        return self._fit.leads if self._fit else not self._built or Environment().first_leader

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        refusals.of_arguments(self.args)
        with ExitStack() as resources:
            resources.callback(setattr, self, "_fit", None)
            kind = GeneratingFit if library_class(self) else Fit
            options = self._job_calls.begin((self.args.max_steps, self.args.num_train_epochs))
            self._fit = kind(self, resources, options)
            output = super()._inner_training_loop(*args, **kwargs)
        self._job_calls.finish()
        return output


class Trainer(FaultTolerant, transformers.Trainer):
    """``transformers.Trainer``, which also takes ``paft.Job``'s options by name."""
