"""A program with the script's own seed, a shuffled stream of many shards and shared work."""

import sys

import torch
from torch.utils.data import DataLoader, IterableDataset

import paft


class Rows(IterableDataset):
    def __init__(self, shard):
        self.rows, self.read = torch.arange(12.0).view(3, 4) / 12 + shard, 0

    def __iter__(self):
        while self.read < len(self.rows):
            self.read += 1
            yield self.rows[self.read - 1]
        self.read = 0

    def state_dict(self):
        return {"read": self.read}

    def load_state_dict(self, state):
        self.read = state["read"]


def open_shard(index, shards):
    return DataLoader(paft.Shuffled(Rows(index), buffer_size=3), batch_size=2)


torch.manual_seed(123)
model, noise = torch.nn.Linear(4, 1, bias=False), torch.Generator().manual_seed(5)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
data = paft.Stream(open_shard, shards=40, microbatches=4)
settings = {"checkpoint_dir": "checkpoints", "checkpoint_every": 3, "keep": 1, "exact": True}
with paft.Job(model, optimizer, data, state={"noise": noise}, **settings) as job:
    for step in job.steps(int(sys.argv[1])):
        scale = sum(job.map(lambda item: item * torch.rand(4), [0.1, 0.2, 0.3]))
        for batch in step:
            noisy = batch * scale * torch.rand(4, generator=noise)
            model(torch.nn.functional.dropout(noisy, 0.5)).mean().backward()
        optimizer.step()
    if job.is_leader:
        print("weights", (model.weight[0] + torch.rand(4)).tolist())
