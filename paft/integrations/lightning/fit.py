"""One call of ``fit()``: Lightning's own loops, with a few of their methods replaced."""

import os
import sys
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from paft.integrations import driver, resuming, sources
from paft.integrations.driver import Driver, Over, refuse
from paft.integrations.holders import attributes_of, set_by_library
from paft.integrations.lightning import library, loaders, refusals
from paft.integrations.lightning.experiments import following_the_lead
from paft.integrations.lightning.files import Files
from paft.integrations.lightning.logged import Logged
from paft.integrations.lightning.progress import FitProgress
from paft.integrations.lightning.steps import Held, Steps
from paft.integrations.patches import replaced, wrapped
from paft.system.shortage import summary
from paft.timing import LONG_WAIT
from paft.training.connection.environment import Environment
from paft.training.data.iterables import has_state
from paft.training.data.samplers import batch_size_of
from paft.training.data.stream import Stream
from paft.training.state.attributes import Partly

# What these keep is in their state_dict, or is a reading of this process.
_KEEP_THEIR_OWN = (
    *("Checkpoint", "DeviceStatsMonitor", "LearningRateMonitor", "ModelSummary"),
    *("ProgressBar", "ThroughputMonitor", "Timer"),
)
_OF_PROCESS = ("callbacks", "state", "_loggers", "_train_start_time", "_last_val_time")


