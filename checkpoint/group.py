"""Agreement between the ranks of a replica, on the caller's thread."""

from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
import torch
import torch.distributed as dist

from .errors import CheckpointError, DamagedError, MissingError, StorageError

T = TypeVar("T")

# The first that any rank has wins: what lasts, then what is waited for, then what is passed over.
_KINDS = (CheckpointError, StorageError, DamagedError, MissingError)


class ReplicaRanks:
    def __init__(self, rank: int, size: int, group: "dist.ProcessGroup | None" = None) -> None:
        self.rank = rank
        self.size = size
        self._group = group

    def gather(self, value: T, kind: Any) -> list[T]:
        """Every rank's value. It travels as JSON, since torch's object collectives use pickle."""
        if self.size == 1:
            return [value]
        on_cpu = "cpu:" in dist.get_backend_config(self._group)
        device = torch.device("cpu") if on_cpu else torch.accelerator.current_accelerator()
        data = msgspec.json.encode(value)
        length = torch.tensor([len(data)], device=device)
        dist.all_reduce(length, dist.ReduceOp.MAX, self._group)
        padded = bytearray(data.ljust(int(length)))
        ours = torch.frombuffer(padded, dtype=torch.uint8).to(device)
        everyone = [torch.empty_like(ours) for _ in range(self.size)]
        dist.all_gather(everyone, ours, self._group)
        return [msgspec.json.decode(item.cpu().numpy().tobytes(), type=kind) for item in everyone]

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
