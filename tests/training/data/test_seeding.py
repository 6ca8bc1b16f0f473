import pytest

from paft.training.data.seeding import derive, shuffled


@pytest.mark.parametrize("length", [1, 2, 3, 16, 17, 1000])
def test_every_epoch_is_a_permutation(length):
    for start in (0, length, 7 * length):
        epoch = [shuffled(start + offset, length, seed=-3) for offset in range(length)]
        assert sorted(epoch) == list(range(length))


def test_order_and_seeds_are_those_that_stored_checkpoints_rely_on():
    assert [shuffled(offset, 10, 0) for offset in range(12)] == [4, 2, 1, 6, 9, 8, 5, 0, 3, 7, 0, 5]
    assert shuffled(12345, 10**12, 7) == 942989277912
    assert derive(7, "microbatch", 3, 1, 0) == 4490371610162385884
