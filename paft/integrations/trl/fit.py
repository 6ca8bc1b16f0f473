"""One call of ``train()`` on a trainer that generates its own batches.

Before a step's inner loop, the replicas share the generations that it needs and that no earlier
step has made. A microbatch then trains on a slice of one, so any replica can compute it.
"""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from importlib.metadata import version
from typing import Any

import torch

from paft.checkpoint.internal import image
from paft.integrations.patches import beneath_overrides, replaced, wrapped
from paft.integrations.transformers.fit import Fit
from paft.integrations.transformers.progress import TrainerProgress
from paft.integrations.trl import settings
from paft.integrations.trl.pictures import packed, unpacked
from paft.integrations.trl.prompts import Prompts, loader_of
from paft.integrations.trl.rollouts import Rollouts
from paft.integrations.versions import require
from paft.training.data import seeding
from paft.training.data.samplers import layers
from paft.training.data.source import Data

Generations = dict[int, list[list[dict[str, Any]]]]  # by number, rank and slice
_WORKS = "1.21", "1.21"  # 1.17 ends with other weights
_REPLACED = (
    "_prepare_inputs(generation_batch)",
    "_generate_and_score_completions(inputs)",
    "_generate(prompts)",
    "_calculate_rewards",
    "_get_per_token_logps_and_entropies",
    "_buffered_inputs",
    "_logs",
    "_metrics",
    "_step",
)


class _Progress(TrainerProgress):
    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        self.waiting: Generations = {}  # those that later steps train on

    def state_dict(self) -> dict[str, Any]:
        table = _table_of(self._trainer)
        own = {"generations": {self._shape: self.waiting}, "table": packed(table)}
        return super().state_dict() | own

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.waiting = state.get("generations", {}).get(self._shape, {})
        _extend_table(self._trainer, unpacked(state.get("table", {})))
        self._trainer._last_loaded_step = -1  # vLLM has other weights

    @property
    def _shape(self) -> str:
        """A launch with other sizes numbers its generations otherwise, and makes its own."""
        args = self._trainer.args
        return f"{args.steps_per_generation} {args.generation_batch_size} {args.num_iterations}"


