"""A script that needs other processes for every step, and trains until it is signalled."""

import atexit
import faulthandler
import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import paft

ROWS = torch.arange(64.0).view(16, 4) / 64


def open_shard(index, shards):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(ROWS[index::shards], batch_size=2, num_workers=1)


class Straggler:
    """Sends a signal as Python takes the script apart, when it has given up its handlers."""

    def __del__(self, send=signal.raise_signal, number=signal.SIGUSR1):
        send(number)


def main(folder, data="fork", grouped=False, handles=False, steps=10**6):
    folder, stop, rank = Path(folder), [], os.environ.get("RANK", "0")
    log = (folder / f"buffered-{rank}").open("a")
    atexit.register((folder / f"exited-{rank}").touch)
    held_out = DataLoader(ROWS, batch_size=16, num_workers=1, persistent_workers=True)
    list(held_out)  # its worker starts before the script has used anything of paft's
    if not handles:
        sys.modules[__name__].straggler = Straggler()
    else:
        signal.signal(signal.SIGTERM, lambda *_: stop.append(True))
        faulthandler.register(signal.SIGUSR1, (folder / "stacks").open("w"))
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 2)
    if grouped:
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    if data == "stream":
        source = paft.Stream(open_shard, shards=2, microbatches=2)
    else:
        source = DataLoader(ROWS, batch_size=2, num_workers=1, multiprocessing_context=data)
    stored = {"checkpoint_dir": folder / "checkpoints", "checkpoint_every": 10**6}
    with paft.Job(model, optimizer, source, **stored) as job:
        for step in job.steps(steps):
            for inputs in step:
                model(inputs).square().mean().backward()
            optimizer.step()
            list(held_out)
            print(step.number, file=log)
            (folder / f"step-{min(step.number, 3)}").touch()
            if stop:
                job.stop()
    (folder / "after-the-loop").touch()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
