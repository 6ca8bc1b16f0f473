"""One generation batch, shared among the replicas.

TRL generates, takes log-probabilities, scores and normalises in one method. An item of a map runs
that method on a few rows, as far as their rewards. Every replica then runs it on all the rows,
with the items' results in place of the slow parts. So advantages and logs are TRL's own, over the
whole job's batch.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from paft.integrations.patches import replaced

# As `Job.map`, but an item gives a list of what each rank returned.
Share = Callable[[Callable[[Any], Any], Sequence[Any]], list[list[Any]]]


class _Scored(Exception):
    """An item has its rewards, and the rest of the method needs the whole batch."""


class Rollouts:
    def __init__(self, trainer: Any, share: Share, size: int) -> None:
        """An item takes ``size`` rows on each rank."""
        self._trainer, self._share, self._size = trainer, share, size
        self._rank = trainer.accelerator.process_index

    def score(self, own: Callable[[list[Any]], Any], rows: list[Any]) -> Any:
        """What ``own``, TRL's ``_generate_and_score_completions``, gives for this rank's rows."""
        trainer = self._trainer
        parts = [rows[at : at + self._size] for at in range(0, len(rows), self._size)]
        items = self._share(partial(self._roll_out, own), parts)
        ours = [ranks[self._rank] for ranks in items]
        by_rank = chain.from_iterable(zip(*items, strict=True))  # the order in which TRL gathers
        rewards = torch.cat([each["rewards"] for each in by_rank]).to(trainer.accelerator.device)
        sizes = list(map(len, parts))
        columns = zip(*(each["generated"] for each in ours), strict=True)
        generated = [_joined(column, sizes) for column in columns]
        self._log(ours, sizes)
        without_tools: dict[str, Any] = {}
        if getattr(trainer, "environment_factories", None):
            prompts = [p for each in ours for p in each["prompts"]]  # which a reset has added to
            rows = [{**row, "prompt": prompt} for row, prompt in zip(rows, prompts, strict=True)]
            without_tools = {"environment_factories": None, "environments": None}
        with replaced(
            trainer,
            _generate=lambda _: generated,
            _calculate_rewards=lambda *_: rewards,
            _get_per_token_logps_and_entropies=partial(
                self._log_probabilities, trainer._get_per_token_logps_and_entropies
            ),
            **without_tools,
        ):
            return own(rows)

    def _roll_out(self, own: Callable[[list[Any]], Any], rows: list[Any]) -> dict[str, Any]:
        def generate(prompts: list[Any]) -> Any:
            output = own_generate(prompts)
            # Its dict has a rollout_func's further fields, which only the reward functions read.
            found["generated"] = [None if isinstance(part, dict) else part for part in output]
            found["prompts"] = prompts if getattr(trainer, "environments", None) else None
            return output

        def calculate(*args: Any) -> None:
            found["rewards"] = own_calculate(*args).view(-1, len(rows), len(trainer.reward_funcs))
            found["rewards"] = found["rewards"][self._rank]
            raise _Scored

        def skip(_: Any, ids: Tensor, mask: Tensor, length: int, *__: Any, **___: Any) -> Any:
            """Log-probabilities depend on the padding, which follows from the whole batch."""
            return torch.zeros(len(ids), length, device=ids.device), None, None

        trainer = self._trainer
        own_generate, own_calculate = trainer._generate, trainer._calculate_rewards
        found: dict[str, Any] = {name: defaultdict(list) for name in ("metrics", "logged", "extra")}
        with (
            replaced(trainer.state, num_input_tokens_seen=trainer.state.num_input_tokens_seen),
            replaced(
                trainer,
                _generate=generate,
                _calculate_rewards=calculate,
                _get_per_token_logps_and_entropies=skip,
                _metrics={"train": found["metrics"]},
                _pending_metrics=found["logged"],
                _pending_extra_logs=found["extra"],
            ),
            suppress(_Scored),
        ):
            own([dict(row) for row in rows])
        return found

    def _log_probabilities(
        self,
        own: Callable[..., Any],
        model: Any,
        ids: Tensor,
        mask: Tensor,
        length: int,
        batch_size: int | None = None,
        **given: Any,
    ) -> tuple[Tensor | None, ...]:
        def compute(start: int) -> Any:
            rows = slice(start, start + size)
            cut = {k: v[rows] if isinstance(v, list | Tensor) else v for k, v in given.items()}
            return own(model, ids[rows], mask[rows], length, size, **cut)

        size = batch_size or len(ids)
        items = [ranks[self._rank] for ranks in self._share(compute, range(0, len(ids), size))]
        return tuple(
            None if first is None else torch.cat(parts) if first.ndim else torch.stack(parts).mean()
            for parts in zip(*items, strict=True)
            for first in parts[:1]
        )

    def _log(self, items: Sequence[dict[str, Any]], sizes: Sequence[int]) -> None:
        """Leave what the items have logged as one call on all the rows would."""
        trainer = self._trainer
        logs, seen = [each["metrics"] for each in items], trainer.state.num_input_tokens_seen
        trainer.state.num_input_tokens_seen += sum(m.pop("num_tokens")[-1] - seen for m in logs)
        for name in dict.fromkeys(chain.from_iterable(logs)):
            weighted = [
                (value, weight)
                for each, size in zip(logs, sizes, strict=True)
                for value in each.get(name, ())
                if (weight := size * _part_measured(name, each))
            ]
            trainer._metrics["train"][name].append(_merged(name, weighted))
        for column in dict.fromkeys(column for each in items for column in each["extra"]):
            for each, size in zip(items, sizes, strict=True):
                trainer._pending_extra_logs[column] += each["extra"].get(column, [None] * size)
        for name, values in chain.from_iterable(each["logged"].items() for each in items):
            trainer._pending_metrics[name] += values


def _joined(parts: Sequence[list[Any] | None], sizes: Sequence[int]) -> list[Any] | None:
    """An item none of whose rows has an image gives one None for them all."""
    if not any(parts):
        return None
    return [row for part, size in zip(parts, sizes, strict=True) for row in part or [None] * size]


def _part_measured(name: str, metrics: dict[str, list[float]]) -> float:
    if "terminated" in name:
        return 1 - metrics["completions/clipped_ratio"][-1]
    return metrics["tools/call_frequency"][-1] if name == "tools/failure_frequency" else 1


def _merged(name: str, weighted: Sequence[tuple[float, float]]) -> float:
    if not weighted:
        return 0.0
    if "/min_" in name or "/max_" in name:
        return (min if "/min_" in name else max)(value for value, _ in weighted)
    return math.fsum(v * w for v, w in weighted) / math.fsum(w for _, w in weighted)
