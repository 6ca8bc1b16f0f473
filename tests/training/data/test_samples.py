"""The quick ways to load give what seeding every sample gave in the first release."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset, default_collate

from paft.training.data import order, seeding
from paft.training.data.samples import Samples

TABLE = TensorDataset(torch.randn(40, 3), torch.arange(40))


class Drawing:
    def __init__(self, draw, first=0):
        self.draw, self.first = draw, first

    def __getitem__(self, index):
        return float(self.draw()) if index >= self.first else 0.0


def hub():
    import datasets

    return datasets.Dataset.from_dict({"a": [[n, 1] for n in range(40)], "b": [0.5, 1] * 20})


DATASETS = {
    "tensors": lambda: TABLE,
    "a subset": lambda: Subset(TABLE, torch.arange(40).flip(0)),
    "several": lambda: ConcatDataset([TABLE, TABLE]),
    "channels last": lambda: TensorDataset(torch.randn(40, 4, 4, 3).permute(0, 3, 1, 2)),
    "datasets": hub,
    "a transform": lambda: hub().with_transform(lambda _: {"a": [random.random()]}),
    "torch": lambda: Drawing(lambda: torch.rand(())),
    "torch's seed": lambda: Drawing(lambda: torch.initial_seed() % 1000),
    "python": lambda: Drawing(random.random),
    "python, late": lambda: Drawing(random.random, first=21),
    "numpy, late": lambda: Drawing(np.random.standard_normal, first=21),
}


@pytest.mark.parametrize("make", DATASETS.values(), ids=DATASETS)
def test_each_sample_is_as_under_its_own_seed(make):
    dataset = make()
    samples = Samples(dataset, default_collate, 5)
    for start in range(0, 40, 8):
        offsets, items = range(start, start + 8), []
        for offset in offsets:
            seeding.seed_host(seeding.derive(5, "sample", offset))
            items.append(dataset[offset])
        found, expected = samples.load(offsets, offsets), default_collate(items)
        torch.testing.assert_close(found, expected, rtol=0, atol=0, check_stride=True)
        assert type(found) is type(expected)


@pytest.mark.parametrize("length", [1, 17, 4096, 5000, 10**6, 2**32, 2**40])
def test_the_order_is_the_same_by_blocks(length):
    for start in 0, 4090, 3 * length - min(length, 20):
        offsets = range(start, start + 50)
        assert order.indices(offsets, length, -3) == [
            seeding.shuffled(offset, length, -3) for offset in offsets
        ]
