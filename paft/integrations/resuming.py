"""A trainer's own checkpoints, as a job's first state.

A script that resumes from its newest checkpoint names another in each life. The job's state
replaces whatever that held, so it must not make the life look like another job's.
"""

import itertools
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from paft.training.connection.environment import Environment

_calls = itertools.count()  # a restarted replica makes the same, in the same order


def at_launch(given: Any) -> Any:
    """The checkpoint that this host's first life was given here, or None if it had none.

    A life that starts from that is built as its peers were. But without snapshots a rollback
    would go back that far, so then it is better off with the one that it is given.
    """
    if not (folder := Environment().memory_dir):
        return given
    memo = folder / f"resumed-{next(_calls)}"
    with suppress(OSError):
        if any(folder.rglob("*+*")) and memo.is_symlink():
            return os.readlink(memo).removeprefix("=") or None  # noqa: PTH115 (it may be a URL)
        memo.symlink_to(f"={given or ''}")  # a link appears whole
    return given


class Settings:
    """Those of optimizers and their schedulers, as they are now."""

    def __init__(self, optimizers: Sequence[Any], schedulers: Sequence[Any]) -> None:
        self._optimizers = optimizers
        self._schedulers = {each: dict(each.state_dict()) for each in schedulers}
        self._values = list(map(dict, self._groups()))

    @contextmanager
    def put_back(self) -> Iterator[None]:
        present = Settings(self._optimizers, list(self._schedulers))
        self._load()
        try:
            yield
        finally:
            present._load()

    def _groups(self) -> list[dict[str, Any]]:
        """An optimizer gets new ones when it loads a state."""
        return [group for each in self._optimizers for group in each.param_groups]

    def _load(self) -> None:
        for scheduler, state in self._schedulers.items():
            scheduler.load_state_dict(dict(state))
        for group, values in zip(self._groups(), self._values, strict=False):
            group.update(values, params=group["params"])
