"""How the ranks of a `Checkpointer` learn that all of them have made the same call.

A collective would meet one of the script's own on a rank that has not, and abort the process or
corrupt both. So they meet in the process group's store. That may hold the keys of an earlier
attempt, so only the answer to a new random question counts.
"""

import logging
import secrets
import time
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, ref

import msgspec
import torch.distributed as dist

from .. import timing
from ..errors import CheckpointError, cause_of, listing

T = TypeVar("T")

logger = logging.getLogger("paft.checkpoint")
_savers: "WeakKeyDictionary[dist.ProcessGroup, int]" = WeakKeyDictionary()


class AbsentError(CheckpointError):
    """Some ranks have not made the call."""


class RollCall:
    def __init__(self, group: "dist.ProcessGroup", call: str, number: int = 0) -> None:
        self._store = dist.PrefixStore(f"paft/{call}/{number}", group.get_group_store())
        self.group = ref(group)
        self._rank, self._size, self._call = group.rank(), group.size(), call

    @classmethod
    def for_saves(cls, group: "dist.ProcessGroup") -> "RollCall":
        """Saves meet in the background, so checkpointers are paired by their first saves' order."""
        _savers[group] = _savers.get(group, 0) + 1
        return cls(group, "save", _savers[group])

    def hold(
        self, decide: Callable[[], T], kind: Any, give_up: Callable[[], bool] = lambda: False
    ) -> T:
        """Once all ranks are here, give each what rank 0 decides. If it fails, all do."""
        wait = _Wait(self._call, give_up)
        try:
            if self._rank == 0:
                return self._lead(decide, wait)
            error, verdict = msgspec.json.decode(self._follow(wait), type=tuple[str, msgspec.Raw])
        except RuntimeError as failure:
            raise CheckpointError(f"cannot reach the other ranks: {failure}") from failure
        if error:
            raise CheckpointError(f"{error} (on rank 0)")
        decided: T = msgspec.json.decode(verdict, type=kind)
        return decided

    def _lead(self, decide: Callable[[], T], wait: "_Wait") -> T:
        token, absent = secrets.token_hex(8), list(range(1, self._size))
        answered: set[str] = set()
        try:
            while absent := [rank for rank in absent if not self._greet(rank, token, answered)]:
                wait(absent)
            verdict = decide()
        except Exception as error:
            self._store.set(f"{token}/verdict", _encode(cause_of(error), None))
            raise
        self._store.set(f"{token}/verdict", _encode("", verdict))
        return verdict

    def _greet(self, rank: int, token: str, answered: set[str]) -> bool:
        if not self._store.check([f"question/{rank}"]):
            return False
        # Read first: once the rank is here, its question may be that of a later call.
        question = self._store.get(f"question/{rank}").decode()
        if self._store.check([f"{token}/{rank}"]):
            return True
        if question not in answered:
            answered.add(question)
            self._store.set(f"answer/{question}", token)
        return False

    def _follow(self, wait: "_Wait") -> bytes:
        question = secrets.token_hex(8)
        self._store.set(f"question/{self._rank}", question)
        token = self._await(f"answer/{question}", wait, [0]).decode()
        self._store.set(f"{token}/{self._rank}", "")
        return self._await(f"{token}/verdict", wait.anew(), [])

    def _await(self, key: str, wait: "_Wait", absent: list[int]) -> bytes:
        while not self._store.check([key]):  # A blocking wait would hold up the script's own calls.
            wait(absent)
        return self._store.get(key)


class _Wait:
    def __init__(self, call: str, give_up: Callable[[], bool]) -> None:
        self._call, self._give_up = call, give_up
        self._started = time.monotonic()
        self._remind_at = timing.PEER_REMINDER

    def anew(self) -> "_Wait":
        return _Wait(self._call, self._give_up)

    def __call__(self, absent: list[int]) -> None:
        waited = time.monotonic() - self._started
        text = (
            f"waited {waited:.0f} s for {f'rank {listing(absent)}' if absent else 'the ranks'} to "
            f"call {self._call}(). Every rank must call it, with no `if rank == 0`; for one rank "
            "alone, give its Checkpointer group=torch.distributed.new_group([rank])"
        )
        if waited > timing.PEER_PATIENCE or self._give_up():
            raise AbsentError(text)
        if waited > self._remind_at and absent:
            self._remind_at *= 2
            logger.warning("%s", text)
        shortest, longest = timing.ROLL_CALL_POLL
        time.sleep(min(shortest + waited / 20, longest))


def _encode(error: str, verdict: object) -> str:
    return msgspec.json.encode((error, verdict)).decode()
