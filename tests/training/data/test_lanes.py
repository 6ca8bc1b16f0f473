"""Who reads which shard of a stream, how often, and how many are open."""

import random
import weakref
from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from torch.utils.data import DistributedSampler
from torchdata import nodes

import paft
from paft.training.data import parcels
from tests import jobs
from tests.training.data.members import Members, resumes_anywhere
from tests.training.data.test_stream import Counting, Numbers


@pytest.mark.parametrize("shards", [1, 5, 6, 8, 41, 3001])
def test_replicas_read_each_row_about_once_and_give_one_replicas_batches_through_losses(shards):
    length = 10 if shards > 99 else 10**6
    data = paft.Stream(
        lambda at, _: Numbers(range(at * length, (at + 1) * length)), shards=shards, microbatches=6
    )
    alone, members, Numbers.reads = Members(data).take(120), Members(data, 3), 0
    seen = members.take(100)
    assert Numbers.reads < 1.1 * len(seen)
    for lost in (0, 1):
        del members.sources[lost]
        seen += members.take(4)
        members.join()
        seen += members.take(6)
    assert seen == alone and len(set(seen)) == len(seen)


def test_thousands_of_shards_keep_few_open_and_a_small_state():
    alive = weakref.WeakSet()

    def open_shard(index, shards):
        alive.add(shard := Numbers([index, -index]))
        return shard

    members = Members(paft.Stream(open_shard, shards=5000, microbatches=8))
    assert members.take(6)[::8] == [0, 8, 0, -8, 16, 24]
    members.take(200)
    assert len(alive) == 16 and len(members.state["shards"]) < 10_000


def test_a_run_that_began_with_all_its_shards_in_turn_keeps_that_order_and_few_open():
    alive = weakref.WeakSet()

    def open_shard(index, shards):
        alive.add(shard := Numbers(range(index, 10_000, shards)))
        return shard

    members = Members(paft.Stream(open_shard, shards=400, microbatches=10), state={})
    assert members.take(90) == list(range(900))
    assert len(alive) == 256


def test_an_epoch_of_many_shards_of_one_length_has_each_row_once():
    data = paft.Stream(lambda at, n: Numbers(range(at, 148, n)), shards=37, microbatches=4)
    seen = Members(data, 2).take(74)
    assert sorted(seen[:148]) == sorted(seen[148:]) == list(range(148))


@pytest.mark.parametrize(("shards", "microbatches"), [(70, 6), (48, 16), (35, 1)])
def test_many_uneven_shards_are_read_equally_often_in_the_long_run(shards, microbatches):
    lengths = [1 + 7 * (index % 16 < 8) for index in range(shards)]  # the worst, for 16 lanes
    data = paft.Stream(
        lambda at, _: Numbers([(at, row) for row in range(lengths[at])]),
        shards=shards,
        microbatches=microbatches,
    )
    passes = Counter(Members(data).take(48 * sum(lengths) // microbatches)).values()
    assert 40 <= min(passes) <= max(passes) <= 56


def test_few_shards_have_equal_turns_and_a_short_one_is_named_once(recwarn):
    def stream(lengths):
        return paft.Stream(
            lambda at, _: Numbers([at] * lengths[at]), shards=len(lengths), microbatches=3
        )

    Members(stream([10, 10, 6])).take(60)
    assert not recwarn
    assert Counter(Members(stream([10, 10, 2])).take(60)) == {0: 60, 1: 60, 2: 60}
    (warning,) = recwarn
    assert "shard 2 of the stream has been read 3 times" in str(warning.message)


def test_uneven_shards_restore_and_empty_ones_are_passed_over():
    def open_shard(index, shards):
        return Numbers([(index, row) for row in range(index % 3)])

    seen = resumes_anywhere(paft.Stream(open_shard, shards=35, microbatches=16), 9)
    assert set(seen) == {(index, row) for index in range(35) for row in range(index % 3)}
    with pytest.raises(paft.JobError, match="has no batch"):
        Members(paft.Stream(lambda *_: Numbers(()), shards=35, microbatches=1)).take(1)


@pytest.mark.parametrize("stores_count", [True, False])
def test_many_loaders_that_count_their_own_epochs_have_another_order_in_each(stores_count):
    data = paft.Stream(lambda *_: Counting(stores_count=stores_count), shards=48, microbatches=16)
    first_lane, alone = resumes_anywhere(data, 52, [27, 48])[::16], Counting()
    for epoch in range(2):
        assert list(map(int, first_lane[24 * epoch :][:8])) == list(map(int, alone))


@pytest.mark.parametrize("prefetches", [False, True])
def test_a_random_map_among_nodes_restores_in_every_epoch(prefetches):
    def open_shard(index, shards):
        rows = nodes.SamplerWrapper(DistributedSampler(range(10), shards, index))
        rows = nodes.Prefetcher(rows, 2) if prefetches else rows
        return nodes.Loader(nodes.Mapper(rows, lambda row: (row, random.random())))

    seen = resumes_anywhere(paft.Stream(open_shard, shards=2, microbatches=2), 15)
    assert Counter(row for row, _ in seen) == dict.fromkeys(range(10), 3)
    assert len({draw for _, draw in seen}) == 30


def test_a_batch_is_handed_over_exactly_or_not_at_all():
    ids = torch.arange(6).view(2, 3)
    batch = parcels.unpack(parcels.pack(transformers.BatchEncoding({"ids": ids, "n": [(1, "a")]})))
    assert type(batch) is transformers.BatchEncoding
    assert torch.equal(batch["ids"], ids) and batch["n"] == [(1, "a")]
    assert parcels.unpack(parcels.pack(np.eye(2))).tolist() == [[1, 0], [0, 1]]
    assert [parcels.pack(each) for each in (ids.T, [range(3)], Numbers(()))] == [None] * 3
    data = paft.Stream(lambda *_: Numbers([range(n) for n in range(99)]), shards=1, microbatches=2)
    assert Members(data, 2).take(5) == [range(n) for n in range(10)]


HANDED_OVER = """
import os, torch, paft
from torch.utils.data import DataLoader
from tests.notes import Notes
from tests.training.data.test_stream import counted, numbers, rows

rank, ranks = (int(os.environ.get(name, n)) for name, n in (("RANK", 0), ("WORLD_SIZE", 1)))
model, note = torch.nn.Linear(4, 1), Notes(".")
if ranks > 1:
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)

def open_shard(index, shards):  # it shares each shard among the ranks, as some libraries do
    part = rows(index * ranks + rank, shards * ranks, 240).shuffle(seed=1, buffer_size=4)
    return DataLoader(part, 2, collate_fn=numbers)

data = paft.Stream(open_shard, shards=5, microbatches=4)
with paft.Job(model, torch.optim.SGD(model.parameters()), data, exact=True) as job:
    for step in job.steps(30):
        note("taken", step=step.number, batches=counted(step, model, list))
"""


@pytest.mark.slow
def test_ranks_that_share_the_shards_themselves_train_on_each_row_once_through_kills(tmp_path):
    (script := tmp_path / "train.py").write_text(HANDED_OVER)
    flags = ["--replica-size", "2", "--preload", "tests.training.data.test_stream"]
    kills = ["kill:replica=0,step=6", "kill:replica=all,step=20"]
    run = jobs.run(tmp_path, script=script, replicas=2, inject=kills, flags=flags)
    taken = {(each["step"], *batch) for each in run.records("taken") for batch in each["batches"]}
    assert run.rollbacks and sorted(n for _, *batch in taken for n in batch) == list(range(240))
