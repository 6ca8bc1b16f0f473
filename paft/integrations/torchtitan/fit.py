"""One call of ``train()``: torchtitan's own loop, with a few of its methods replaced.

Its step is given one placeholder, with as many labels as this rank has in the whole step. When it
asks to train on that, the job's inner loop runs this replica's share of the real batches.
"""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch.distributed.checkpoint import CheckpointException  # type: ignore[attr-defined]
from torchtitan import train
from torchtitan.components.loss import IGNORE_INDEX
from torchtitan.components.metrics import MetricsProcessor
from torchtitan.trainer import Trainer

from paft.integrations.counted import Counted
from paft.integrations.driver import Driver, Over, refuse
from paft.integrations.patches import beneath_overrides, replaced, wrapped
from paft.integrations.resuming import Settings
from paft.integrations.torchtitan.data import Shards
from paft.system.shortage import summary
from paft.timing import LONG_WAIT
from paft.training.connection.environment import Environment

_LOOP = "train", "train_step", "batch_generator", "should_continue_training"


@contextmanager
def attached(options: Mapping[str, Any], words: list[str]) -> Iterator[None]:
    """In the block, torchtitan's ``main`` reads ``words``, and trains as a job."""
    manager = train.ConfigManager

    def parse() -> Any:
        config = manager().parse_args(words)
        _refuse(config)
        config.training.disable_cuda_graphs = True  # a graph would skip the hooks on gradients
        return config

    def as_job(own: Callable[[Any], None], trainer: Any) -> None:
        with ExitStack() as resources:
            fit = _Fit(trainer, resources, options)
            own(trainer)
            fit.driver.finish()

    with (
        replaced(train, ConfigManager=lambda: SimpleNamespace(parse_args=parse)),
        beneath_overrides(Trainer, "train", as_job),
        beneath_overrides(MetricsProcessor, "_build_metric_logger", _Tracker),
    ):
        yield


def _refuse(config: Any) -> None:
    kind = config._owner
    own = [name for name in _LOOP if getattr(kind, name, None) is not getattr(Trainer, name)]
    refuse(
        {
            kind.__name__: (own, f"it has its own {', '.join(own)}; write that loop with paft.Job"),
            "a dataloader that is not infinite": (
                not getattr(config.dataloader, "infinite", True),
                "a job goes round its data; end it with --training.steps",
            ),
            f"--comm.mode {config.comm.mode}": (config.comm.mode != "default", "leave it out"),
            "--checkpoint.create_seed_checkpoint": (
                config.checkpoint.create_seed_checkpoint,
                "make that with torchtitan alone",
            ),
        }
    )


def _options_of(config: Any) -> dict[str, Any]:
    options = {"exact": config.debug.deterministic, "seed": config.debug.seed or 0}
    saving = config.checkpoint
    if saving.enable and not saving.load_only:
        whole = "://" in saving.folder or saving.folder.startswith("/")
        folder = saving.folder if whole else f"{config.dump_folder.rstrip('/')}/{saving.folder}"
        options["checkpoint_dir"] = f"{folder.rstrip('/')}/paft"
        options |= {"checkpoint_every": saving.interval, "keep": saving.keep_latest_k or None}
    return options


