"""Two jobs with no storage. Once, the second waits for its host to be lost."""

import json
import os
import sys
import threading
import time
from pathlib import Path

import torch

import paft
from paft.fleet.worker import launch_spec
from tests.notes import Notes, fingerprint


def await_copy(folder, step):
    """Until that step's is the only state that is pinned."""
    memory = Path(launch_spec(os.environ).memory_dir) / folder / "rank-0-of-1"
    while True:
        pins = [path.name for path in memory.glob("pin=*")]
        if len(pins) == 1 and pins[0].startswith(f"pin=step-{step:09d}"):
            return
        time.sleep(0.02)


def main(folder, waits=False):
    note, waited = Notes(folder), Path(folder) / "waited"
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
    for number in range(2):
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        with paft.Job(model, optimizer, 2, exact=True, snapshot_every=1) as job:
            for step in job.steps(6):
                for _ in step:
                    model(torch.randn(3, 4)).square().mean().backward()
                optimizer.step()
                if waits and (number, step.number) == (1, 4) and not waited.exists():
                    await_copy("", 6)
                    await_copy("job-1", 3)
                    waited.touch()
                    threading.Event().wait()
    note("end", hash=fingerprint(model))
    return fingerprint(model)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]), waits=True)
