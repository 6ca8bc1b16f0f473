"""Trains many small models side by side, as one job, and describes how each has ended.

A zoo is a module with `members()`. A member's `loss` takes a microbatch's index, and draws its data
from the global generator, which paft seeds.
"""

import hashlib
import importlib
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

import paft
from paft.training.data import seeding

MICROBATCHES = 4


@dataclass
class Member:
    model: torch.nn.Module
    loss: Callable
    optimizer: object = None
    after: Callable = lambda step: None  # runs after the update
    extra: Callable = lambda: None  # gives what no state_dict shows
    state: dict = field(default_factory=dict)

    def __post_init__(self):
        self.optimizer = self.optimizer or torch.optim.AdamW(self.model.parameters(), lr=0.01)

    def update(self, step):
        self.optimizer.step()
        self.model.zero_grad()
        self.after(step)

    def values(self):
        tensors = dict(self.model.named_parameters()) | dict(self.model.named_buffers())
        modes = [module.training for module in self.model.modules()]
        return {"tensors": dict(sorted(tensors.items())), "modes": modes, "extra": self.extra()}

    def digest(self):
        digest = hashlib.sha256()
        moments = sorted(self.optimizer.state_dict()["state"].items(), key=str)
        for leaf in tree_leaves([self.values(), moments]):
            if torch.is_tensor(leaf):
                leaf = leaf.dtype, leaf.detach().to_dense().tolist()
            digest.update(repr(leaf).encode())
        return digest.hexdigest()[:12]


def build(zoo, only=None):
    members = {}
    for name, make in importlib.import_module(f"tests.training.state.{zoo}").members().items():
        if only is None or name in only:
            torch.manual_seed(0)
            members[name] = make()
    return members


def run_batch(members, index):
    for member in members.values():
        seeding.seed_all(index)
        yield member.loss(index)


def train(members, steps, **options):
    models = {name: member.model for name, member in members.items()}
    optimizers = {name: member.optimizer for name, member in members.items()}
    state = {key: value for member in members.values() for key, value in member.state.items()}
    with paft.Job(models, optimizers, MICROBATCHES, state=state, **options) as job:
        for step in job.steps(steps):
            for index in step:
                for loss in run_batch(members, index):
                    loss.backward()
            for member in members.values():
                seeding.seed_all(step.number)
                member.update(step.number)
    return job


def train_plainly(members, steps):
    for step in range(1, steps + 1):
        for index in range((step - 1) * MICROBATCHES, step * MICROBATCHES):
            for loss in run_batch(members, index):
                (loss / MICROBATCHES).backward()
        for member in members.values():
            seeding.seed_all(step)
            member.update(step)


def main(folder, zoo, steps, only=None, **options):
    members = build(zoo, only)
    job = train(members, steps, **{"exact": True, **options})
    result = {name: member.digest() for name, member in members.items()}
    if job.is_leader:
        torch.save({name: m.values() for name, m in members.items()}, Path(folder, "values.pt"))
    return result


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
