import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from paft.compat.tensors import local
from paft.faults.kinds import Flaw
from paft.faults.miscompute import Miscomputing


@pytest.fixture(params=["plain", "fsdp"])
def model(request):
    torch.manual_seed(0)
    layer = torch.nn.Linear(3, 2)
    if request.param == "plain":
        yield layer
        return
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield fully_shard(layer, mesh=init_device_mesh("cpu", (1,)))
    dist.destroy_process_group()


def watch(model):
    """Runs a pass, and gives the bits that a hook which was there before the fault has seen."""
    seen = []
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda p: seen.append(local(p.grad).clone()))

    def backward():
        seen.clear()
        model.zero_grad()
        model(torch.ones(3)).square().sum().backward()
        return list(seen)

    return backward


@pytest.mark.parametrize(
    ("size", "spoiled"),
    [
        ("1e6", lambda right: right * 1e6),
        ("nan", lambda right: right * torch.nan),
        ("bit", lambda right: (right.view(torch.int32) ^ 1).view(torch.float32)),
    ],
)
def test_one_gradient_of_every_pass_is_wrong_before_any_hook_sees_it(model, size, spoiled):
    backward = watch(model)
    right = backward()
    fault = Miscomputing(model.parameters(), Flaw(size, 1.0, ""))
    for _ in range(2):
        expected = [spoiled(right[0]), right[1]]
        torch.testing.assert_close(backward(), expected, rtol=0, atol=0, equal_nan=True)
    fault.close()
    torch.testing.assert_close(backward(), right, rtol=0, atol=0)


def test_the_same_batch_errs_only_now_and_then():
    backward = watch(model := torch.nn.Linear(3, 2))
    Miscomputing(model.parameters(), Flaw("nan", 0.1, ""))
    assert 25 < sum(bool(backward()[0].isnan().any()) for _ in range(500)) < 75
