"""Rollbacks that a script asks for."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import paft
from paft import checkpoint
from paft.training.data.seeding import shuffled
from tests import jobs
from tests.batches import counted
from tests.training import train

# As after a spike: only step 9's own data makes it ask.
ASK = "if step.number == 9 and {} and step._loop.microbatches[0] == 96: job.roll_back(7, skip=3)"
STORED = {"checkpoints": True, "job": {"exact": True, "checkpoint_every": 3}}


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calm")
    train.main(folder=str(folder), hooks={"body": ASK.format(True)}, **STORED)
    return jobs.Run(folder, 0, "")


def test_the_job_goes_back_to_a_kept_state_and_its_data_goes_on_later(calm):
    steps = [(record["step"], record["samples"][0]) for record in calm.records("step")]
    offsets = [*range(9), *range(9, 15)]
    numbers = [*range(1, 10), *range(7, 13)]
    assert steps == [(n, shuffled(24 * at, 100, 0)) for n, at in zip(numbers, offsets, strict=True)]
    assert calm.records("end")[0]["steps"] == 12


@pytest.mark.parametrize("who", ["True", "replica == 2"])
@pytest.mark.slow
def test_kills_before_and_after_change_no_bit(tmp_path, calm, who):
    later = """skipped = step.number in (7, 8) and step._loop.microbatches[0] > 96
if skipped and once(f'{step.number}-{replica}'):
    if step.number == 7 or replica == 0: os.kill(os.getpid(), 9)
"""
    hooks = {"body": later + ASK.format(who)}
    faults = ["kill:replica=0,step=4,phase=backward", "kill:replica=all,step=8"]
    flags = ["--min-replicas", "3"]
    run = jobs.run(tmp_path, replicas=3, flags=flags, inject=faults, hooks=hooks, **STORED)
    assert run.hash == calm.hash
    assert [began.skipped for began in run.rollbacks if began.reason == "asked"] == [3]
    assert len(run.rollbacks) >= 3


@pytest.mark.slow
def test_the_decision_survives_a_relaunch(tmp_path, calm):
    crash = "\nif step.number == 7 and step._loop.microbatches[0] > 96: raise KeyError"
    with pytest.raises(KeyError):
        train.main(folder=str(tmp_path), hooks={"body": ASK.format(True) + crash}, **STORED)
    assert jobs.run(tmp_path, replicas=2, **STORED).hash == calm.hash


@pytest.mark.slow
def test_a_call_that_has_returned_survives_its_caller(tmp_path, calm):
    hooks = {"body": ASK.format("replica == 1") + "; os.kill(os.getpid(), 9)"}
    run = jobs.run(tmp_path, replicas=2, flags=["--min-replicas", "2"], hooks=hooks, **STORED)
    assert run.hash == calm.hash


def test_a_call_that_has_returned_survives_the_whole_job(tmp_path, calm):
    hooks = {"body": ASK.format(True) + "; raise KeyError"}
    with pytest.raises(KeyError):
        train.main(folder=str(tmp_path), hooks=hooks, **STORED)
    for _ in range(2):  # the second finds it done
        assert train.main(folder=str(tmp_path), **STORED) == calm.hash


@pytest.mark.slow
def test_the_search_for_a_kept_state_waits_for_storage(tmp_path, calm):
    away = """
if step.number == 9 and once('away'):
    from paft.checkpoint.errors import StorageError
    from paft.checkpoint.store import lineage
    def fail(storage, lineage=lineage, survey=lineage.survey, error=StorageError('it is away')):
        lineage.survey = survey
        raise error
    lineage.survey = fail
"""
    hooks = {"body": ASK.format(True) + away}
    run = jobs.run(tmp_path, replicas=1, hooks=hooks, **STORED)
    assert run.hash == calm.hash
    assert "the rollback waits for storage: it is away" in run.output
    assert not run.losses  # as there would be if only the snapshots had been seen


@pytest.mark.slow
def test_without_storage_a_job_starts_again_and_replays_up_to_the_step(tmp_path, calm):
    hooks = {"body": ASK.format(True)}
    run = jobs.run(tmp_path, replicas=2, hooks=hooks, job={"exact": True, "snapshot_every": 3})
    assert run.hash == calm.hash
    hooks = {"body": ASK.format(True).replace("(7,", "(6,")}
    again = jobs.run(
        tmp_path / "again", replicas=2, hooks=hooks, job={"exact": True, "snapshot_every": 0}
    )
    assert again.hash == calm.hash
    assert [began.source for began in again.rollbacks] == ["scratch"]


def test_a_step_that_is_not_kept_gets_a_list_of_those_that_are(tmp_path):
    hooks = {"body": "if step.number == 11: job.roll_back(3)"}
    job = {"checkpoint_every": 2}
    with pytest.raises(paft.JobError, match="before step 3 is kept; the kept steps are 6, 8, 10"):
        train.main(folder=str(tmp_path), hooks=hooks, checkpoints=True, job=job)
    assert checkpoint.load(tmp_path / "checkpoints")["counts"]["steps"] == 11
    train.main(folder=str(tmp_path), checkpoints=True, job=job)
    assert [each["step"] for each in jobs.Run(tmp_path, 0, "").records("step")] == [*range(1, 13)]


@pytest.mark.slow
def test_the_same_rollback_again_and_again_stops_the_job(tmp_path):
    hooks = {"body": "if step.number == 5: job.roll_back(3)"}
    run = jobs.run(tmp_path, replicas=2, hooks=hooks, code=1, **STORED)
    assert "has gone back to step 3 with skip=0 2 times" in run.output
    assert len(run.rollbacks) == 2
    assert not run.losses


@pytest.mark.parametrize(
    ("call", "error"),
    [
        ("5", "cannot go from step 1 on to 5"),
        ("-1", "step must be"),
        ("0, skip=-1", "skip must be"),
    ],
)
def test_bad_numbers_are_refused_at_the_call(tmp_path, call, error):
    with pytest.raises(ValueError, match=error):
        train.main(folder=str(tmp_path), hooks={"body": f"job.roll_back({call})"})


def shard(index, shards):
    return StatefulDataLoader(range(index, 14, shards))


@pytest.mark.parametrize(
    "make", [partial(paft.Stream, shard, shards=2, microbatches=2), partial(DataLoader, range(14))]
)
def test_streams_and_loaders_skip_across_their_epochs(tmp_path, make):
    model, data, seen = nn.Linear(1, 1), make(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    more = {"microbatches": 2} if isinstance(data, DataLoader) else {}
    with paft.Job(
        model, optimizer, data, checkpoint_dir=tmp_path, checkpoint_every=2, **more
    ) as job:
        for step in job.steps(5):
            for value in counted(step, seen):
                model(value.float()).sum().backward()
            optimizer.step()
            if len(seen) == 8:
                job.roll_back(3, skip=16)
    assert list(map(int, seen)) == [*range(8), *(n % 14 for n in range(36, 42))]
