"""Agreement between the ranks of a replica: by collectives, or where those are unsafe, without."""

import logging
import secrets
import time
from collections.abc import Callable
from typing import Any, Literal, TypeVar
from weakref import WeakKeyDictionary, ref

import msgspec
import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from . import private, timing
from .errors import CheckpointError, DamagedError, MissingError, StorageError, cause_of, listing

T = TypeVar("T")
GiveUp = Callable[[], bool]

# The first that any rank has wins: what lasts, then what is waited for, then what is passed over.
_KINDS = (CheckpointError, StorageError, DamagedError, MissingError)

logger = logging.getLogger("paft.checkpoint")
_savers: "WeakKeyDictionary[dist.ProcessGroup, int]" = WeakKeyDictionary()


class ReplicaRanks:
    def __init__(self, rank: int, size: int, group: "dist.ProcessGroup | None" = None) -> None:
        self.rank = rank
        self.size = size
        self._group = group

    def gather(self, value: T, kind: Any) -> list[T]:
        """Every rank's value. It travels as JSON, since torch's object collectives use pickle."""
        if self.size == 1:
            return [value]
        data, device = msgspec.json.encode(value), self._device
        length = torch.tensor([len(data)], device=device)
        dist.all_reduce(length, dist.ReduceOp.MAX, self._group)
        padded = bytearray(data.ljust(int(length)))
        ours = torch.frombuffer(padded, dtype=torch.uint8).to(device)
        everyone = [torch.empty_like(ours) for _ in range(self.size)]
        dist.all_gather(everyone, ours, self._group)
        return [msgspec.json.decode(item.cpu().numpy().tobytes(), type=kind) for item in everyone]

    def broadcast(self, data: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Rank 0's bytes."""
        if self.size == 1 or not (length := self.gather(len(data), int)[0]):
            return data if self.size == 1 else data[:0]
        own = np.empty(length, np.uint8) if self.rank else data.copy()
        tensor = torch.from_numpy(own).to(self._device)
        dist.broadcast(tensor, group=self._group, group_src=0)
        return tensor.cpu().numpy()

    @property
    def _device(self) -> torch.device | None:
        on_cpu = "cpu:" in dist.get_backend_config(self._group)
        return torch.device("cpu") if on_cpu else torch.accelerator.current_accelerator()

    def together(self, action: Callable[[], T]) -> T:
        """Run `action` on every rank. If it fails on any, it fails alike on all."""
        failure, ours = None, None
        try:
            result = action()
        except Exception as error:  # Of any type, or the other ranks would wait here.
            failure, ours = error, _report(error)
        reports = self.gather(ours, tuple[int, str] | None)
        failures = sorted((r[0], rank, r[1]) for rank, r in enumerate(reports) if r is not None)
        if not failures:
            return result
        kind, rank, text = failures[0]
        if failure is not None and rank == self.rank:
            raise failure
        raise _KINDS[kind](f"{text} (on rank {rank})")

    def from_first(self, action: Callable[[], T], kind: Any) -> T:
        """Run `action` on rank 0, and give every rank its result or its failure."""
        result = self.together(lambda: action() if self.rank == 0 else None)
        first: T = self.gather(result, kind | None)[0]  # type: ignore[assignment]
        return first


def _report(error: Exception) -> tuple[int, str]:
    if not isinstance(error, CheckpointError):
        return 0, repr(error)
    return max(at for at, kind in enumerate(_KINDS) if isinstance(error, kind)), str(error)


class AbsentError(CheckpointError):
    """Some ranks have not made the call."""


class RollCall:
    """How the ranks of a `Checkpointer` learn that all of them have made the same call.

    A collective would meet one of the script's own on a rank that has not, and abort the process
    or corrupt both. So they meet in the process group's store. That may hold the keys of an
    earlier attempt, so only the answer to a new random question counts.
    """

    def __init__(self, group: "dist.ProcessGroup", call: Literal["save", "restore"]) -> None:
        number = 0
        if call == "save":  # In the background, so checkpointers pair by their first saves' order.
            number = _savers[group] = _savers.get(group, 0) + 1
        self._store = dist.PrefixStore(f"paft/{call}/{number}", private.store_of(group))  # type: ignore[attr-defined]
        self.group = ref(group)
        self._rank, self._size, self._call = group.rank(), group.size(), call

    def hold(self, decide: Callable[[], T], kind: Any, give_up: GiveUp = lambda: False) -> T:
        """Once all ranks are here, give each what rank 0 decides. If it fails, all do."""
        self._remind_at = timing.PEER_REMINDER
        try:
            if self._rank == 0:
                return self._lead(decide, give_up)
            answer = self._follow(give_up)
        except RuntimeError as failure:
            raise CheckpointError(f"cannot reach the other ranks: {failure}") from failure
        error, verdict = msgspec.json.decode(answer, type=tuple[str, msgspec.Raw])
        if error:
            raise CheckpointError(f"{error} (on rank 0)")
        decided: T = msgspec.json.decode(verdict, type=kind)
        return decided

    def _lead(self, decide: Callable[[], T], give_up: GiveUp) -> T:
        token, absent = secrets.token_hex(8), list(range(1, self._size))
        answered: set[str] = set()
        started = time.monotonic()
        try:
            while absent := [rank for rank in absent if not self._greet(rank, token, answered)]:
                self._pause(started, absent, give_up)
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

    def _follow(self, give_up: GiveUp) -> bytes:
        question = secrets.token_hex(8)
        self._store.set(f"question/{self._rank}", question)
        token = self._await(f"answer/{question}", [0], give_up).decode()
        self._store.set(f"{token}/{self._rank}", "")
        return self._await(f"{token}/verdict", [], give_up)

    def _await(self, key: str, absent: list[int], give_up: GiveUp) -> bytes:
        started = time.monotonic()
        while not self._store.check([key]):  # A blocking wait would hold up the script's own calls.
            self._pause(started, absent, give_up)
        return self._store.get(key)

    def _pause(self, started: float, absent: list[int], give_up: GiveUp) -> None:
        waited = time.monotonic() - started
        text = (
            f"waited {waited:.0f} s for {f'rank {listing(absent)}' if absent else 'the ranks'} to "
            f"call {self._call}(). Every rank must call it, with no `if rank == 0`; for one rank "
            "alone, give its Checkpointer group=torch.distributed.new_group([rank])"
        )
        if waited > timing.PEER_PATIENCE or give_up():
            raise AbsentError(text)
        if waited > self._remind_at and absent:
            self._remind_at *= 2
            logger.warning("%s", text)
        shortest, longest = timing.ROLL_CALL_POLL
        time.sleep(min(shortest + waited / 20, longest))


def _encode(error: str, verdict: object) -> str:
    return msgspec.json.encode((error, verdict)).decode()
