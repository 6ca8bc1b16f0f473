"""A script whose sums are never rounded, so that one process can tell the bits that 128 end with.

Its data are small integers and it divides only by powers of two, so float64 holds every result.
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import paft

STEPS, BATCH = 3, 128


def make():
    model = nn.Linear(8, 1, bias=False, dtype=torch.float64)
    nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1 / 16, momentum=0.5)
    generator = torch.Generator().manual_seed(0)
    return model, optimizer, torch.randint(-3, 4, (STEPS * BATCH, 9), generator=generator).double()


def backward(model, rows):
    (model(rows[:, 1:]) - rows[:, :1]).square().mean().backward()


def one_process():
    model, optimizer, rows = make()
    for batch in rows.split(BATCH):
        optimizer.zero_grad()
        backward(model, batch)
        optimizer.step()
    return model.weight.tolist()


def main(folder):
    dist.init_process_group("gloo")
    model, optimizer, rows = make()
    data = paft.Batches(rows, batch_size=BATCH, microbatch_size=1, shuffle=False)
    with paft.Job(model, optimizer, data, exact=True) as job:
        for step in job.steps(STEPS):
            for batch in step:
                backward(model, batch)
                dist.all_reduce(model.weight.grad, dist.ReduceOp.AVG)
            optimizer.step()
    with (folder / "weights.jsonl").open("a") as file:
        file.write(f"{model.weight.tolist()}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