class GeneratingFit(Fit):
    _local = settings.LOCAL
    _shares_batches = False  # it shares their generations

    def __init__(self, trainer: Any, resources: ExitStack, options: Mapping[str, Any]) -> None:
        kind = settings.library_class(trainer)
        require("trl", version("trl"), _WORKS, {f"{kind.__module__}:{kind.__name__}": _REPLACED})
        args, accumulation = trainer.args, trainer.args.gradient_accumulation_steps
        super().__init__(trainer, resources, options)
        self._progress: _Progress = _Progress(trainer)
        self._slices, size = settings.sizes(trainer, accumulation, self._count)
        settings.refuse(trainer, self._processes, self._driver.weights_differ)
        self._period = self._slices * trainer.num_iterations  # microbatches that use a generation
        self._generations: Generations = {}
        rows = self._slices * args.per_device_train_batch_size * args.world_size
        enter = resources.enter_context
        enter(replaced(args, steps_per_generation=self._slices, generation_batch_size=rows))
        trainer._logs = _new_table(trainer, rows)
        self._own.training_step = partial(self._train_on_slice, self._own.training_step)
        enter(wrapped(trainer, get_train_dataloader=partial(loader_of, trainer)))
        enter(wrapped(trainer, evaluation_loop=self._evaluate_together, log=self._log))
        enter(settings.steady_checkpointing(trainer.model))
        self._prepare_inputs = kind._prepare_inputs
        for name, method in (
            ("_prepare_inputs", self._slice),
            ("_generate_and_score_completions", Rollouts(trainer, self._share, size).score),
        ):  # so that a subclass's override sees whole batches
            enter(beneath_overrides(kind, name, partial(self._in_training, method)))

    def _in_training(
        self, method: Callable[[Any, Any], Any], own: Any, trainer: Any, inputs: Any
    ) -> Any:
        if trainer is self._trainer and trainer.model.training:
            return method(partial(own, trainer), inputs)
        return own(trainer, inputs)

    def _data_of(self, loader: Any) -> Data:
        self._prompts = Prompts(super()._data_of(loader), self._trainer.args.train_batch_size)
        return self._prompts

    def _share(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[list[Any]]:
        """The job is given only their numbers, since each rank has rows of its own."""

        def run(item: int) -> list[Any]:
            rank = self._trainer.accelerator.process_index  # ranks must not sample alike
            seeding.seed_all(seeding.derive(torch.initial_seed(), "rank", rank))
            return self._of_ranks(function(items[item]))

        return list(map(unpacked, self._driver.map(run, range(len(items)))))

    def _of_ranks(self, value: Any) -> list[Any]:
        """What each rank of this replica has, as plain values and tensors of their own."""
        assert self._driver.runtime
        parts = self._driver.runtime.setup.ranks.gather(image.to_bytes(packed(value)), bytes)
        return list(map(image.from_bytes, parts))

    # Training.

    def _train(self, model: Any, _: Any, items: torch.Tensor | None = None) -> torch.Tensor:
        if self._waiting > 1:
            return super()._train(model, _, items)
        trainer, progress, start = self._trainer, self._progress, time.perf_counter()
        assert self._driver.loop
        microbatches = self._driver.loop.microbatches
        # Until the commit the job may yet store the state before this step, so that must stay.
        with progress.additions() as added:
            self._generations = dict(progress.waiting)
            for number in sorted({each // self._period for each in microbatches}):
                if number not in self._generations:
                    self._generations[number] = self._generate(number)
        loss = super()._train(model, _, items)
        progress.add(added)
        current = (microbatches[-1] + 1) // self._period
        progress.waiting = {n: each for n, each in self._generations.items() if n >= current}
        self._generations, logs = {}, trainer._metrics["train"]
        if added["metrics"]:
            logs["num_tokens"] = [trainer.state.num_input_tokens_seen]
        logs["step_time"].append(time.perf_counter() - start)
        if sums := logs.pop("entropy sums", None):
            settings.adapt_entropy(trainer, sums)
        return loss

    def _generate(self, number: int) -> list[list[dict[str, Any]]]:
        trainer, first = self._trainer, number * self._period
        with seeding.preserved(), replaced(trainer, _step=first, _buffered_inputs=[]):
            rows = self._prompts.rows(range(first, first + self._slices))
            seeding.seed_all(seeding.derive(self._prompts.seed, "generation", number))
            self._prepare_inputs(trainer, rows)  # which shuffles the rows, and slices them
            return self._of_ranks(trainer._buffered_inputs)

    def _slice(self, _: object, batch: Mapping[str, int]) -> Any:
        trainer, (number, at) = self._trainer, divmod(batch["microbatch"], self._period)
        found = self._generations[number][trainer.accelerator.process_index][at % self._slices]
        return trainer._prepare_input(unpacked(found))

    def _train_on_slice(self, own: Any, model: Any, batch: Mapping[str, int], items: Any) -> Any:
        trainer = self._trainer
        with (
            replaced(trainer, _step=batch["microbatch"], _current_train_step_time=0.0),
            settings.fixed_entropy_bonus(trainer),
        ):
            loss = own(model, batch, items)
        trainer._metrics["train"].pop("step_time", None)
        return loss

    # Logs and evaluations.

    def _log(self, own: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """The table of completions is the leader's to print and write."""
        trainer = self._trainer
        with replaced(trainer, log_completions=trainer.log_completions and self.leads):
            own(*args, **kwargs)

    def _evaluate_together(self, own: Any, loader: Any, *args: Any, **kwargs: Any) -> Any:
        """Each batch is an item, so all replicas get the same figures from any reward function."""

        def evaluate(model: Any, args: Any, kwargs: Any, batch: Any) -> Any:
            metrics: dict[str, list[float]] = defaultdict(list)
            table = _new_table(trainer, None)
            with replaced(trainer, _metrics={"eval": metrics}, _logs=table):
                return [own_step(model, batch, *args, **kwargs), metrics, _table_of(trainer)]

        def step(model: Any, _: Any, *args: Any, **kwargs: Any) -> Any:
            if not results:
                results.extend(self._share(partial(evaluate, model, args, kwargs), batches))
            output, metrics, table = results.popleft()[trainer.accelerator.process_index]
            for name, values in metrics.items():
                trainer._metrics["eval"][name] += values
            _extend_table(trainer, table)
            return output

        trainer, results = self._trainer, deque[list[Any]]()
        if not (self._driver.loop and self._evaluation.by_all):
            return own(loader, *args, **kwargs)
        for each in layers(loader):  # a loader that is kept has been through earlier evaluations
            if isinstance(getattr(each, "generator", None), torch.Generator):
                each.generator.manual_seed(trainer.args.seed)
        batches, own_step = list(loader), trainer.prediction_step
        with replaced(trainer, prediction_step=step):
            return own(loader, *args, **kwargs)


def _new_table(trainer: Any, rows: int | None) -> dict[str, Any]:
    column = partial(deque[Any], maxlen=rows)
    return {
        name: defaultdict(column) if isinstance(old, dict) else column()
        for name, old in trainer._logs.items()
    }


def _table_of(trainer: Any) -> dict[str, Any]:
    """The latest completions, if they are logged."""
    return {
        name: {k: list(v) for k, v in column.items()} if isinstance(column, dict) else list(column)
        for name, column in trainer._logs.items()
        if trainer.log_completions
    }


def _extend_table(trainer: Any, table: Mapping[str, Any]) -> None:
    for name, column in table.items():
        if isinstance(column, dict):
            for key, values in column.items():
                trainer._logs[name][key].extend(values)
        else:
            trainer._logs[name].extend(column)
