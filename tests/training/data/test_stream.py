"""Streams in one process: their order, their positions, and those that do not restore."""

import random

import datasets
import pytest
import torch
from torch.utils.data import DistributedSampler, IterableDataset
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader

import paft
from tests import jobs
from tests.training import loops
from tests.training.data.test_loader import counted


class Numbers:
    reads = 0

    def __init__(self, numbers):
        self.numbers, self.at = numbers, 0

    def __iter__(self):
        while self.at < len(self.numbers):
            self.at, Numbers.reads = self.at + 1, Numbers.reads + 1
            yield self.numbers[self.at - 1]

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def run(open_shard, steps, shards=2, microbatches=3, **options):
    (model, optimizer), seen = loops.network(), []
    data = paft.Stream(open_shard, shards=shards, microbatches=microbatches)
    with paft.Job(model, optimizer, data, **options) as job:
        for step in job.steps(steps):
            seen += counted(step, model, lambda b: b.tolist() if torch.is_tensor(b) else b)
    return seen


def rows(index, shards, count=60):
    table = datasets.Dataset.from_dict({"n": list(range(index, count, shards))})
    return table.to_iterable_dataset(num_shards=2)


def numbers(batch):
    return [row["n"] for row in batch]


def test_steps_take_from_the_shards_in_turn_and_a_shard_that_ends_starts_again():
    seen = run(lambda index, _: Numbers(["ab", "xyz"][index]), 3)
    assert "".join(seen) == "axbyazbxa"


def test_a_resume_does_not_read_from_the_start(tmp_path):
    def open_shard(index, shards):
        return Numbers(range(index, 10_000, shards))

    run(open_shard, 100, checkpoint_dir=tmp_path)
    Numbers.reads = 0
    assert run(open_shard, 102, checkpoint_dir=tmp_path) == list(range(300, 306))
    assert Numbers.reads < 40


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.slow
def test_shuffled_gives_each_sample_once_an_epoch_and_resumes_anywhere(tmp_path, workers):
    def open_shard(index, shards):
        shuffled = paft.Shuffled(rows(index, shards), buffer_size=8)
        return StatefulDataLoader(shuffled, batch_size=5, num_workers=workers, collate_fn=numbers)

    whole = run(open_shard, 8, shards=1)
    epochs = [[n for batch in part for n in batch] for part in (whole[:12], whole[12:])]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(60))
    assert list(range(60)) != epochs[0] != epochs[1]
    parts = [run(open_shard, n, shards=1, checkpoint_dir=tmp_path) for n in (1, 4, 6, 8)]
    assert [batch for part in parts for batch in part] == whole


class Jitter(IterableDataset, Numbers):
    def __iter__(self):
        return (number + random.random() for number in Numbers.__iter__(self))


class Forgetful(Numbers):
    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize(
    "faulty",
    [
        lambda: StatefulDataLoader(Jitter(range(50)), num_workers=1),
        lambda: Forgetful(range(50)),
        lambda: Numbers(random.SystemRandom().sample(range(10**6), 50)),
    ],
    ids=["random workers", "no restore", "an unseeded order"],
)
@pytest.mark.slow
def test_a_shard_that_does_not_restore_is_named_before_the_first_step(faulty):
    with pytest.raises(paft.JobError, match=r"shard 1 of the stream .* paft\.Shuffled"):
        run(lambda index, _: faulty() if index else Numbers(range(50)), 0)


def test_so_is_one_whose_data_has_changed_by_the_resume(tmp_path):
    run(lambda *_: Numbers(range(50)), 5, checkpoint_dir=tmp_path)
    with pytest.raises(paft.JobError, match="shard 1 of the stream gives other batches"):
        run(lambda index, _: Numbers(range(index, 50)), 9, checkpoint_dir=tmp_path)
    with pytest.raises(paft.JobError, match="shards=2; now shards=3"):
        run(lambda *_: Numbers(range(50)), 9, shards=3, checkpoint_dir=tmp_path)


def test_and_one_that_is_empty_or_has_no_state():
    with pytest.raises(paft.JobError, match="shard 1 of the stream has no batch"):
        run(lambda index, _: Numbers(range(1 - index)), 1)
    with pytest.raises(paft.JobError, match="shard 0 of the stream is a list, which has no state"):
        run(lambda *_: [1, 2], 1)


SHRINKS = """
import torch, paft
from tests.notes import Notes
from tests.training.data.test_stream import Numbers, counted

model, note = torch.nn.Linear(4, 1), Notes(".")
data = paft.Stream(lambda index, n: Numbers(range(index, 999, n)), shards=4, microbatches=6)
with paft.Job(model, torch.optim.SGD(model.parameters()), data, on_failure="shrink") as job:
    for step in job.steps(12):
        taken = counted(step, model, int)
        note("taken", numbers=taken, step=step.number, size=step.size)
"""