class _Fit:
    def __init__(self, trainer: Any, resources: ExitStack, given: Mapping[str, Any]) -> None:
        self._trainer, config = trainer, trainer.config
        options = {**_options_of(config), **given}
        self.driver = Driver(resources, options)
        self._shards = Shards(trainer, options)
        self._data = Counted(self._shards, _with_tokens, skips=False)  # loaders begin in place
        trainer.metrics_processor.logger.leads = lambda: self.driver.leads
        for folder in "save_traces_folder", "save_memory_snapshot_folder":
            own = f"{getattr(config.profiler, folder)}/replica-{Environment().replica}"
            setattr(config.profiler, folder, own)
        enter = resources.enter_context
        enter(
            replaced(
                trainer,
                gradient_accumulation_steps=1,
                should_continue_training=self._advance,
                batch_generator=self._placeholders,
            )
        )
        enter(wrapped(trainer, forward_backward_step=self._compute))
        enter(wrapped(trainer.checkpointer, load=self._join, save=self._save))
        # It only steps the real optimizers, and must not look like one more of the model's.
        enter(replaced(trainer.optimizers, param_groups=[]))
        if config.validator.enable:
            enter(wrapped(trainer.validator, validate=self._validate))

    def _join(self, load: Callable[..., bool], step: int) -> None:
        """torchtitan's checkpoint says where the job starts, unless that has a state of its own."""
        trainer = self._trainer
        optimizers, schedulers = list(trainer.optimizers), list(trainer.lr_schedulers)
        self.driver.settings = Settings(optimizers, schedulers)
        states = getattr(trainer.checkpointer, "states", {})
        states["dataloader"] = self._shards.origin
        try:
            load(step=step)
        except (Exception, CheckpointException) as error:
            if step != -1:  # one that was asked for by name
                raise
            failures = getattr(error, "failures", {}).values()
            cause = next((failure for failure, _ in failures), error)
            self.driver.unread = f"torchtitan's checkpoint cannot be loaded ({summary(cause)})"
        del states["dataloader"]  # only the job's checkpoints have the place in the data
        self.driver.join(
            _named("model", trainer.model_parts),
            _named("optimizer", optimizers),
            self._data,
            state=_named("scheduler", schedulers),
            progress=trainer,
            watched={},
            steps=range(trainer.step, trainer.config.training.steps),
        )
        trainer.step = self.driver.step  # an imported checkpoint has no more than that

    def _advance(self) -> bool:
        try:
            self.driver.advance()
        except Over:
            return False
        return True

    def _placeholders(self, _: object) -> Iterator[tuple[dict[str, Any], torch.Tensor]]:
        trainer = self._trainer
        while loop := self.driver.loop:
            start = time.perf_counter()
            tokens = int(self._data.total(loop.microbatches) or 0)
            trainer.metrics_processor.data_loading_times.append(time.perf_counter() - start)
            for count in tokens, *[0] * (trainer.num_pipeline_parallel_microbatches - 1):
                yield {}, torch.zeros((), dtype=torch.int8).expand(count)

    def _compute(
        self, compute: Callable[..., Any], *, global_valid_tokens: Any, **_: Any
    ) -> torch.Tensor:
        trainer, before = self._trainer, self._trainer.ntokens_seen

        def run(_: int, batches: list[Any]) -> tuple[float, int]:
            inputs: Any = [{k: _to(v, trainer.device) for k, v in x.items()} for x, _ in batches]
            labels: Any = [_to(each, trainer.device) for _, each in batches]
            trainer.metrics_processor.ntokens_since_last_log += sum(map(torch.numel, labels))
            if not trainer.parallel_dims.pp_enabled:
                (inputs,), (labels,) = inputs, labels
            loss = compute(
                input_dict=inputs, labels=labels, global_valid_tokens=global_valid_tokens
            )
            seen, trainer.ntokens_seen = trainer.ntokens_seen - before, before
            return float(getattr(loss, "to_local", loss.detach)().detach()), seen

        losses, seen = zip(*self.driver.compute(run), strict=True)
        trainer.ntokens_seen += sum(seen)
        return torch.tensor(math.fsum(losses), device=trainer.device)

    def _save(self, save: Callable[..., bool], step: int, last_step: bool) -> None:
        """The job's own checkpoints stand in for all but the last, which is the run's product."""
        if last_step and self._trainer.checkpointer.enable:
            with self.driver.allow(LONG_WAIT):
                self.driver.once(partial(save, step, last_step=True))

    def _validate(self, validate: Callable[..., None], parts: Any, step: int) -> None:
        with self.driver.allow(LONG_WAIT):
            validate(parts, step)


def _with_tokens(batches: list[Any]) -> tuple[list[Any], float]:
    return batches, float(sum((labels != IGNORE_INDEX).sum() for _, labels in batches))


def _to(value: Any, device: torch.device) -> Any:
    return value.to(device) if isinstance(value, torch.Tensor) else value


def _named(name: str, parts: list[Any]) -> Any:
    return {f"{name}{number or ''}": part for number, part in enumerate(parts)}


class _Tracker:
    """TensorBoard and W&B, which begin on a replica when it first logs as the leader."""

    def __init__(self, build: Callable[..., Any], processor: Any, **given: Any) -> None:
        self._build = partial(build, processor, **given)
        self._logger: Any = None
        self.leads: Callable[[], bool] = bool

    def log(self, metrics: dict[str, Any], step: int) -> None:
        if self.leads():
            self._logger = self._logger or self._build()
            self._logger.log(metrics, step)

    def close(self) -> None:
        if self._logger:
            self._logger.close()
