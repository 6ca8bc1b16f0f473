"""What the soak trains: a small model under FSDP2, until a file tells it to stop."""

import json
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import TensorDataset
from xxhash import xxh3_64_hexdigest

import paft
from paft.collectives.packing import local


def main(folder: Path, steps: int, pause: float) -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    inputs = torch.randn(1000, 16)
    dataset = TensorDataset(inputs, (inputs @ torch.randn(16, 4)).sin())
    model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Dropout(0.1), nn.Linear(64, 4))
    fully_shard(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9999)
    # Training may forget an old mistake, but a sum over every step's loss does not.
    totals = {"steps": 0, "loss": 0.0}

    def note(kind: str, **fields: object) -> None:
        with (folder / "notes.jsonl").open("a") as notes:
            notes.write(json.dumps({"kind": kind, "rank": dist.get_rank(), **fields}) + "\n")

    with paft.Job(
        model,
        optimizer,
        paft.Batches(dataset, batch_size=32, microbatch_size=4),
        state={"scheduler": scheduler, "totals": totals},
        checkpoint_dir=folder / "checkpoints",
        checkpoint_every=10,
        keep_every=50,
        snapshot_every=3,
        exact=True,
    ) as job:
        for step in job.steps(steps):
            for batch, targets in step:
                loss = nn.functional.mse_loss(model(batch), targets)
                loss.backward()
                step.record(loss=loss)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            totals["steps"] += 1
            totals["loss"] += step.metrics["loss"]
            if (folder / "stop").exists():
                job.stop()
            time.sleep(pause)
    momenta = [state["momentum_buffer"] for state in optimizer.state.values()]
    shards = (
        local(tensor).detach().numpy().tobytes() for tensor in (*model.parameters(), *momenta)
    )
    note("end", hash=xxh3_64_hexdigest(b"".join(shards)), **totals)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
