"""The script of the tests of clusters. It trains until the file `stop` appears in $TEST_FOLDER."""

import os
import time
from pathlib import Path

import torch

import paft
from tests.notes import Notes, fingerprint


def main(folder, steps=100_000, checkpoints=None, every=100_000, pause=0.0):
    note = Notes(folder)
    torch.manual_seed(0)
    inputs = torch.randn(240, 8)
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Dropout(), torch.nn.Linear(16, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.001)
    rows = torch.utils.data.TensorDataset(inputs, inputs.sum(1, keepdim=True))
    data = paft.Batches(rows, batch_size=16, microbatch_size=2)
    stored = {"checkpoint_dir": checkpoints, "checkpoint_every": every} if checkpoints else {}
    counts = {"steps": 0}
    with paft.Job(model, optimizer, data, state={"counts": counts}, exact=True, **stored) as job:
        for step in job.steps(steps):
            for x, y in step:
                (model(x) - y).square().mean().backward()
            optimizer.step()
            counts["steps"] += 1
            note("step", step=step.number)
            if (folder / "stop").exists():
                job.stop()
            time.sleep(pause)
    note("end", hash=fingerprint(model), steps=counts["steps"])
    return fingerprint(model)


if __name__ == "__main__":
    every = int(os.environ.get("CHECKPOINT_EVERY", 100_000))
    where = os.environ["CHECKPOINTS"]
    main(Path(os.environ["TEST_FOLDER"]), checkpoints=where, every=every, pause=0.1)
