"""What ``self.log`` records in training. Every replica records every microbatch's values."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torchmetrics import Metric

Call = tuple[str, str, Tensor | None, dict[str, Any]]  # the hook, the name, the value and options
_FIELDS = ("value", "cumulated_batch_size", "has_reset", "_forward_cache", "_computed")


class Logged:
    """Its ``log`` stands in for that of the training loop's results."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._results = trainer, trainer.fit_loop.epoch_loop._results
        self._log = self._results.log
        self._options: dict[tuple[str, str], dict[str, Any]] = {}
        self._held: list[Call] | None = None
        self._loading = False
        for earlier in self._results.values():  # of another fit(), and compared with new calls
            earlier.meta.sync.fn = self._reduce
        mesh = trainer.strategy.device_mesh
        self._groups = {
            _ranks(each): each for each in (None, *(mesh.get_all_groups() if mesh else ()))
        }

    def name_metrics(self) -> None:
        """Lightning would do this in a batch, and peers must not take this process's ids."""
        module = self._trainer.lightning_module
        named = {
            id(each): name for name, each in module.named_modules() if isinstance(each, Metric)
        }
        module._metric_attributes = named

    def log(self, hook: str, name: str, value: Any, **options: Any) -> None:
        reduce = options["reduce_fx"]
        plain = options | {"reduce_fx": getattr(reduce, "__name__", reduce)}
        del plain["sync_dist_fn"]
        if group := plain.pop("sync_dist_group"):  # other processes know it by its ranks
            self._groups[plain.setdefault("sync_dist_group", _ranks(group))] = group
        if self._held is None:
            self._record(hook, name, value, plain)
        else:  # a metric's own state is part of the model's
            value = value._forward_cache if options["metric_attribute"] else value
            self._held.append((hook, name, None if value is None else value.detach(), plain))

    def holds_row(self, logger: int, args: Any, kwargs: Any) -> bool:
        """A microbatch's own call of a logger waits too, under no hook."""
        if self._held is not None:
            self._held.append(("", str(logger), None, {"args": args, "kwargs": kwargs}))
        return self._held is not None

    @contextmanager
    def held(self) -> Iterator[list[Call]]:
        self._held = []
        try:
            yield self._held
        finally:
            self._held = None

    def replay(self, calls: list[Call], batch: Any) -> None:
        self._results.batch, self._results.batch_size = batch, None
        connector = self._trainer._logger_connector
        for hook, name, value, options in calls:
            if not hook:
                self._trainer.loggers[int(name)].log_metrics(*options["args"], **options["kwargs"])
                continue
            if connector.should_reset_tensors(hook):
                self._results.reset(metrics=False, fx=hook)
            self._record(hook, name, value, options)
            connector._current_fx = hook

    def reduce_step(self, microbatches: list[list[Call]]) -> None:
        """Lightning would report the last microbatch's value for the step."""
        values: dict[tuple[str, str], list[Tensor]] = {}
        for hook, name, value, _ in (call for calls in microbatches for call in calls):
            if value is not None:
                values.setdefault((hook, name), []).append(value.float())
        for (hook, name), each in values.items():
            result = self._results[f"{hook}.{name}"]
            if result.meta.on_step:
                value = result.meta.reduce_fx(torch.stack(each))
                result._forward_cache = result.meta.sync(value)

    def state_dict(self) -> dict[Any, Any]:
        state = {}
        for (hook, name), options in self._options.items():
            if (result := self._results.get(f"{hook}.{name}")) is not None:
                fields = _FIELDS if result.is_tensor else _FIELDS[2:]
                state[hook, name] = (
                    options,
                    {n: getattr(result, n) for n in fields if hasattr(result, n)},
                )
        return state

    def load_state_dict(self, state: dict[Any, Any]) -> None:
        self._results.clear()
        self._loading = True
        for (hook, name), (options, fields) in state.items():
            zero = torch.zeros((), device=self._trainer.strategy.root_device)
            self._record(hook, name, zero, options | {"batch_size": 1})
            vars(self._results[f"{hook}.{name}"]).update(fields)
        self._loading = False

    def _record(self, hook: str, name: str, value: Any, options: dict[str, Any]) -> None:
        if attribute := options["metric_attribute"]:
            value = self._trainer.lightning_module.get_submodule(attribute)
        self._options[hook, name] = options
        self._log(hook, name, value, **options, sync_dist_fn=self._reduce)

    def _reduce(self, value: Tensor, group: tuple[int, ...] | None, reduce_op: str) -> Any:
        if self._loading:  # the ranks do not load in step with each other
            return value
        return self._trainer.strategy.reduce(value, self._groups[group], reduce_op)


def _ranks(group: Any) -> tuple[int, ...] | None:
    return None if group is None else tuple(dist.get_process_group_ranks(group))
