"""One FSDP2 replica, which trains until the file `stop` appears in $TEST_FOLDER."""

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import paft
from paft.checkpoint.store.format import Name
from paft.fleet.worker import launch_spec
from tests.end_to_end.sharded.train import shard_hash
from tests.notes import Notes


def is_copied(step):
    """Steps last until this, as they do on a quick link, however busy the machine is."""
    (own,) = Path(launch_spec(os.environ).memory_dir).glob("rank-*")
    files = [path.name.partition("=") for path in own.glob("*=*")]
    return sorted((kind, Name.parse(name).step) for kind, _, name in files) == [
        ("mark", step + 1),
        ("pin", step),
    ]


def main(_, folder, steps=100_000, checkpoints=None, paced=False):
    note = Notes(folder)
    torch.manual_seed(0)
    inputs = torch.randn(240, 8)
    model = torch.nn.Sequential(
        torch.nn.Linear(8, 999), torch.nn.Dropout(), torch.nn.Linear(999, 1)
    )
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.001)
    rows = torch.utils.data.TensorDataset(inputs, inputs.sum(1, keepdim=True))
    data = paft.Batches(rows, batch_size=8, microbatch_size=2)
    stored = {"checkpoint_dir": checkpoints, "checkpoint_every": 1000} if checkpoints else {}
    counts = {"steps": 0}
    state, first = {"counts": counts}, None
    with paft.Job(
        model, optimizer, data, state=state, exact=True, snapshot_every=1, **stored
    ) as job:
        for step in job.steps(steps):
            first = first or step.number
            while (folder / "hold").exists() and step.number == first:
                time.sleep(0.02)
            for x, y in step:
                (model(x) - y).square().mean().backward()
            optimizer.step()
            counts["steps"] += 1
            if (folder / "stop").exists():
                job.stop()
            while paced and step.number > first and not is_copied(step.number - 1):
                time.sleep(0.02)
    note("end", rank=dist.get_rank(), hash=shard_hash(model), steps=counts["steps"])
    return shard_hash(model)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main(0, Path(os.environ["TEST_FOLDER"]), checkpoints=os.environ["CHECKPOINTS"], paced=True)
