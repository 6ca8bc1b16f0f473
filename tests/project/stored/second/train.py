"""A program with what the second release stores besides: DiLoCo, a loader and a rollback."""

import sys

import torch

import paft

torch.manual_seed(0)
model = torch.nn.Linear(4, 1, bias=False)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
data = torch.utils.data.DataLoader(torch.arange(88.0).view(22, 4), 2, shuffle=True)
settings = {"checkpoint_dir": "checkpoints", "checkpoint_every": 3, "keep": 2, "exact": True}
diloco = paft.DiLoCo(every=3)
with paft.Job(model, optimizer, data, microbatches=4, between_buildings=diloco, **settings) as job:
    for step in job.steps(int(sys.argv[1])):
        for batch in step:
            model(torch.nn.functional.dropout(batch, 0.5)).mean().backward()
        optimizer.step()
        if (step.number, step.epoch) == (5, 1):  # after the skip, step 5 is in the next epoch
            job.roll_back(3, skip=2)
    if job.is_leader:
        print("weights", model.weight[0].tolist())
