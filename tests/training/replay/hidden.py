"""Scripts that each keep some state where paft cannot see it.

Run as a job on two replicas, replica 1 dies once, and replica 0 dies when that has been refused.
"""

import copy
import itertools
import json
import os
import random
import shutil
import signal
import sys
from pathlib import Path

import torch
from torch import nn

import paft
from paft import events
from paft.fleet.worker import launch_spec


def loss_of(model, inputs):
    return (model(inputs) - inputs.sum(1, keepdim=True).tanh()).square().mean()


def closure_counter(model, optimizer, folder):
    count = [0]
    return lambda x: loss_of(model, x) * (1 + count[0]), lambda: count.append(count.pop() + 1)


def edited_configuration(model, optimizer, folder):
    path = folder / "config"
    activation = getattr(torch, path.read_text() if path.exists() else "sin")

    def edit():
        draft = folder / f"draft-{os.getpid()}"  # a restarting replica must not find it empty
        draft.write_text("cos")
        draft.replace(path)

    return lambda x: loss_of(model, activation(x)), edit


def lost_teacher(model, optimizer, folder):
    teacher = copy.deepcopy(model).requires_grad_(False)

    def follow():
        for slow, fast in zip(teacher.parameters(), model.parameters(), strict=True):
            slow.lerp_(fast.detach(), 0.5)

    return lambda x: loss_of(model, x) + (model(x) - teacher(x)).square().mean(), follow


def class_attribute(model, optimizer, folder):
    class Annealing:
        temperature = 1.0

    def cool():
        Annealing.temperature *= 0.9

    return lambda x: loss_of(model, x / Annealing.temperature), cool


def environment_variable(model, optimizer, folder):
    def advance():
        os.environ["STAGE"] = "2"

    return lambda x: loss_of(model, x * int(os.environ.get("STAGE", 1))), advance


def own_generator(model, optimizer, folder):
    draws, shift = random.Random(0), [0.0]
    return lambda x: loss_of(model, x + shift[-1]), lambda: shift.append(draws.random())


def iterator(model, optimizer, folder):
    widths = itertools.chain([8], itertools.repeat(4))
    mask = torch.arange(8) < next(widths)
    return lambda x: loss_of(model, x * mask), lambda: mask.copy_(torch.arange(8) < next(widths))


def hook_on_one_gradient(model, optimizer, folder):
    """It changes a single element of a single gradient."""
    keep = torch.ones(16)
    model[0].bias.register_hook(lambda grad: grad * keep)
    return lambda x: loss_of(model, x), lambda: keep[3].fill_(0.5)


def replay_buffer(model, optimizer, folder):
    seen = []
    return lambda x: loss_of(model, torch.cat([x, *seen[-2:]])), lambda: seen.append(
        torch.ones(2, 8)
    )


def rate_after_the_update(model, optimizer, folder):
    updates = itertools.count(1)

    def schedule():
        optimizer.param_groups[0]["lr"] = 0.05 / (1 + next(updates))

    return lambda x: loss_of(model, x), schedule


def clipping_by_past_norms(model, optimizer, folder):
    norms = []

    def clip():
        norms.append(float(nn.utils.get_total_norm([p.grad for p in model.parameters()])))
        nn.utils.clip_grad_norm_(model.parameters(), min(norms) / len(norms))

    return lambda x: loss_of(model, x), lambda: None, clip


def slow_weights(model, optimizer, folder):
    slow = [each.detach().clone() for each in model.parameters()]

    def look_ahead():
        with torch.no_grad():
            for behind, fast in zip(slow, model.parameters(), strict=True):
                fast.copy_(behind.lerp_(fast, 0.5))

    return lambda x: loss_of(model, x), look_ahead


IN_THE_UPDATE = {
    "rate_after_the_update": "lr of the optimizer is",
    "clipping_by_past_norms": "the optimizer is given another gradient",
    "slow_weights": "the same gradient gives other weights",
}
KINDS = {
    each.__name__: each
    for each in (
        closure_counter,
        edited_configuration,
        lost_teacher,
        class_attribute,
        environment_variable,
        own_generator,
        iterator,
        hook_on_one_gradient,
        replay_buffer,
        rate_after_the_update,
        clipping_by_past_norms,
        slow_weights,
    )
}


def main(folder, kind, steps, job, wipes=False):
    folder = Path(folder)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    loss, after, *before = KINDS[kind](model, optimizer, folder)
    with paft.Job(model, optimizer, 4, checkpoint_dir=folder / "checkpoints", **job) as running:
        for step in running.steps(steps):
            if step.number > 3 and (has_wiped if wipes else is_to_die)(folder):
                os.kill(os.getpid(), signal.SIGKILL)
            for _ in step:
                loss(torch.randn(4, 8)).backward()
            for each in before:
                each()
            optimizer.step()
            after()


def has_wiped(folder):
    """Once a checkpoint is durable, the first life takes the host's snapshots with it."""
    kinds = {type(each) for each in events.read(folder / "run")}
    if events.Saving not in kinds or events.ReplicaLost in kinds:
        return False
    for header in Path(launch_spec(os.environ).memory_dir).glob("rank-*/*+*"):
        header.unlink()
    shutil.rmtree(Path(launch_spec(os.environ).memory_dir) / "updates")
    return True


def is_to_die(folder):
    losses = [e for e in events.read(folder / "run") if isinstance(e, events.ReplicaLost)]
    if os.environ["PAFT_REPLICA"] == "1":
        return not losses
    return any(lost.cause.kind == "differs" for lost in losses) and all(e.replica for e in losses)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
