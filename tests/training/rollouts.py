"""A policy gradient on `job.map`. A death strikes the replica that begins a certain item."""

import json
import os
import secrets
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import paft
from tests.notes import Notes

ITEMS, MICROBATCHES = 12, 4


def policy():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Tanh(), nn.Linear(8, 3))


def train(
    note,
    steps,
    *,
    sharded=False,
    outside=False,
    hidden=False,
    preempt=0,
    poison=None,
    deaths=(),
    **_,
):
    model, rank = policy(), int(os.environ.get("RANK", 0))
    if sharded:
        dist.init_process_group("gloo")
        fully_shard(model)
    optimizer, unlisted = torch.optim.Adam(model.parameters(), 0.05), {"steps": 0}
    folder, noise = note.folder / "checkpoints", torch.Generator().manual_seed(0)

    def roll_out(prompt):
        number, item = prompt
        if not rank:
            note("began", step=number, item=item, pid=os.getpid())
            note.may_die(f"item {item}", number)
            if (number, item) == (preempt, 5):
                os.kill(int((note.folder / "launcher").read_text()), signal.SIGTERM)
        if [number, item] == poison:
            raise ValueError("no such prompt")
        inputs = torch.randn(5, 4) + item + hidden * unlisted["steps"]
        inputs += torch.rand(4, generator=noise)  # which is not in the job's state
        with torch.no_grad():
            actions = torch.distributions.Categorical(logits=model(inputs)).sample()
        reward = secrets.randbelow(1 << 30) / (1 << 30) if outside else actions.sum().item()
        return {"inputs": inputs, "actions": actions, "reward": float(reward)}

    def is_joiner(_):
        time.sleep(0.02)
        return not unlisted["steps"]

    def closing(size):
        """At first the leader dies here, and the others are still at items when it is back."""
        held, died = note.folder / "held", note.folder / "died-closing-0"
        if ["closing", 0] in deaths and not died.exists():
            while not (job.is_leader and held.exists()):
                if not job.is_leader:
                    held.touch()
                time.sleep(0.02)
            note.may_die("closing", 0)
        return torch.rand(size)

    with paft.Job(
        model, optimizer, MICROBATCHES, exact=True, checkpoint_dir=folder, snapshot_every=1
    ) as job:
        scales = job.map(lambda item: 1 + torch.rand(()), range(3))
        for step in job.steps(steps):
            rollouts = job.map(roll_out, [(step.number, item) for item in range(ITEMS)])
            # The step lasts until the lost replica is back, and has taken an item.
            while (note.folder / f"died-item 5-{step.number}").exists():
                if any(job.map(is_joiner, range(ITEMS))):
                    break
            rewards = torch.tensor([each["reward"] for each in rollouts])
            note("rewards", step=step.number, values=rewards.tolist())
            advantages = (rewards - rewards.mean()) * sum(scales)
            for index in step:
                for at in range(index % MICROBATCHES, ITEMS, MICROBATCHES):
                    chances = torch.distributions.Categorical(logits=model(rollouts[at]["inputs"]))
                    (-chances.log_prob(rollouts[at]["actions"]).sum() * advantages[at]).backward()
            optimizer.step()
            unlisted["steps"] += 1
            optimizer.param_groups[0]["lr"] = 0.05 / sum(job.map(torch.rand, [1, 1])).add(1).item()
        last = job.map(closing, [1, 1, 1])
    whole = [each.full_tensor() if sharded else each for each in model.parameters()]
    values = torch.cat([each.detach().flatten() for each in (*whole, *last)])
    note("end", hash=values.numpy().tobytes().hex())


if __name__ == "__main__":
    options = json.loads(sys.argv[1])
    train(Notes(Path(options["folder"]), options.get("deaths", ())), **options)
