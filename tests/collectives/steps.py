"""A step as Job drives it, and the plain accumulation loop that it must agree with."""

import torch
from torch import nn

from paft.collectives.reduce.reduction import ReduceGroup
from tests.collectives.members import bits


def mlp(device="cpu", layers=4):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(17, 17) for _ in range(layers))).to(device)


def inputs(position, device="cpu"):
    return torch.randn(3, 17, generator=torch.Generator().manual_seed(position)).to(device)


def backward(model, position):
    model(inputs(position, next(model.parameters()).device)).square().sum().backward()


def share_out(microbatches, size):
    return tuple(
        tuple(range(member * microbatches // size, (member + 1) * microbatches // size))
        for member in range(size)
    )


def compute(reducer, reduce_group, model, positions, work=backward, weights=None):
    for position in positions:
        if position == positions[-1]:
            reducer.overlap(reduce_group)
        if weights:
            reducer.set_weight(weights[position])
        work(model, position)
        reducer.take(position)


def step(reducer, group, model, shares, work=backward, weights=None, buildings=()):
    count, reduce_group = sum(map(len, shares)), ReduceGroup(group, shares, buildings)
    reducer.begin_step(count)
    compute(reducer, reduce_group, model, shares[group.index], work, weights)
    reduced = reducer.reduce(reduce_group, b"", [], 0)
    reduced.apply(sum(weights) if weights else count)
    return reduced


def gradient_bits(model):
    return [bits(getattr(p.grad, "_local_tensor", p.grad)) for p in model.parameters()]


def expected(model, microbatches, work=backward, weights=None):
    weights = weights or [1] * microbatches
    parameters = list(model.parameters())
    totals = [None] * len(parameters)
    for position, weight in enumerate(weights):
        model.zero_grad()
        work(model, position)
        for at, parameter in enumerate(parameters):
            if parameter.grad is not None:
                term = parameter.grad * (weight / sum(weights))
                totals[at] = term if totals[at] is None else totals[at] + term
    return totals


def assert_gradients(model, totals):
    for parameter, total in zip(model.parameters(), totals, strict=True):
        grad = parameter.grad
        if hasattr(grad, "full_tensor"):
            grad = grad.full_tensor()
        loose = total is not None and total.itemsize == 2
        tolerance = 0.05 if loose else 1e-4
        torch.testing.assert_close(grad, total, rtol=tolerance, atol=tolerance / 2)


class Traffic:
    """Counts the buckets that a group is handed."""

    def __init__(self, group):
        self.buckets = 0
        submit = group.submit

        def counting(job, *streams):
            self.buckets += bool(streams)
            return submit(job, *streams)

        group.submit = counting
