"""Generators in a dataset's caches, which come and go as it loads."""

import random
import weakref
from collections import OrderedDict, deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import Dataset

import paft
from paft.training.data.generators import Generators
from paft.training.data.search import Search


class Shard:
    def __init__(self, number):
        self.generator = random.Random(number)

    def __getitem__(self, index):
        return self.generator.random()


class PlainShard:
    def __init__(self, number):
        self.noise = SimpleNamespace(generator=random.Random(number))


class Sharded(Dataset):
    """Its samples are random, and come from the last few shards that it has opened."""

    def __init__(self, cache, room, kind=Shard, key=int):
        self.cache, self.room, self.kind, self.key = cache, room, kind, key
        self.alive = weakref.WeakSet()

    def __len__(self):
        return 150

    def __getitem__(self, index):
        shard = self.cache.pop(self.key(index), None) or self.kind(index)
        self.alive.add(shard)
        self.cache[self.key(index)] = shard
        if len(self.cache) > self.room:
            del self.cache[next(iter(self.cache))]
        return shard[0] if self.kind is Shard else shard.noise.generator.random()


@pytest.mark.parametrize("room", [1, 3, 70])
@pytest.mark.parametrize(
    ("cache", "kind", "key"),
    [(dict, Shard, int), (OrderedDict, PlainShard, np.int64), (dict, Shard, lambda n: ("a", n))],
)
def test_a_cached_shard_draws_the_same_whatever_the_process_has_loaded(room, cache, kind, key):
    def loader():
        generators = Generators(dataset := Sharded(cache(), room, kind, key))
        return lambda seed, *at: generators.load(seed, lambda: [dataset[i] for i in at]), dataset

    (load, dataset), chance = loader(), random.Random(0)
    batches = [[chance.randrange(min(2 * room, 150)) for _ in range(2)] for _ in range(200)]
    for seed, indices in enumerate(batches):
        assert load(seed, *indices) == loader()[0](seed, *indices)
    assert len(dataset.alive) == room


class FirstOut(Sharded):
    def __getitem__(self, index):
        if index not in self.cache:
            self.cache[index] = Shard(index)
        if len(self.cache) > self.room:
            del self.cache[next(iter(self.cache))]
        return self.cache[index][0]


def test_a_batch_is_loaded_until_a_first_in_first_out_cache_holds_all_its_shards():
    def draws(*batches):
        generators = Generators(dataset := FirstOut({}, 4))
        return [generators.load(0, lambda: [dataset[i] for i in at]) for at in batches]  # noqa: B023

    assert draws([0, 1, 2, 3], [0, 1, 2, 4])[1] == draws([0, 1, 2, 4])[0]


class Listed(Sharded):
    def __getitem__(self, index):
        self.cache.append(shard := Shard(index))
        return torch.tensor([shard[0], 0.0])


@pytest.mark.parametrize("cache", [list, lambda: deque(maxlen=2)])
def test_exactness_is_refused_for_generators_whose_places_depend_on_the_process(cache):
    def train(exact):
        model = nn.Linear(2, 2)
        data = paft.Batches(Listed(cache(), 0), batch_size=1, microbatch_size=1)
        with paft.Job(model, torch.optim.SGD(model.parameters()), data, exact=exact) as job:
            for step in job.steps(3):
                for batch in step:
                    model(batch).sum().backward()
        return step.number

    assert train(exact=False) == 3
    with pytest.raises(paft.JobError, match="a list or deque that grows or shifts"):
        train(exact=True)


def test_one_generator_is_found_among_many_records():
    rows = [SimpleNamespace(text="a", ids=[1]) for _ in range(100)]
    rows[70].noise = SimpleNamespace(generator=random.Random())
    assert list(Search([rows]).found) == [(0, 70, "noise", "generator")]


def test_a_long_cache_that_was_filled_before_the_job_lets_its_shards_go():
    dataset = Sharded({}, 70)
    assert len({dataset[index] for index in range(70)}) == 70
    generators = Generators(dataset)
    for index in range(70, 150):
        generators.load(0, lambda: dataset[index])  # noqa: B023
    assert len(dataset.alive) == 70


def test_an_object_that_has_left_one_of_its_two_places_is_still_watched():
    shared = SimpleNamespace(inner=SimpleNamespace())
    holder = SimpleNamespace(first=shared, second=[shared])
    search = Search([holder])
    del holder.first
    search.refresh()
    shared.inner.generator = random.Random()
    search.refresh()
    assert search.found == {(0, "second", 0, "inner", "generator"): shared.inner.generator}
