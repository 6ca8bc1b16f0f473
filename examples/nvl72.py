"""Train on emulated NVL72 racks: each rack is one replica, whose 64 ranks share a model by FSDP2.

paft run --platform clemente --racks 2 --min-replicas 2 \\
    --inject fail:slot=1/17,step=2 examples/nvl72.py

That starts 128 processes, and a spare of rack 1 takes over from the slot that fails. The hash at
the end is the same without --inject. For a smaller trial add --slice 4 --spares 1 and fail 1/2.
"""

import argparse
import hashlib
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.data import TensorDataset

import paft

FEATURES, WIDTH, BATCH = 16, 128, 512


def make_dataset() -> TensorDataset:
    """Points, and what a hidden function makes of them."""
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(4 * BATCH, FEATURES, generator=generator)
    return TensorDataset(inputs, (inputs @ torch.randn(FEATURES, 1, generator=generator)).tanh())


def make_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(FEATURES, WIDTH), nn.GELU(), nn.Linear(WIDTH, 1))


def weight_hash(model: nn.Module) -> str:
    """Of every rank's shards, on rank 0."""
    shards = (p.to_local() for p in model.state_dict().values() if isinstance(p, DTensor))
    own = hashlib.sha256(b"".join(shard.numpy().tobytes() for shard in shards)).digest()
    digest = torch.tensor(list(own), dtype=torch.uint8)
    digests = [torch.zeros_like(digest) for _ in range(dist.get_world_size())]
    dist.gather(digest, None if dist.get_rank() else digests)
    return hashlib.sha256(torch.cat(digests).numpy().tobytes()).hexdigest()[:16]


def main() -> None:
    parser = argparse.ArgumentParser(description="Train on emulated NVL72 racks.")
    parser.add_argument("--steps", type=int, default=4)
    steps = parser.parse_args().steps
    if "RANK" not in os.environ:
        parser.error("start it with: paft run --platform clemente --racks 2 examples/nvl72.py")

    dist.init_process_group("gloo")  # the ranks of this replica
    model = make_model()
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
    data = paft.Batches(make_dataset(), batch_size=BATCH, microbatch_size=4)

    with paft.Job(model, optimizer, data, exact=True) as job:
        for step in job.steps(steps):
            for inputs, targets in step:
                loss = nn.functional.mse_loss(model(inputs), targets)
                loss.backward()
                step.record(loss=loss)
            optimizer.step()
            if job.is_leader:
                print(f"step {step.number}: loss {step.metrics['loss']:.6f}", flush=True)

    if job.is_lead_replica:
        code = weight_hash(model)
        if job.is_leader:
            print(f"weight hash: {code}")


if __name__ == "__main__":
    main()
