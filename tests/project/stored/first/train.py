"""A program of the first release. Its weights add up its samples and random numbers."""

import random
import sys

import numpy as np
import torch

import paft


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 21

    def __getitem__(self, index):
        return torch.tensor([index, random.random(), np.random.rand(), torch.rand(())]).float()


model = torch.nn.Linear(4, 1, bias=False)
torch.nn.init.zeros_(model.weight)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
data = paft.Batches(Noisy(), batch_size=8, microbatch_size=2, seed=7)
settings = {"checkpoint_dir": "checkpoints", "checkpoint_every": 3, "keep": 2, "exact": True}
with paft.Job(model, optimizer, data, state={"scheduler": scheduler}, **settings) as job:
    for step in job.steps(int(sys.argv[1])):
        for batch in step:
            model(torch.nn.functional.dropout(batch, 0.5)).mean().backward()
        optimizer.step()
        scheduler.step()
    if job.is_leader:
        print("weights", model.weight[0].tolist())
