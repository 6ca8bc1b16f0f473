"""A small model on many small samples of a TensorDataset, under paft or under DDP."""

import itertools
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from scripts.benchmarks import workload
from scripts.benchmarks.workload import WORK

ROWS = 65_536


def with_paft(model: nn.Module, table: TensorDataset) -> None:
    import paft

    optimizer = workload.make_optimizer(model)
    recorder = workload.Recorder(int(os.environ["PAFT_REPLICA"]))
    size = WORK.samples * WORK.microbatches
    data = paft.Batches(table, batch_size=size, microbatch_size=WORK.samples)
    with paft.Job(model, optimizer, data) as job:
        for step in job.steps(10**9):
            for inputs, targets in step:
                nn.functional.mse_loss(model(inputs), targets).backward()
            optimizer.step()
            recorder.commit(step.number)


def with_ddp(model: nn.Module, table: TensorDataset) -> None:
    """One microbatch a step on each replica."""
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)
    optimizer, recorder = workload.make_optimizer(model), workload.Recorder(dist.get_rank())
    sampler: DistributedSampler[int] = DistributedSampler(table)
    loader, steps = DataLoader(table, WORK.samples, sampler=sampler), itertools.count(1)
    for epoch in itertools.count():
        sampler.set_epoch(epoch)
        for inputs, targets in loader:
            optimizer.zero_grad()
            nn.functional.mse_loss(model(inputs), targets).backward()
            optimizer.step()
            recorder.commit(next(steps))


if __name__ == "__main__":
    train = with_paft if "paft" in sys.argv[1:] else with_ddp
    train(workload.make_model(), TensorDataset(*torch.randn(2, ROWS, WORK.width)))
