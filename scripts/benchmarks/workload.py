"""The work that every contender does, and the record that it leaves of each step."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from scripts.benchmarks.stamps import Stamp, Work

WORK = Work(**json.loads(os.environ["BENCH_WORK"]))
FOLDER = Path(os.environ["BENCH_FOLDER"])
SHARE = WORK.microbatches // WORK.replicas


def make_model() -> nn.Sequential:
    time.sleep(WORK.start)
    torch.manual_seed(0)
    layers = [nn.Linear(WORK.width, WORK.width) for _ in range(WORK.layers)]
    return nn.Sequential(*(nn.Sequential(layer, nn.GELU()) for layer in layers))


def make_optimizer(model: nn.Module) -> torch.optim.AdamW:
    return torch.optim.AdamW(model.parameters(), lr=1e-4)


def loss_of(model: nn.Module, microbatch: int) -> Tensor:
    generator = torch.Generator().manual_seed(microbatch)
    inputs, targets = torch.randn(2, WORK.samples, WORK.width, generator=generator)
    if WORK.pause:
        time.sleep(WORK.pause)
    return nn.functional.mse_loss(model(inputs), targets)


class Recorder:
    def __init__(self, replica: int) -> None:
        self._replica = replica
        self._file = (FOLDER / "stamps").open("ab", buffering=0)
        self._pipe = (FOLDER / f"pipe{replica}").open("rb", buffering=0) if WORK.stepped else None
        self._count, self._busy = 0, 0.0

    @contextmanager
    def microbatch(self) -> Iterator[None]:
        start = time.monotonic()
        yield
        self._count += 1
        self._busy += time.monotonic() - start

    def discard(self) -> None:
        """The microbatches so far did not reach the model."""
        self._count, self._busy = 0, 0.0

    def commit(self, step: int) -> None:
        stamp = Stamp(time.monotonic(), self._replica, os.getpid(), step, self._count, self._busy)
        self._file.write(json.dumps(stamp).encode() + b"\n")
        self.discard()
        if self._pipe:
            self._pipe.read(1)
