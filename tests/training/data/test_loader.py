"""A DataLoader as the data, in one process."""

import os
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import paft
from tests.training import loops


def counted(step, model, describe):
    """This replica's batches of the step, without those that were only replayed."""
    seen = {}
    for batch in step:
        seen[name := f"{os.getpid()} {len(seen)}"] = describe(batch)
        step.record(**{name: 1})
        model(torch.ones(4)).sum().backward()
    return [batch for name, batch in seen.items() if name in step.metrics]


def run(loader, *, microbatches=2, checkpoints=None, **until):
    model, optimizer = loops.network()
    seen = []
    with paft.Job(
        model, optimizer, loader, microbatches=microbatches, checkpoint_dir=checkpoints
    ) as job:
        for step in job.steps(**until):
            batches = counted(step, model, lambda batch: torch.as_tensor(batch).tolist())
            seen.append((step.epoch, step.ends_epoch, step.size, batches))
    return seen


def test_an_epoch_ends_in_a_short_step_and_a_short_batch():
    first, short = (False, 4, [[0, 1], [2, 3]]), (True, 1, [[4]])
    seen = run(DataLoader(range(5), batch_size=2), epochs=2)
    assert seen == [(0, *first), (0, *short), (1, *first), (1, *short)]
    assert run(DataLoader(range(5), batch_size=2), n=3, epochs=2) == seen[:3]


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(range(23), batch_size=3, shuffle=True),
        lambda: DataLoader(range(23), batch_size=3, shuffle=True, generator=torch.Generator()),
        lambda: DataLoader(range(23), batch_size=3, sampler=DistributedSampler(range(23), 1, 0)),
        lambda: DataLoader(range(23), batch_sampler=loops.Buckets(23)),
        lambda: DataLoader([[n] for n in range(23)], batch_size=None, shuffle=True),
    ],
)
@pytest.mark.slow
def test_each_epoch_has_every_sample_in_an_order_of_its_own_across_resumes(tmp_path, make):
    whole = run(make(), epochs=3)
    orders = [
        [n for e, _, _, bs in whole if e == epoch for b in bs for n in b] for epoch in range(3)
    ]
    assert [sorted(order) for order in orders] == [list(range(23))] * 3
    assert len(set(map(tuple, orders))) == 3
    parts = [run(make(), checkpoints=tmp_path, n=n, epochs=3) for n in (2, len(whole) - 2, 99, 99)]
    assert [step for part in parts for step in part] == whole


def test_a_resume_with_another_order_is_refused(tmp_path):
    run(DataLoader(range(23), batch_sampler=loops.Buckets(23)), checkpoints=tmp_path, n=5)
    other = loops.Buckets(23)
    other.random.seed(6)
    with pytest.raises(paft.JobError, match="Buckets gives another order for epoch 1"):
        run(DataLoader(range(23), batch_sampler=other), checkpoints=tmp_path, n=9)


def test_a_resume_at_another_batch_size_goes_on_from_the_same_sample(tmp_path):
    def samples(size, microbatches=2, **options):
        loader = DataLoader(range(23), batch_size=size, shuffle=True)
        steps = run(loader, microbatches=microbatches, epochs=2, **options)
        return [[n for batch in batches for n in batch] for *_, batches in steps]

    whole = samples(4, 1)
    sizes = (4, 1), (2, 2), (3, 3), (3, 4), (5, 99)
    parts = [step for size, n in sizes for step in samples(size, checkpoints=tmp_path, n=n)]
    assert [n for step in parts for n in step] == [n for step in whole for n in step]
    assert list(map(len, parts[:4])) == [8, 4, 6, 5]


def test_and_its_steps_keep_their_samples_unless_microbatches_is_given(tmp_path):
    def sizes(size, n, microbatches=None):
        loader = DataLoader(range(99), batch_size=size)
        return [s[2] for s in run(loader, microbatches=microbatches, checkpoints=tmp_path, n=n)]

    assert sizes(4, 1) == [4]
    with pytest.warns(UserWarning, match="goes on with 2 microbatches a step"):
        assert sizes(2, 2) == [4]
    with pytest.warns(UserWarning, match="the global batch changes"):
        assert sizes(3, 4) == [1, 3]


def test_but_not_if_the_order_depends_on_the_size(tmp_path):
    def strided(size):
        return DataLoader(range(12), batch_sampler=[range(n, 12, 12 // size) for n in range(3)])

    run(strided(4), microbatches=1, checkpoints=tmp_path, n=1)
    with pytest.raises(paft.JobError, match="in batches of 2 than in batches of 4"):
        run(strided(2), microbatches=1, checkpoints=tmp_path, n=2)


class Endless(IterableDataset):
    def __iter__(self):
        return iter(int, 1)


def test_what_it_cannot_use_is_named():
    with pytest.raises(TypeError, match=r"Endless.*paft\.Stream"):
        run(DataLoader(Endless()), n=1)
    with pytest.raises(ValueError, match="DistributedSampler shares the data among 2"):
        run(DataLoader(range(8), sampler=DistributedSampler(range(8), 2, 0)), n=1)
    with pytest.raises(ValueError, match="gives no batch"):
        run(DataLoader(range(1), batch_size=2, drop_last=True), n=1)
    with pytest.raises(TypeError, match="microbatches= goes with a DataLoader"):
        run(2, n=1)
    with pytest.raises(TypeError, match="only a job whose data is a DataLoader has epochs"):
        run(2, microbatches=None, epochs=1)


class Jittered:
    """Its random numbers come from generators of its own."""

    def __init__(self):
        self.draws = {"python": random.Random(1), "legacy": np.random.RandomState(1)}
        self.numpy, self.torch = np.random.default_rng(), torch.Generator()

    def __len__(self):
        return 12

    def __getitem__(self, index):
        own = [self.numpy.random(), torch.rand((), generator=self.torch).item()]
        return torch.tensor(own + [each.random() for each in self.draws.values()])


def test_generators_that_the_dataset_and_the_collator_hold_are_seeded_by_batch(tmp_path):
    def make(**options):
        rng = np.random.default_rng(3)
        return DataLoader(Jittered(), collate_fn=lambda rows: rows[0] + rng.random(), **options)

    whole = run(make(), n=4)
    assert len({number for *_, batches in whole for batch in batches for number in batch}) == 32
    first = run(make(), checkpoints=tmp_path, n=2)
    assert first + run(make(num_workers=1), checkpoints=tmp_path, n=4) == whole


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(range(23), batch_size=3, shuffle=True, generator=torch.Generator()),
        lambda: DataLoader(range(23), batch_sampler=loops.Buckets(23)),
    ],
)
def test_a_second_job_finds_the_loader_the_same_whether_the_first_ran_or_resumed(tmp_path, make):
    ran, resumed = make(), make()
    assert run(ran, checkpoints=tmp_path, epochs=2)
    assert not run(resumed, checkpoints=tmp_path, epochs=2)
    assert run(ran, epochs=1) == run(resumed, epochs=1)


def test_a_step_that_is_kept_still_knows_its_epoch():
    model, optimizer = loops.network()
    with paft.Job(model, optimizer, DataLoader(range(4)), microbatches=2) as job:
        steps = []
        for step in job.steps(epochs=3):
            steps.append(step)
            counted(step, model, int)
    assert [(s.epoch, s.ends_epoch) for s in steps] == [(n // 2, n % 2 == 1) for n in range(6)]
