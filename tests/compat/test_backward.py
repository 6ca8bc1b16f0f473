import pytest
import torch
from torch.utils.checkpoint import checkpoint as recompute

from paft.compat.backward import Scaling


@pytest.mark.parametrize(
    "backward",
    [
        lambda x: x.square().backward(),
        lambda x: x.square().backward(torch.ones(())),
        lambda x: torch.autograd.backward([x.square()], [None]),
        lambda x: recompute(torch.square, x, use_reentrant=True).backward(),
    ],
    ids=["plain", "given gradient", "as a schedule calls it", "reentrant"],
)
def test_a_weight_scales_a_backward_pass_once(backward):
    value, original = torch.tensor(1.0, requires_grad=True), torch.autograd.backward
    scaling = Scaling()
    scaling.weight = 3.0
    try:
        backward(value)
    finally:
        scaling.close()
    assert value.grad == 6
    assert torch.autograd.backward is original
