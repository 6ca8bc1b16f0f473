"""A small transformer under expert, context or tensor parallelism, and the same in one process.

Its first block keeps experts as a rank's own modules, with the same names on every rank, and leaves
out one that gets no token. Its second stacks them in a DTensor, as torchtitan does.
"""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as talk
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, parallel

import paft
from paft.checkpoint.store import catalog
from paft.checkpoint.store.storage import Storage
from paft.collectives.reduce import buckets
from tests.collectives.members import until
from tests.end_to_end.sharded.train import make_optimizer, shard_hash

BATCH, LENGTH, WIDTH, HEAD, EXPERTS, STEPS = 4, 4, 8, 4, 4, 8
STORED = 6  # by this step, a checkpoint is in storage


class Attention(nn.Module):
    context = None  # the mesh over which the sequence is split

    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, hidden):
        q, k, v = (
            f(hidden).unflatten(-1, (-1, HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        mask = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril()
        if self.context:
            parts = (DTensor.from_local(each, self.context, [Shard(2)]) for each in (k, v))
            k, v = (each.full_tensor(grad_placements=[Partial()]) for each in parts)
            mask = mask.chunk(2)[self.context.get_local_rank()]
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, mask)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Experts(nn.Module):
    spread = False

    def __init__(self, stacked):
        super().__init__()
        self.stacked = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH) / 3) if stacked else None
        self.own = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(0 if stacked else EXPERTS))

    def forward(self, tokens, chosen):
        if not self.spread:
            return self.run(tokens, chosen)
        order, here = chosen.argsort(stable=True), EXPERTS // 2
        sent = chosen.bincount(minlength=EXPERTS)
        dist.all_to_all_single(got := torch.empty_like(sent), sent)
        out, back = (each.view(2, here).sum(1).tolist() for each in (sent, got))
        arrived = talk.all_to_all_single_autograd(tokens[order], back, out, dist.group.WORLD)
        done = self.run(arrived, torch.arange(here).repeat(2).repeat_interleave(got))
        return talk.all_to_all_single_autograd(done, out, back, dist.group.WORLD)[order.argsort()]

    def run(self, tokens, chosen):
        if (stacked := self.stacked) is not None:
            stacked = stacked.to_local() if isinstance(stacked, DTensor) else stacked
            return (tokens[:, None] @ stacked[chosen])[:, 0]
        for number in chosen.unique().tolist():
            (rows,) = (chosen == number).nonzero(as_tuple=True)
            tokens = tokens.index_copy(0, rows, self.own[number](tokens[rows]))
        return tokens


class Block(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.norm, self.attention, self.experts = nn.LayerNorm(WIDTH), Attention(), experts
        self.router = experts and nn.Linear(WIDTH, EXPERTS)

    def forward(self, hidden):
        hidden = hidden + self.attention(self.norm(hidden))
        if not self.experts:
            return hidden
        tokens = hidden.flatten(0, 1)
        gate, chosen = self.router(tokens).softmax(-1).max(-1)
        return hidden + (gate[:, None] * self.experts(tokens, chosen).tanh()).view_as(hidden)


def make(layout):
    """The model, and samples that have one to four tokens that count."""
    torch.manual_seed(0)
    blocks = (Block(Experts(stacked) if layout == "ep" else None) for stacked in (False, True))
    model = nn.Sequential(nn.Linear(3, WIDTH), *blocks, nn.Linear(WIDTH, 1))
    inputs = torch.randn(STEPS * BATCH, LENGTH, 3)
    counts = torch.arange(LENGTH) <= torch.randint(LENGTH, (len(inputs), 1))
    return model, torch.utils.data.TensorDataset(inputs, inputs.cumsum(1)[..., :1], counts)


def mean_loss(model, inputs, targets, counts):
    return (model(inputs) - targets)[counts].square().sum() / counts.sum().clamp(min=1)


def plain(layout):
    """The weights and each step's loss, with no paft and no process group."""
    (model, dataset), losses = make(layout), []
    optimizer = make_optimizer(model)
    for start in range(0, len(dataset), BATCH):
        optimizer.zero_grad()
        (loss := mean_loss(model, *dataset[start : start + BATCH])).backward()
        optimizer.step()
        losses.append(loss.item())
    return model.state_dict(), losses


def parallelize(model, layout):
    """Return the mesh over which the samples differ."""
    mesh, blocks = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", layout)), model[1:3]
    inner, own = mesh[layout], set()
    if layout == "tp":  # with the sequence split between the layers, so norms get partial gradients
        plan = {
            "norm": parallel.SequenceParallel(),
            "attention": parallel.PrepareModuleInput(
                input_layouts=Shard(1), desired_input_layouts=Replicate()
            ),
            **{f"attention.{name}": parallel.ColwiseParallel() for name in "qkv"},
            "attention.out": parallel.RowwiseParallel(output_layouts=Shard(1)),
        }
        ends = {
            "0": parallel.ColwiseParallel(output_layouts=Shard(1)),
            "3": parallel.RowwiseParallel(input_layouts=Shard(1)),
        }
        for module, styles in (model, ends), *((block, plan) for block in blocks):
            parallel.parallelize_module(module, inner, styles)
        return mesh["dp"]
    for block in blocks:
        block.attention.context = inner if layout == "cp" else None
    if layout == "ep":
        first, second = (block.experts for block in blocks)
        first.spread = second.spread = True
        first.own = nn.ModuleList(list(first.own)[2 * dist.get_rank() :][:2])
        second.stacked = nn.Parameter(distribute_tensor(second.stacked.detach(), inner, [Shard(0)]))
        for parameter in (own := {*first.parameters(), second.stacked}):
            parameter.register_hook(lambda grad: grad / 2)  # it has the sum of both ranks' losses
    for module in *blocks, model:
        fully_shard(module, mesh=inner, ignored_params=own)
    return mesh["dp"] if layout == "cp" else None


def main(folder, layout, checkpoints=None):
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    (model, dataset), rank = make(layout), dist.get_rank()
    mesh = parallelize(model, layout)
    optimizer = make_optimizer(model)
    data = paft.Batches(dataset, batch_size=BATCH, microbatch_size=1, shuffle=False, mesh=mesh)
    kept = {"checkpoint_dir": checkpoints, "checkpoint_every": 4}
    with paft.Job(model, optimizer, data, exact=True, **kept) as job:
        for step in job.steps(STEPS):
            for batch in step:
                if layout == "cp":
                    batch = [each.chunk(2, dim=1)[rank] for each in batch]
                step.weight(int(batch[2].sum()))
                (loss := mean_loss(model, *batch)).backward()
                step.record(loss=loss)
            optimizer.step()
            if checkpoints and step.number == STORED:
                until(lambda: catalog.names(Storage(checkpoints, None)))
            record = {"kind": "step", "step": step.number, "rank": rank, **step.metrics}
            with Path(folder, "notes.jsonl").open("a") as notes:
                notes.write(json.dumps({**record, "hash": shard_hash(model)}) + "\n")
    weights = model.state_dict()
    whole = {k: v.full_tensor() if isinstance(v, DTensor) else v for k, v in weights.items()}
    torch.save(whole, Path(folder, f"weights-{os.getenv('PAFT_REPLICA', '0')}-{rank}.pt"))


if __name__ == "__main__":
    buckets.HOOKED_BYTES, buckets.MAX_BYTES = 0, 200  # several buckets, as a real model has
    main(**json.loads(sys.argv[1]))
