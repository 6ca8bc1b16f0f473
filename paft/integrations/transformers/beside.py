"""Parameters that a ``Trainer``'s optimizer trains beside the model's, such as those of a loss."""

from typing import Any

import torch
import torch.distributed as dist

from paft.checkpoint.internal import ReplicaRanks
from paft.collectives.digest import digest
from paft.compat.tensors import is_dtensor
from paft.training.state.inventory import tensors_in


class Beside:
    def __init__(self, optimizer: Any, known: object, ranks: ReplicaRanks) -> None:
        """``known`` has the model, and the state that the script gave."""
        stored = tensors_in(known)
        trained = [p for g in optimizer.param_groups for p in g["params"] if p not in stored]
        self.state = {"beside the model": dict(enumerate(trained))} if trained else {}
        plain = [p for p in trained if not is_dtensor(p)] if ranks.size > 1 else []
        digests = ranks.gather([digest([p]) for p in plain], list[int]) if plain else []
        # One that begins differently on each rank is that rank's own.
        self._shared = [p for p, *each in zip(plain, *digests, strict=True) if len(set(each)) == 1]
        self._ranks = ranks

    def average(self) -> None:
        """No wrapper of the model does that among a replica's ranks."""
        if not self._shared:
            return
        used = self._ranks.gather([p.grad is not None for p in self._shared], list[bool])
        for parameter, *by_rank in zip(self._shared, *used, strict=True):
            if any(by_rank):
                grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                dist.all_reduce(grad)
                parameter.grad = grad.div_(self._ranks.size)
