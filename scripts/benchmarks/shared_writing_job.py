"""A job whose checkpoints go over a paced link, and which rests while each is written."""

import sys
import time
from pathlib import Path
from typing import Any

import torch

import paft
from scripts.benchmarks.paced_storage import paced

WIDTH, LAYERS = 1024, 12  # With AdamW's moments, 151 MB.
EVERY = 4


def main() -> None:
    folder, steps, rate = Path(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    storage: dict[str, Any] = {
        "checkpoint_dir": paced(folder),
        "storage_options": {"bytes_a_second": rate},
    }
    with paft.Job(model, optimizer, 4, checkpoint_every=EVERY, keep=None, **storage) as job:
        for step in job.steps(steps):
            # A state is written once the step after it has been committed.
            if step.number % EVERY == 2 and step.number > EVERY:
                with job.allow(3600):
                    while not (folder / f"go-{step.number}").exists():
                        time.sleep(0.05)
            for microbatch in step:
                seeded = torch.Generator().manual_seed(microbatch)
                inputs, targets = torch.randn(2, 4, WIDTH, generator=seeded)
                torch.nn.functional.mse_loss(model(inputs), targets).backward()
            optimizer.step()


if __name__ == "__main__":
    main()
