"""Plain loaders over iterables as shards, and the shuffle of `datasets`."""

import random
import threading
from types import SimpleNamespace

import datasets
import pytest
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

import paft
from paft.training.data.copying import copy_of
from tests.training.data.members import Members, resumes_anywhere
from tests.training.data.test_stream import numbers, rows


def stream(make):
    return paft.Stream(lambda *_: make(), shards=1, microbatches=1)


def doubled(batch):
    return {"n": [n for number in batch["n"] for n in (number, -number)]}


def generated(shards):
    yield from ({"n": n} for shard in shards for n in range(shard, 60, 3))


PIPELINES = {
    "rows": lambda: rows(0, 1).shuffle(seed=1, buffer_size=7),
    "tables": lambda: rows(0, 1).shuffle(seed=1, buffer_size=16).with_format("numpy"),
    "a large buffer": lambda: rows(0, 1).shuffle(seed=1),
    "twice": lambda: (
        datasets.IterableDataset.from_generator(generated, gen_kwargs={"shards": [0, 1, 2]})
        .shuffle(seed=1, buffer_size=8)
        .map(doubled, batched=True, batch_size=3)
        .shuffle(seed=2, buffer_size=5)
    ),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_the_shuffle_of_datasets_keeps_its_order_and_restores_from_its_state(name, monkeypatch):
    def make(kind=StatefulDataLoader):
        return kind(PIPELINES[name](), batch_size=11, collate_fn=numbers)

    monkeypatch.delattr("paft.training.data.shard.ShardReader._read_up_to")
    stock = make(DataLoader)
    first = list(stock)
    stock.dataset.set_epoch(1)
    expected = first + list(stock)[:2]
    assert resumes_anywhere(stream(make), len(expected)) == expected


def test_its_restore_reads_only_a_few_buffers_again():
    read = []
    table = datasets.IterableDataset.from_generator(lambda: ({"n": n} for n in range(3000)))
    table = table.map(lambda row: read.append(row) or row)
    data = stream(lambda: DataLoader(table.shuffle(seed=1, buffer_size=16), 100, collate_fn=len))
    (members := Members(data)).take(20)
    read.clear()
    members.sources[0].load_state_dict(members.state)
    members.take(1)
    assert len(read) < 400


def test_shuffled_parquet_files_restore_and_pause_only_at_the_exit(tmp_path, monkeypatch):
    files, calls = [str(tmp_path / f"{n}.parquet") for n in range(3)], []
    for at, file in enumerate(files):
        datasets.Dataset.from_dict({"n": range(at, 60, 3)}).to_parquet(file, batch_size=4)
    table = datasets.IterableDataset.from_parquet(files, cache_dir=str(tmp_path))
    monkeypatch.setattr("datasets.iterable_dataset.time", SimpleNamespace(sleep=calls.append))
    monkeypatch.setattr("paft.compat.datasets._pause_at_exit", lambda: calls.append("at exit"))
    data = stream(lambda: DataLoader(table.shuffle(seed=1, buffer_size=8), 12, collate_fn=numbers))
    assert sorted(n for batch in resumes_anywhere(data, 5) for n in batch) == list(range(60))
    assert set(calls) == {"at exit"}


def test_a_shuffle_with_no_seed_is_refused():
    with pytest.raises(paft.JobError, match=r"shuffle\(seed="):
        Members(stream(lambda: DataLoader(rows(0, 1).shuffle()))).take(1)


class Uneven(IterableDataset):
    """It has no state, and its workers end at different times."""

    def __iter__(self):
        worker = info.id if (info := get_worker_info()) else 0
        return (100 * worker + n + random.random() / 2 for n in range(9 - 6 * worker))


class Placed(Uneven):
    at = 0

    def __iter__(self):
        worker = info.id if (info := get_worker_info()) else 0
        while self.at < 9 - 6 * worker:
            self.at += 1
            yield 100 * worker + self.at - 1 + random.random() / 2
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


@pytest.mark.parametrize("kind, workers", [(Uneven, 0), (Uneven, 2), (Placed, 2)])
@pytest.mark.slow
def test_a_plain_loader_keeps_its_order_and_its_random_numbers_restore(kind, workers):
    def make():
        return DataLoader(kind(), 2, num_workers=workers, collate_fn=list)

    stock = [list(map(int, batch)) for batch in make()]
    seen = resumes_anywhere(stream(make), len(stock) + 1, [1, 4])
    assert [list(map(int, batch)) for batch in seen] == stock + stock[:1]
    assert seen[0] != seen[-1]


def test_one_with_no_state_that_counts_its_passes_has_each_ones_order():
    class Passes(IterableDataset):
        passes = 0

        def __iter__(self):
            yield from random.Random(self.passes).sample(range(8), 8)
            self.passes += 1

    alone = Passes()
    assert resumes_anywhere(stream(Passes), 24, [3, 8, 19]) == [*alone, *alone, *alone]


def test_a_copy_shares_only_what_cannot_be_copied(tmp_path):
    with (tmp_path / "log").open("w") as file:
        given = Uneven()
        given.parts = {"lock": threading.Lock(), "file": file, "place": [0], "owner": given}
        parts = (made := copy_of(given)).parts
    assert parts["lock"] is given.parts["lock"] and parts["file"] is file
    assert parts["place"] is not given.parts["place"] and parts["owner"] is made
