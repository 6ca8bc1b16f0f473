"""The scripts of ``rollouts.py``. A rollout sleeps, as if it waited for its own accelerator."""

import itertools
import json
import os
import random
import sys
import time
from typing import Any

import torch
import torch.distributed as dist

from scripts.benchmarks import workload
from scripts.benchmarks.stamps import Stamp
from scripts.benchmarks.workload import FOLDER, WORK

REPLICA = int(os.environ.get("PAFT_REPLICA") or os.environ["RANK"])
SHORTEST, LONGEST, SHAPE = 0.06, 1.2, 1.5  # seconds, of a Pareto distribution that is cut off
RESULTS = 16


def lengths(step: int, items: int) -> list[float]:
    chance = random.Random(step)
    return [min(SHORTEST * chance.paretovariate(SHAPE), LONGEST) for _ in range(items)]


def roll_out(seconds: float) -> torch.Tensor:
    time.sleep(seconds)
    return torch.randint(50_000, (int(seconds * 1000),))


def stamp(step: int, seconds: float = 0.0) -> None:
    with (FOLDER / "stamps").open("a") as file:
        made = Stamp(time.monotonic(), REPLICA, os.getpid(), step, 0, seconds)
        file.write(json.dumps(made) + "\n")


def with_paft(kind: str, size: int) -> None:
    import paft

    model = workload.make_model()
    optimizer = workload.make_optimizer(model)
    large = torch.ones(size * 10**6 // 4 // RESULTS if kind == "large" else 0)
    folder = FOLDER / "checkpoints" if WORK.checkpoints else None
    with paft.Job(model, optimizer, WORK.microbatches, checkpoint_dir=folder) as job:
        for step in job.steps(10**9):
            items = lengths(step.number, size) if kind == "shared" else []
            if items:
                results: Any = job.map(roll_out, items)
            else:  # no two are alike, or one copy would do for all
                results = job.map(lambda item: (item, large), range(RESULTS))
            for index in step:
                workload.loss_of(model, index).backward()
            optimizer.step()
            stamp(step.number, sum(items))
            del results


def fixed(items: int) -> None:
    """It stores every step, which is the least that a restart can cost."""
    from torch.distributed.checkpoint.state_dict_saver import save

    from scripts.benchmarks.with_torchrun import distribute, join, restore, state_of

    join()
    model = distribute(workload.make_model())
    optimizer = workload.make_optimizer(model)
    for step in itertools.count(restore(model, optimizer) + 1):
        everyone = lengths(step, items)
        for seconds in everyone[REPLICA :: WORK.replicas]:
            roll_out(seconds)
        optimizer.zero_grad()
        workload.loss_of(model, step * WORK.replicas + REPLICA).backward()
        optimizer.step()
        save(state_of(model, optimizer), checkpoint_id=FOLDER / "dcp" / str(step))
        stamp(step, sum(everyone))


def send(megabytes: int) -> None:
    """From rank 0 to warm memory on rank 1."""
    dist.init_process_group("gloo")
    data = torch.ones(megabytes * 10**6 // 4)
    for step in itertools.count(1):
        dist.recv(data, 0) if REPLICA else dist.send(data, 1)
        stamp(step)


if __name__ == "__main__":
    (FOLDER / f"pid{REPLICA}").write_text(str(os.getpid()))
    kind, size = sys.argv[1], int(sys.argv[2])
    if peer := {"fixed": fixed, "send": send}.get(kind):
        peer(size)
    else:
        with_paft(kind, size)
