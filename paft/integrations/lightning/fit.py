"""One call of ``fit()``: Lightning's own loops, with a few of their methods replaced."""

import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning.pytorch import callbacks
from lightning.pytorch.utilities import rank_zero_only
from torch.utils.data import DataLoader, IterableDataset

from paft.integrations import driver, sources
from paft.integrations.driver import Driver, Over, refuse, replaced
from paft.integrations.lightning.files import Files
from paft.integrations.lightning.logged import Logged
from paft.integrations.lightning.progress import FitProgress
from paft.integrations.lightning.steps import Held, Steps
from paft.timing import LONG_WAIT
from paft.training.data.stream import Stream

# Their state_dict says all, or they only watch.
_UNWATCHED = (
    callbacks.Checkpoint,
    callbacks.DeviceStatsMonitor,
    callbacks.EarlyStopping,
    callbacks.LearningRateMonitor,
    callbacks.ModelSummary,
    callbacks.ProgressBar,
    callbacks.ThroughputMonitor,
    callbacks.Timer,
)


class Fit:
    def __init__(self, trainer: Any, resources: ExitStack, options: Mapping[str, Any]) -> None:
        self._trainer, self._options, self._resources = trainer, options, resources
        self._job_resources = resources.enter_context(ExitStack())
        seed = int(os.environ.get("PL_GLOBAL_SEED", 0))
        self._driver = Driver(self._job_resources, {"seed": seed, **options})
        self._logged, self._files = Logged(trainer), Files(trainer)
        self._progress = FitProgress(trainer, self._logged, self._files)
        self._steps = Steps(trainer, self._driver, self._logged)
        self._loader: Any = None
        self.finished = False
        self._has_files = self._driver.leads
        fit_loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        resources.enter_context(self._steps.muted)
        # Lightning's handlers would end or requeue the job before it has stored its step.
        resources.enter_context(replaced(trainer._signal_connector, register_signal_handlers=bool))
        resources.enter_context(replaced(epoch_loop._results, log=self._logged.log))
        resources.enter_context(replaced(epoch_loop.automatic_optimization, run=self._train))
        for saver in self._files.savers:
            resources.enter_context(replaced(saver, file_exists=self._files.exists))
        for number, logger in enumerate(trainer.loggers):
            self._wrap(logger, "log_metrics", partial(self._log_row, number))
        self._wrap(fit_loop, "run", self._run)
        self._wrap(fit_loop, "advance", self._epoch)
        self._wrap(fit_loop, "on_advance_end", self._at_length)
        self._wrap(fit_loop, "on_run_end", self._finish)
        self._wrap(epoch_loop, "on_run_start", self._begin_epoch)
        self._wrap(epoch_loop.val_loop, "run", self._at_length)
        self._wrap(trainer._logger_connector, "on_batch_end", self._unmute)
        if self._driver.weights_differ:
            self._wrap(epoch_loop.val_loop, "_on_evaluation_epoch_end", self._take_leaders_figures)

    @property
    def joined(self) -> bool:
        return self._driver.job is not None

    @property
    def leads(self) -> bool:
        return self._driver.leads

    def stand_in(self, loader: Any) -> "_StandIn":
        """Lightning counts one process's batches, and here it sees those of the whole job."""
        trainer = self._trainer
        refuse(
            {
                "several training loaders": (self._loader is not None, "join their datasets"),
                f"training data of type {type(loader).__name__}": (
                    not isinstance(loader, DataLoader | Stream),
                    "give a DataLoader or a paft.Stream",
                ),
            }
        )
        self._loader, accumulation = loader, trainer.accumulate_grad_batches
        count = driver.microbatches_of(loader, accumulation, 1, self._options)
        counted = {
            name: getattr(trainer, name) for name in ("limit_train_batches", "val_check_interval")
        }
        scaled = {
            name: max(1, n * count // accumulation)
            for name, n in counted.items()
            if type(n) is int and n
        }
        self._resources.enter_context(replaced(trainer, accumulate_grad_batches=count, **scaled))
        if not isinstance(loader, Stream) and not isinstance(loader.dataset, IterableDataset):
            return _StandIn(loader, len(loader), self._fetch)
        warnings.filterwarnings("ignore", "Your `IterableDataset` has `__len__`")  # the stand-in's
        length = scaled.get("limit_train_batches") or self._epoch_of_stream(loader, count)
        needs = "set max_steps, or limit_train_batches to a multiple of accumulate_grad_batches"
        refuse({"an epoch of a stream": (length < 0 or length % count, needs)})
        return _StandIn(loader, length, self._fetch)

    def once(self, function: Callable[[], Any]) -> Any:
        """On the leader. Between a job's steps, all wait for that and get the result."""

        def as_leader() -> Any:
            self._follow_leader(runs=True)
            return function()

        job, loop = self._driver.job, self._driver.loop
        if not job or (loop and loop.begun and not loop.committed):
            return as_leader() if self.leads else None
        result = job.once(as_leader)
        self._follow_leader()
        return result

    def write(self, path: Any, exists: bool, write: Callable[[], None]) -> None:
        with self._driver.allow(LONG_WAIT):
            self.once(write)
        self._files.note(path, exists)

    def _epoch_of_stream(self, loader: Any, count: int) -> int:
        steps: int = self._trainer.max_steps
        if isinstance(loader, DataLoader):
            if isinstance(loader.dataset, Sized) and not len(loader) % count:
                return len(loader)
            if steps > 0:
                warnings.warn(
                    "the whole run is one epoch, as a step goes on across the end of an iterable; "
                    "for validation and schedulers that go by epochs, set limit_train_batches",
                    stacklevel=2,
                )
        return steps * count

    def _wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        self._resources.enter_context(
            replaced(owner, **{name: partial(wrapper, getattr(owner, name))})
        )

    def _follow_leader(self, *, runs: bool = False) -> None:
        leads = runs or self.leads
        rank_zero_only.rank = int(not leads)  # type: ignore[attr-defined]
        if leads and not self._has_files:
            self._files.take_over()
        self._has_files = leads

    def _log_row(self, number: int, log: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        def write() -> int:
            log(*args, **kwargs)
            self._trainer.loggers[number].save()
            return self._files.rows[number] + 1

        if not self._logged.holds_row(number, args, kwargs):
            self._files.rows[number] = self.once(write) or self._files.rows[number]

    def _run(self, run: Callable[[], None]) -> None:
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
        begin(fetcher)

    def _join(self) -> None:
        trainer, progress = self._trainer, self._progress
        count, length = trainer.accumulate_grad_batches, trainer.num_training_batches
        progress.place = epoch, batch = (
            trainer.current_epoch,
            trainer.fit_loop.epoch_loop.batch_idx + 1,
        )
        data = sources.data_of(self._loader, count, 1, length)
        self._data = Held(data, epoch * -(-length // count) + -(-batch // count))
        self._files.look()
        self._logged.name_metrics()
        self._driver.join(
            trainer.lightning_module,
            trainer.optimizers[0],
            self._data,
            state={
                f"scheduler{n or ''}": c.scheduler
                for n, c in enumerate(trainer.lr_scheduler_configs)
            },
            progress=progress,
            watched={
                f"callback {each.state_key}": driver.attributes_of(each, "_restarting")
                for each in trainer.callbacks
                if not isinstance(each, _UNWATCHED)
            },
            steps=range(
                trainer.global_step, trainer.max_steps if trainer.max_steps >= 0 else sys.maxsize
            ),
        )
        if (step := self._driver.step) > trainer.global_step:  # an imported checkpoint
            epoch, taken = divmod(step, -(-length // count))
            progress.skip_to(step, (epoch, taken * count))
        self._has_files &= not progress.loaded
        self._follow_leader()
        if not self._driver.loop or (progress.final and trainer.should_stop):
            raise Over
        if progress.final:
            if 0 <= trainer.max_epochs <= progress.place[0]:
                raise Over
            progress.reopen()

    def _fetch(self) -> Any:
        return self._data.fetch(self._steps.next_microbatch())

    def _train(self, optimizer: Any, index: int, kwargs: dict[str, Any]) -> dict[str, Any]:
        output = self._steps.run(optimizer, index, kwargs)
        if self._driver.loop and self._driver.loop.committed:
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
        self._progress.final = True
        self._driver.finish()
        self.finished = True
        self._follow_leader()
        on_run_end()


class _StandIn:
    def __init__(self, loader: Any, length: int, fetch: Callable[[], Any]) -> None:
        self._length, self._fetch = length, fetch
        for name in "dataset", "batch_size", "num_workers", "collate_fn":  # as scripts ask for them
            setattr(self, name, getattr(loader, name, None))

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        while True:
            yield self._fetch()
