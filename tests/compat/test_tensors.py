import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import Shard, distribute_tensor

from paft.compat import tensors


def test_a_version_rises_with_a_write_in_place():
    written, left = torch.zeros(2), torch.zeros(2)
    written[0] = 1
    assert tensors.versions([written, left]) == [1, 0]


def test_many_tensors_are_added_to_in_one_call():
    totals = [torch.ones(2), torch.ones(1)]
    tensors.add_to_each(totals, [torch.ones(2), torch.zeros(1)], alpha=2.0)
    assert [total.tolist() for total in totals] == [[3, 3], [1]]


def test_a_storage_is_known_by_its_id_and_counts_its_users():
    tensor, other = torch.zeros(4), torch.zeros(4)
    assert tensors.has_storage_alone(tensor)
    view = tensor[2:]
    assert not tensors.has_storage_alone(tensor)
    assert tensors.storage_id(tensor) == tensors.storage_id(view) != tensors.storage_id(other)


def test_a_dtensor_is_taken_apart_and_put_together_without_a_copy(mesh):
    whole, part = distribute_tensor(torch.ones(4), mesh["dp"], [Shard(0)]), torch.zeros(4)
    assert tensors.is_dtensor(whole)
    assert not tensors.is_dtensor(part)
    made = tensors.dtensor_like(whole, part)
    assert (made.device_mesh, made.placements) == (whole.device_mesh, whole.placements)
    assert type(tensors.local(made)) is torch.Tensor
    assert tensors.local(made).data_ptr() == tensors.local(part).data_ptr() == part.data_ptr()


def test_a_collective_under_way_is_waited_for():
    assert type(tensors.local(AsyncCollectiveTensor(torch.ones(2)))) is torch.Tensor


@pytest.mark.parametrize(
    ("use", "holds"),
    [
        (lambda grad: grad.sum(), True),
        (lambda grad: grad.mul_(2), False),
        (lambda grad: grad.data.mul_(2), False),
        (lambda grad: grad.numpy().fill(0), False),
        (lambda grad: setattr(grad, "data", grad + 1), False),
        (lambda grad: setattr(grad, "data", grad.t()), False),
    ],
    ids=["read", "in place", "through data", "through numpy", "replaced", "transposed"],
)
def test_a_seal_breaks_with_any_write_and_copies_nothing(use, holds):
    grad = torch.ones(2, 2)
    address, values = grad.data_ptr(), grad.detach()
    seal = tensors.Seal(grad, values)
    use(grad)
    assert seal.holds(grad, grad.detach()) == holds
    assert values.data_ptr() == address


def test_borrowed_memory_is_never_a_tensors_alone():
    assert not tensors.has_storage_alone(torch.frombuffer(bytearray(16), dtype=torch.float32))


@pytest.mark.parametrize(
    "write",
    [
        lambda tensor: tensor.data.add_(1),
        lambda tensor: tensor.numpy().fill(2),
        lambda tensor: tensor.resize_(9).fill_(2),
        lambda tensor: tensor.untyped_storage().resize_(64).fill_(2),
    ],
)
def test_a_lazy_copy_shares_memory_until_a_write(write):
    tensor = torch.ones(4)
    copy = tensors.lazy_copy(tensor)
    assert bytes(tensors.readable(tensor.view(torch.uint8)[4:])) == bytes.fromhex("0000803f" * 3)
    assert tensors.address(copy) == tensors.address(tensor)
    write(tensor)
    assert tensors.address(copy) != tensors.address(tensor)
    assert copy.tolist() == [1] * 4


def test_there_is_no_lazy_copy_of_memory_that_numpy_can_write():
    tensor = torch.ones(4)
    array = tensor.numpy()
    assert tensors.lazy_copy(tensor, with_aliases=True) is None
    assert tensors.lazy_copy(torch.from_numpy(array)) is None


@pytest.mark.parametrize("early", [False, True])
def test_a_cuda_graph_is_noticed_however_and_whenever_it_is_captured(early, monkeypatch):
    assert callable(torch.cuda.CUDAGraph.capture_begin)
    kind = type("CUDAGraph", (), {"capture_begin": lambda self, pool: pools.append(pool)})
    monkeypatch.setattr(torch.cuda, "CUDAGraph", kind)
    pools, graph = [], kind() if early else None
    made = tensors.graph_made.__wrapped__()
    assert made.is_set() == early
    (graph or kind()).capture_begin(pool=7)
    assert made.is_set() and pools == [7]
