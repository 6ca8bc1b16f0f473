"""An FSDP2 loop that sleeps, and whose optimizer holds a large state, under paft or torchrun."""

import itertools
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import async_save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.rendezvous import rendezvous
from torch.distributed.tensor import DTensor, Shard

from scripts.benchmarks.stamps import Stamp

NBYTES, PAUSE, EVERY = int(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3])
FOLDER, LAYERS = Path(os.environ["BENCH_FOLDER"]), 8


class Loop:
    def __init__(self) -> None:
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        torch.manual_seed(0)
        self.model = torch.nn.Sequential(*(torch.nn.Linear(4, 4, False) for _ in range(LAYERS)))
        fully_shard(self.model, mesh=mesh)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)
        for parameter in self.model.parameters():  # so gradients and updates cost nothing
            history = DTensor.from_local(torch.ones(NBYTES // 4 // LAYERS), mesh, [Shard(0)])
            self.optimizer.state[parameter]["history"] = history

    def backward(self, pause: float) -> None:
        time.sleep(pause)
        self.model(torch.ones(4)).sum().backward()

    def update(self, step: int) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()
        for state in self.optimizer.state.values():
            state["history"].to_local()[step % 1000] += 1
        with (FOLDER / "stamps").open("a") as stamps:
            stamps.write(json.dumps(Stamp(time.monotonic(), 0, os.getpid(), step, 1, 0.0)) + "\n")


def with_paft() -> None:
    import paft

    dist.init_process_group("gloo")
    loop, folder = Loop(), FOLDER / "checkpoints"
    with paft.Job(
        loop.model, loop.optimizer, 1, checkpoint_dir=folder, checkpoint_every=EVERY
    ) as job:
        for step in job.steps(10**6):
            for _ in step:
                loop.backward(PAUSE)
            loop.update(step.number)


def with_torchrun() -> None:
    """Its first try hurries to the step in which it is killed, as those steps are not timed."""
    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    store, rank, size = next(rendezvous("env://"))
    dist.init_process_group("gloo", store=PrefixStore(attempt, store), rank=rank, world_size=size)
    loop, savers = Loop(), dist.new_group()
    histories = {str(n): each["history"] for n, each in enumerate(loop.optimizer.state.values())}
    state = {"model": loop.model.state_dict(), "optimizer": histories}
    if start := max((int(at.parent.name) for at in FOLDER.glob("dcp/*/.metadata")), default=0):
        load(state, checkpoint_id=FOLDER / "dcp" / str(start))
    for step in itertools.count(start + 1):
        hurries = attempt == "0" and step <= EVERY * 3 // 2
        loop.backward(0 if hurries else PAUSE)
        loop.update(step)
        if step % EVERY == 0:
            folder = FOLDER / "dcp" / str(step)
            saving: Any = async_save(state, checkpoint_id=folder, process_group=savers)
            if hurries:
                saving.result()


if __name__ == "__main__":
    with_paft() if "PAFT_REPLICA" in os.environ else with_torchrun()
