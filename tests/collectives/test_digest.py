import torch

from paft.collectives.digest import digest, row_sums
from tests.collectives.members import run


def flips(data, places):
    for place in places:
        for bit in range(8):
            data[place] ^= 1 << bit
            yield
            data[place] ^= 1 << bit


def test_every_flipped_bit_gives_another_digest():
    tensors = [torch.zeros(3), torch.zeros(3, dtype=torch.bfloat16)]
    seen = [digest(tensors)]
    for data in (tensor.view(torch.uint8) for tensor in tensors):
        seen += [digest(tensors) for _ in flips(data, range(len(data)))]
    assert len(set(seen)) == 1 + 8 * 18
    assert all(0 <= value < 2**63 for value in seen)


def test_a_digest_follows_values_and_not_strides():
    tensor = torch.arange(12.0).view(3, 4).t().requires_grad_()
    assert digest([tensor]) == digest([tensor.contiguous()]) != digest([tensor.t()])
    assert digest([torch.tensor(True), torch.empty(0)]) != digest([torch.tensor(False)])


def test_a_digest_leaves_the_storage_resizable():
    tensor = torch.ones(4)
    digest([tensor])
    assert tensor.untyped_storage().resizable()


def test_the_arithmetic_for_gpus_sees_every_flipped_bit_at_any_alignment():
    def body(_):
        data = torch.randint(256, (20_003,), dtype=torch.uint8)[1:]
        seen = [row_sums(data)]
        seen += [row_sums(data) for _ in flips(data, [0, 3, 4, 7, 16_383, 16_384, 20_001])]
        return len({tuple(sums.tolist()) for sums in seen})

    assert run(1, body) == [1 + 8 * 7]