@pytest.mark.slow
def test_a_step_that_shrinks_leaves_its_batches_to_the_next(tmp_path):
    (script := tmp_path / "train.py").write_text(SHRINKS)
    flags, kills = ["--preload", __name__], ["kill:replica=1,step=3", "kill:replica=0,step=8"]
    notes = jobs.run(tmp_path, script=script, replicas=3, inject=kills, flags=flags).records(
        "taken"
    )
    sizes = {each["step"]: each["size"] for each in notes}
    assert min(sizes.values()) < 6
    assert sorted(n for each in notes for n in each["numbers"]) == list(range(sum(sizes.values())))


def test_a_loader_with_a_seeded_generator_shuffles_each_epoch_anew(tmp_path):
    def open_shard(*_):
        generator = torch.Generator().manual_seed(1)
        return StatefulDataLoader(range(12), batch_size=4, shuffle=True, generator=generator)

    whole = run(open_shard, 9, shards=1, microbatches=1)
    assert len({str(whole[at : at + 3]) for at in (0, 3, 6)}) == 3
    parts = [run(open_shard, n, shards=1, microbatches=1, checkpoint_dir=tmp_path) for n in (4, 9)]
    assert parts[0] + parts[1] == whole


class Counting:
    """It shuffles by the number of its own passes, and has no set_epoch."""

    def __init__(self, *, rolls_on=False, counts_first=False, stores_count=True):
        self.rolls_on, self.counts_first, self.stores_count = rolls_on, counts_first, stores_count
        self.passes = self.at = 0

    def __iter__(self):
        if self.rolls_on and self.at == 8:
            self.passes, self.at = self.passes + 1, 0
        if self.counts_first and not self.at:
            self.passes += 1
        for number in random.Random(self.passes).sample(range(8), 8)[self.at :]:
            self.at += 1
            yield number + random.random() / 2
        if not self.rolls_on:
            self.passes, self.at = self.passes + (0 if self.counts_first else 1), 0

    def state_dict(self):
        return {"at": self.at} | ({"passes": self.passes} if self.stores_count else {})

    def load_state_dict(self, state):
        vars(self).update(state)


class Reshuffling(IterableDataset):
    def __init__(self):
        self.own = random.Random(0)

    def __iter__(self):
        return iter(self.own.sample(range(8), 8))


@pytest.mark.parametrize(
    "make",
    [
        Counting,
        lambda: Counting(rolls_on=True),
        lambda: Counting(counts_first=True),
        lambda: Counting(stores_count=False),
        lambda: nodes.Loader(nodes.SamplerWrapper(DistributedSampler(range(8), 1, 0))),
        lambda: StatefulDataLoader(Reshuffling(), batch_size=None),
    ],
    ids=["at the end", "rolls on", "at the start", "not in its state", "nodes", "a generator"],
)
@pytest.mark.slow
def test_a_loader_that_counts_its_own_epochs_has_their_orders_across_resumes(tmp_path, make):
    def read(steps, **options):
        return run(lambda *_: make(), steps, shards=1, microbatches=2, **options)

    whole, alone = read(16), make()
    assert list(map(int, whole)) == [int(number) for _ in range(4) for number in alone]
    assert len({str(list(map(int, whole[at : at + 8]))) for at in range(0, 32, 8)}) == 4
    parts = [read(steps, checkpoint_dir=tmp_path) for steps in (3, 8, 9, 16)]
    assert [batch for part in parts for batch in part] == whole


class Stateless(IterableDataset):
    def __iter__(self):
        return iter(range(20))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.slow
def test_a_loader_that_restores_by_reading_past_resumes_again_and_again(tmp_path, workers):
    def open_shard(*_):
        return StatefulDataLoader(Stateless(), batch_size=None, num_workers=workers)

    parts = [run(open_shard, n, shards=1, checkpoint_dir=tmp_path) for n in (2, 5, 9)]
    assert [batch for part in parts for batch in part] == [*range(20), *range(7)]


def test_generators_that_a_state_leaves_out_give_each_batch_its_own_numbers(tmp_path):
    def read(steps, seed=1, **options):
        shared = random.Random(seed)

        def open_shard(*_):
            own = random.Random(2)
            noise = lambda _: (own.random(), shared.random())  # noqa: E731
            return StatefulDataLoader(range(7), shuffle=True, collate_fn=noise)

        return run(open_shard, steps, **options)

    whole = read(6)
    assert len({number for batch in whole for number in batch}) == 36
    assert read(2, checkpoint_dir=tmp_path) + read(6, checkpoint_dir=tmp_path) == whole
    assert read(1, seed=3) != whole[:3]
