"""Replicas of two ranks, of which only the second has writes that need a closer look."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import paft
from tests.training.state.oddities import Layer


def main(folder, wrapper):
    dist.init_process_group("gloo")
    rank = dist.get_rank()

    def write(self, inputs):
        if rank:
            self.tokens += inputs.argmax(1).bincount(minlength=4)
        return inputs * self.scale

    torch.manual_seed(0)
    layer = Layer(write, transient={"tokens": torch.zeros(4).long()}, scale=1.0)
    if wrapper == "fsdp":
        model = fully_shard(layer)
    else:
        model = torch.nn.parallel.DistributedDataParallel(layer, forward_sync_buffers=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    with paft.Job(model, optimizer, 4, exact=True, snapshot_every=1) as job:
        for step in job.steps(6):
            for _ in step:
                model(torch.randn(6, 4)).square().mean().backward()
            optimizer.step()
            layer.scale *= 0.9
            if job.is_lead_replica:
                with torch.no_grad():
                    tokens = layer.tokens.clone()
                    model(torch.ones(1, 4))
                    layer.tokens.copy_(tokens)
    weight = layer.state_dict()["linear.weight"]
    weight = weight.full_tensor() if wrapper == "fsdp" else weight
    if job.is_lead_replica and rank:
        Path(folder, "result.json").write_text(json.dumps([layer.tokens.tolist(), weight.tolist()]))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
