from contextlib import closing

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint as recompute

from paft.compat.backward import Scaling

GRADIENT = torch.tensor([1.0, -2.0])


def cut(outputs):
    """A pass that ends at a detached tensor."""
    (leaf := outputs.detach().requires_grad_()).square().sum().backward()
    return leaf


def in_chunks(x):
    hidden = x.square()
    hidden.backward(torch.cat([cut(chunk).grad for chunk in hidden.chunk(2)]))


def cached(x):
    for at, gradient in enumerate(cut(x.square()).grad):
        x[at].square().backward(gradient)


def up_to_inputs(x):
    (hidden := x.square()).square().sum().backward(inputs=[hidden], retain_graph=True)
    hidden.backward(hidden.grad)


def with_a_new_loss(x):
    torch.autograd.backward([hidden := x.square(), x.sum()], [cut(hidden).grad, None])


def under_a_mode(x):
    with torch.device("cpu"):
        torch.autograd.backward([x.square().sum(), x * 5], [None, GRADIENT])


PASSES = {
    "plain": lambda x: x.square().sum().backward(),
    "given gradient": lambda x: x.square().sum().backward(torch.ones(())),
    "not a scalar": lambda x: x.square().backward(GRADIENT),
    "several": lambda x: torch.autograd.backward([x.square(), x.sum()], [GRADIENT, None]),
    "one after another": lambda x: [(x * n).backward(GRADIENT) for n in (1, 2)],
    "from autograd.grad": lambda x: (y := x * 2).backward(torch.autograd.grad(y.square().sum(), y)),
    "reentrant": lambda x: recompute(torch.square, x, use_reentrant=True).backward(GRADIENT),
    "after another's cut": lambda x: [cut(x), (x * GRADIENT).sum().backward()],
    **{f.__name__: f for f in (in_chunks, cached, up_to_inputs, with_a_new_loss, under_a_mode)},
}


def weighted(backward, weight=3.0):
    value, original = nn.Parameter(torch.tensor([1.0, 2.0])), torch.autograd.backward
    with closing(Scaling()) as scaling:
        scaling.weigh(weight)
        backward(value)
    assert torch.autograd.backward is original
    return value.grad, scaling.problem


@pytest.mark.parametrize("name", PASSES)
def test_a_weight_scales_each_gradient_once(name):
    PASSES[name](plain := nn.Parameter(torch.tensor([1.0, 2.0])))
    gradient, problem = weighted(PASSES[name])
    assert (gradient.tolist(), problem) == ((3 * plain.grad).tolist(), "")


@pytest.mark.parametrize(
    ("backward", "problem"),
    [
        (lambda x: x.square().backward(cut(x * 2).grad.clone()), "cannot tell"),
        (lambda x: torch.dot(x.square(), cut(x * 2).grad).backward(), "product with a .grad"),
        (lambda x: (cut(x * 2).grad * x.square()).sum().backward(), "product with a .grad"),
    ],
)
def test_a_gradient_that_may_get_its_weight_twice_is_a_problem(backward, problem):
    assert problem in weighted(backward)[1]


def test_a_mean_over_no_tokens_gives_no_nan_to_the_other_ranks():
    mask = torch.zeros(2)
    gradient, _ = weighted(lambda x: ((x * mask).sum() / mask.sum()).backward(), 0.0)
    assert gradient.tolist() == [0, 0]