class Fit:
    def __init__(self, trainer: Any, resources: ExitStack, options: Mapping[str, Any]) -> None:
        self._trainer, self._options, self._resources = trainer, options, resources
        self._package = library.of(trainer)
        self._job_resources = resources.enter_context(ExitStack())
        self._unlimited = resources.enter_context(ExitStack())
        seed = int(text) if (text := os.environ.get("PL_GLOBAL_SEED")) else None
        self._driver = Driver(self._job_resources, {"seed": seed, **options})
        self._logged, self._files = Logged(trainer), Files(trainer)
        self._progress = FitProgress(trainer, self._logged, self._files)
        self._driver.importers["lightning"] = self._progress.load_imported
        self._steps = Steps(trainer, self._driver, self._logged)
        self._loader: Any = None
        self.finished = self._spread = self._one_epoch = self._sets_up = False
        self._has_files = self._driver.leads and not trainer.global_rank
        self._rows: list[tuple[int, Callable[[], None]]] = []  # each with its logger's number
        enter, epoch_loop = resources.enter_context, trainer.fit_loop.epoch_loop
        enter(self._steps.muted)
        # Lightning's handlers would end or requeue the job before it has stored its step.
        enter(replaced(trainer._signal_connector, register_signal_handlers=bool))
        enter(replaced(epoch_loop._results, log=self._logged.log))
        enter(replaced(epoch_loop.automatic_optimization, run=self._train))
        for saver in self._files.savers:
            enter(replaced(saver, file_exists=self._files.exists))
        enter(following_the_lead(trainer.loggers))
        for number, logger in enumerate(trainer.loggers):
            enter(wrapped(logger, log_metrics=partial(self._log_row, number)))
        connector, fit_loop = trainer._checkpoint_connector, trainer.fit_loop
        enter(wrapped(connector, resume_start=self._resume, restore_training_state=self._restore))
        enter(wrapped(fit_loop, run=self._run, on_run_start=self._insist, on_run_end=self._finish))
        enter(wrapped(fit_loop, advance=self._epoch, on_advance_end=self._at_length))
        enter(wrapped(epoch_loop, on_run_start=self._begin_epoch))
        enter(wrapped(epoch_loop.val_loop, run=self._at_length))
        enter(wrapped(trainer._logger_connector, on_batch_end=self._unmute))
        if self._driver.weights_differ:
            enter(wrapped(epoch_loop.val_loop, _on_evaluation_epoch_end=self._take_leaders_figures))

    @property
    def joined(self) -> bool:
        return self._driver.runtime is not None

    @property
    def leads(self) -> bool:
        return self._driver.leads

    @property
    def _in_batch(self) -> bool:
        loop = self._driver.loop
        return bool(loop and loop.begun and not loop.committed)

    def stand_in(self, loader: Any) -> loaders.StandIn:
        """Lightning counts one process's batches, and here it sees those of the whole job."""
        trainer = self._trainer
        refuse(
            {
                "several training loaders": (self._loader is not None, "join their datasets"),
                f"training data of type {type(loader).__name__}": (
                    not (
                        isinstance(loader, DataLoader | IterableDataset | Stream)
                        or has_state(loader)
                    ),
                    "give a DataLoader, a paft.Stream, or a loader with state_dict",
                ),
            }
        )
        self._loader, accumulation = loader, trainer.accumulate_grad_batches
        ranks = trainer.distributed_sampler_kwargs["num_replicas"]
        self._size = batch_size_of(loader)
        count = driver.microbatches_of(loader, accumulation, ranks, self._options, self._size)
        self._spread = count > accumulation  # DDP would have more processes than a replica has
        counted = {
            name: getattr(trainer, name) for name in ("limit_train_batches", "val_check_interval")
        }
        scaled = {
            name: max(1, n * count // accumulation)
            for name, n in counted.items()
            if type(n) is int and n
        }
        self._resources.enter_context(replaced(trainer, accumulate_grad_batches=count, **scaled))
        if sources.is_indexed(loader):
            length = len(loader)
            if trainer.world_size > 1:
                processes = max(1, count // accumulation)
                self._loader, length = loaders.of_rank(trainer, loader, processes)
            elif self._spread:
                loaders.warn_if_unshuffled(trainer, loader)
            return loaders.StandIn(loader, length, self._fetch)
        warnings.filterwarnings("ignore", "Your `IterableDataset` has `__len__`")  # the stand-in's
        length = scaled.get("limit_train_batches") or self._epoch_of_stream(loader, count)
        needs = "set max_steps, or limit_train_batches to a multiple of accumulate_grad_batches"
        refuse({"an epoch of a stream": (length < 0 or length % count, needs)})
        return loaders.StandIn(loader, length, self._fetch)

    def once(self, function: Callable[[], Any]) -> Any:
        """On the lead replica. Between steps, all wait for that and get its first rank's result."""

        def as_leader() -> Any:
            self._follow_leader(runs=True)
            return function()

        if not self.joined or self._in_batch:
            return as_leader() if self.leads else None
        result = self._driver.once(as_leader)
        self._follow_leader()
        return result

    def require_alone(self, name: str) -> None:
        """For what would give a batch something of the other processes' batches under DDP."""
        spans_too_few = self._in_batch and self._spread
        refuse({f"{name} in a training step": (spans_too_few, refusals.ONE_REPLICA)})

    def write(self, path: Any, exists: bool, write: Callable[[], None]) -> None:
        with self._driver.allow(LONG_WAIT):
            self.once(write)
        self._files.note(path, exists)

    def _epoch_of_stream(self, loader: Any, count: int) -> int:
        steps: int = self._trainer.max_steps
        if not isinstance(loader, Stream):
            is_sized = isinstance(getattr(loader, "dataset", loader), Sized)
            if is_sized and (steps < 0 or not len(loader) % count):
                return len(loader) + -len(loader) % count
            if steps > 0:
                self._one_epoch = True
                warnings.warn(
                    "the whole run is one epoch, as a step goes on across the end of an iterable; "
                    "to validate after each epoch, set limit_train_batches",
                    stacklevel=2,
                )
        return steps * count

    def _follow_leader(self, *, runs: bool = False) -> None:
        rank = self._trainer.global_rank or int(not (runs or self.leads))
        self._package.utilities.rank_zero_only.rank, leads = rank, not rank
        had_files, self._has_files = self._has_files, leads
        if leads and not had_files:
            self._files.take_over()
            with replaced(self, _sets_up=True), self._files.set_up_again():
                self._set_up_leader()

    def _set_up_leader(self) -> None:
        """As Lightning did on the first leader, before the first batch."""
        trainer = self._trainer
        if trainer.enable_autolog_hparams:
            self._package.loggers.utilities._log_hyperparams(trainer)
        for each in trainer.callbacks:
            if isinstance(each, self._package.callbacks.ThroughputMonitor):
                for stage in each._throughputs:
                    with replaced(trainer.state, stage=stage):
                        each._start(trainer)

    def _log_row(self, number: int, log: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """A rank may log without the others, so its rows wait until they all end the step."""
        if self._sets_up:  # TensorBoard's logger has a row for the hyperparameters
            log(*args, **kwargs)
        elif self._logged.holds_row(number, args, kwargs):
            return
        elif self._trainer.world_size == 1:
            self._rows.append((number, partial(log, *args, **kwargs)))
            self._write_rows()
        elif self._driver.loop:
            args, kwargs = apply_to_collection((args, kwargs), Tensor, lambda t: t.detach().clone())
            self._rows.append((number, partial(log, *args, **kwargs)))
        elif self._has_files:
            log(*args, **kwargs)
            self._files.rows[number] += 1

    def _write_rows(self) -> None:
        def write() -> list[int]:
            counts = list(self._files.rows)
            for number, log in rows if self._has_files else ():
                log()
                self._trainer.loggers[number].save()
                counts[number] += 1
            return counts

        rows, self._rows = self._rows, []
        if self._trainer.loggers and self._trainer.strategy.among_ranks(bool(rows)):
            self._files.rows = self.once(write) or self._files.rows

    def _resume(self, start: Callable[..., None], given: Any = None, **options: Any) -> None:
        first, *others = self._trainer.strategy.among_ranks([resuming.at_launch(given), given])
        for path in first, *_whole(*others):
            try:
                start(path, **options)
            except Exception as error:
                self._driver.unread = f"{path} cannot be loaded ({summary(error)})"
            else:
                self._driver.unread = ""
                return
        start(None)

    def _restore(self, restore: Callable[[], None]) -> None:
        schedulers = [each.scheduler for each in self._trainer.lr_scheduler_configs]
        self._driver.settings = resuming.Settings(self._trainer.optimizers, schedulers)
        restore()
        loop = self._trainer.fit_loop
        with replaced(loop.epoch_loop, max_steps=-1):  # or it enters a finished epoch again
            loop.restarting = loop.restarting

    def _is_at_end(self) -> bool:
        trainer = self._trainer
        steps, epochs = trainer.global_step, trainer.fit_loop.epoch_progress.current.processed
        return bool(0 <= trainer.max_steps <= steps or 0 <= trainer.max_epochs <= epochs)

    def _insist(self, before: Callable[[], None] = lambda: None) -> None:
        """Lightning skips its loop after a last checkpoint, but the job may be behind that."""
        loop = self._trainer.fit_loop
        self._unlimited.close()
        before()
        if self._trainer.ckpt_path and self._is_at_end() and Environment().spec:
            self._unlimited.enter_context(replaced(loop, max_epochs=-1))
            self._unlimited.enter_context(replaced(loop.epoch_loop, max_steps=-1))

    def _run(self, run: Callable[[], None]) -> None:
        self._insist()
        with self._job_resources:
            run()

    def _epoch(self, advance: Callable[[], None]) -> None:
        try:
            advance()
        except Over:
            raise StopIteration from None  # which ends Lightning's loop, past the epoch's hooks

    def _begin_epoch(self, begin: Callable[[Any], None], fetcher: Any) -> None:
        if not self.joined:
            self._join()
        self._progress.follow(self._driver.place)
        begin(fetcher)

    def _join(self) -> None:
        trainer, progress = self._trainer, self._progress
        self._unlimited.close()
        count, length = trainer.accumulate_grad_batches, trainer.num_training_batches
        progress.place = epoch, batch = (
            trainer.current_epoch,
            trainer.fit_loop.epoch_loop.batch_idx + 1,
        )
        progress.first_epoch = epoch - (not batch) if trainer.global_step else None
        data = sources.data_of(self._loader, count, 1, length, self._size)
        iterable = not (isinstance(self._loader, Stream) or sources.is_indexed(self._loader))
        self._data = Held(data, epoch * -(-length // count) + -(-batch // count), own=iterable)
        refusals.of_job(trainer, spread=self._spread, one_epoch=self._one_epoch)
        self._files.look()
        self._logged.name_metrics()
        self._driver.join(
            trainer.strategy.model,
            trainer.optimizers[0],
            self._data,
            state={
                f"scheduler{n or ''}": c.scheduler
                for n, c in enumerate(trainer.lr_scheduler_configs)
            },
            progress=progress,
            watched=self._watched(),
            steps=range(
                trainer.global_step, trainer.max_steps if trainer.max_steps >= 0 else sys.maxsize
            ),
        )
        if (step := self._driver.step) > trainer.global_step:  # an imported checkpoint
            epoch, taken = divmod(step, -(-length // count))
            progress.skip_to(step, (epoch, taken * count))
        if not progress.loaded and (place := self._driver.place):
            progress.check_place(place, self._driver.warn)
        self._has_files &= not progress.loaded
        self._follow_leader()
        ended = trainer.should_stop if progress.final else not progress.loaded and self._is_at_end()
        if ended or not self._driver.loop:
            raise Over
        if progress.final:
            if 0 <= trainer.max_epochs <= progress.place[0]:
                raise Over
            progress.reopen()

    def _watched(self) -> dict[str, Partly]:
        trainer, loader = self._trainer, self._loader
        data = [getattr(loader, name, None) for name in ("dataset", "collate_fn", "sampler")]
        watched = {"trainer": attributes_of(trainer, *_OF_PROCESS, data=data)}
        kinds = tuple(getattr(self._package.callbacks, name) for name in _KEEP_THEIR_OWN)
        for each in trainer.callbacks:
            own = set_by_library(each) if isinstance(each, kinds) else ()
            watched[f"callback {each.state_key}"] = attributes_of(
                each, "_restarting", *own, data=data
            )
        if module := trainer.datamodule:  # whose other attributes are the data
            others = (n for n, v in vars(module).items() if not isinstance(v, int | float | str))
            watched["datamodule"] = attributes_of(module, *others)
        return watched

    def _fetch(self) -> Any:
        if self._driver.committed:
            self._write_rows()
        return self._data.fetch(self._steps.next_microbatch())

    def _train(self, optimizer: Any, index: int, kwargs: dict[str, Any]) -> dict[str, Any]:
        output = self._steps.run(optimizer, index, kwargs)
        if self._driver.committed:
            ended = index + 1 == self._trainer.num_training_batches
            self._progress.place = self._trainer.current_epoch + ended, 0 if ended else index + 1
            self._follow_leader()
        return output

    def _unmute(self, on_batch_end: Callable[[], None]) -> None:
        self._steps.muted.close()
        on_batch_end()

    def _at_length(self, work: Callable[[], Any]) -> Any:
        with self._driver.allow(LONG_WAIT):
            return work()

    def _take_leaders_figures(self, end_validation: Callable[[], None]) -> None:
        end_validation()
        trainer = self._trainer
        if self.joined:
            results = trainer._results
            figures = self.once(lambda: {name: each._computed for name, each in results.items()})
            for name in results.keys() & (figures or {}):
                results[name]._computed = figures[name]
            trainer._logger_connector.on_epoch_end()

    def _finish(self, on_run_end: Callable[[], None]) -> None:
        """The job's last state is the last step's, whatever the hooks at the end do to it."""
        if self._driver.loop:
            self._write_rows()
        self._progress.final = True
        self._driver.finish()
        self.finished = True
        self._follow_leader()
        on_run_end()


def _whole(given: Any) -> Iterator[Any]:
    """``given``, and then the one before, if it is the newest in its folder and half written."""
    yield given
    path = Path(given or "")
    with suppress(OSError, ValueError):
        *_, older, newest = sorted(path.parent.glob(f"*{path.suffix}"), key=os.path.getmtime)
        if newest == path and path.is_file() and not zipfile.is_zipfile(path):
            warnings.warn(f"{path} is half written; resuming from {older}", stacklevel=2)
            yield str(older)
