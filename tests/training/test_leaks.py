"""What a script has let go of is freed, however long it trains."""

import gc
import random
import weakref
from collections import deque
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import paft
from paft.training.data.search import Search
from paft.training.task import SHELF


class Piece:
    def __init__(self, owner=None):
        self.values, self.owner = torch.ones(2), owner


def under_new_keys(holder, number, piece):
    holder.table = getattr(holder, "table", {})
    holder.table[number] = piece
    holder.table.pop(number - 2, None)


def in_a_window(holder, number, piece):
    holder.window = getattr(holder, "window", deque(maxlen=2))
    holder.window.append({number: piece})


def at_the_front(holder, number, piece):
    holder.recent = [{number: piece}, *getattr(holder, "recent", [])[:1]]


def in_a_cycle(holder, number, piece):
    piece.owner = entry = {"piece": piece}
    under_new_keys(holder, number, entry)


def in_a_closure(holder, number, piece):
    under_new_keys(holder, number, lambda: piece)


KEEPS = [under_new_keys, in_a_window, at_the_front, in_a_cycle, in_a_closure]


class Caching(Dataset):
    """It keeps the last two pieces that it has read."""

    def __init__(self, keep):
        self.keep, self.reads, self.alive = keep, 0, weakref.WeakSet()

    def __len__(self):
        return 100

    def __getitem__(self, index):
        self.reads += 1
        self.alive.add(piece := Piece())
        self.keep(self, self.reads, piece)
        return piece.values


def job_of(data):
    model = nn.Linear(2, 2)
    return model, paft.Job(model, torch.optim.SGD(model.parameters()), data)


@pytest.mark.parametrize("keep", KEEPS)
@pytest.mark.parametrize("loader", [False, True])
def test_what_a_dataset_drops_from_its_cache_is_freed(keep, loader):
    dataset = Caching(keep)
    sizes = {"batch_size": 1, "microbatch_size": 1}
    model, job = job_of(DataLoader(dataset) if loader else paft.Batches(dataset, **sizes))
    with job:
        for step in job.steps(12):
            for batch in step:
                model(batch).sum().backward()
        gc.collect()
        assert len(dataset.alive) == 2


def test_an_object_that_a_module_held_at_first_is_freed_once_it_is_dropped():
    model = nn.Linear(2, 2)
    model.cache = Piece()
    cache = weakref.ref(model.cache)
    with paft.Job(model, torch.optim.SGD(model.parameters()), 1) as job:
        for step in job.steps(3):
            for _ in step:
                model(torch.ones(2)).sum().backward()
            model.cache = None
        gc.collect()
        assert cache() is None


def test_the_results_of_a_map_are_freed_after_their_step(monkeypatch):
    made, allocate = [], SHELF.allocate

    def watched(nbytes):
        made.append(weakref.ref(memory := allocate(nbytes)))
        return memory

    monkeypatch.setattr(SHELF, "allocate", watched)
    model, job = job_of(1)
    with job:
        for step in job.steps(4):
            assert not any(each() is not None for each in made[:-4])
            job.map(lambda item: torch.full([1 << 18], item), range(2))
            for _ in step:
                model(torch.ones(2)).sum().backward()
    assert len(made) == 16


def test_the_generators_of_dropped_pieces_are_no_longer_seeded():
    holder = SimpleNamespace(own=random.Random())
    search = Search([holder])
    for number in range(9):
        under_new_keys(holder, number, SimpleNamespace(generator=random.Random()))
        search.refresh()
    assert set(search.found) == {(0, "own"), *((0, "table", at, "generator") for at in (7, 8))}
