"""`job.evaluate` and `job.once` in one process."""

import pytest
import torch
from torch.utils.data import ConcatDataset, Subset

import paft
from tests.training import loops


@pytest.fixture
def job():
    model, optimizer = loops.network()
    with paft.Job(model, optimizer, 1) as made:
        made.model = model
        yield made


def mean(job, count, size, weight=None):
    evaluation = job.evaluate(range(count), microbatch_size=size)
    for batch in evaluation:
        evaluation.record(mean=batch.double().mean(), drawn=torch.rand(()))
        if weight is not None:
            evaluation.weight(weight)
    return evaluation.metrics


def test_a_short_last_batch_counts_by_its_samples_before_in_and_after_the_loop(job):
    found = [mean(job, 7, 3)]
    for step in job.steps(1):
        for _ in step:
            job.model(torch.ones(4)).sum().backward()
        found.append(mean(job, 7, 3))
    found.append(mean(job, 7, 3))
    assert found == [{"mean": 3.0, "drawn": found[0]["drawn"]}] * 3
    assert mean(job, 7, 3, weight=1)["mean"] == pytest.approx((1 + 4 + 6) / 3)
    assert mean(job, 3001, 1)["mean"] == 1500


@pytest.mark.parametrize("empty", [[], range(0), Subset(range(5), [])])
def test_a_dataset_may_have_an_empty_part(job, empty):
    evaluation = job.evaluate(ConcatDataset([range(3), empty]), microbatch_size=3)
    assert [batch.tolist() for batch in evaluation] == [[0, 1, 2]]


def test_neither_leaves_a_trace_in_the_random_numbers(job):
    for step in job.steps(1):
        for _ in step:
            job.model(torch.ones(4)).sum().backward()
        before = torch.get_rng_state()
        mean(job, 7, 3)
        assert job.once(lambda: {"drawn": torch.rand(2)})["drawn"].shape == (2,)
        assert torch.equal(torch.get_rng_state(), before)


def test_mistakes_are_named(job):
    evaluation = job.evaluate(range(4), microbatch_size=2)
    with pytest.raises(paft.JobError, match="known only once its loop"):
        assert evaluation.metrics
    with pytest.raises(paft.JobError, match="inside `for batch in evaluation:`"):
        evaluation.record(loss=1)
    with pytest.raises(TypeError, match="not a DataLoader"):
        job.evaluate(torch.utils.data.DataLoader(range(4)), microbatch_size=2)
    with pytest.raises(ValueError, match="empty"):
        job.evaluate([], microbatch_size=2)
    for step in job.steps(1):
        for _ in step:
            with pytest.raises(paft.JobError, match="outside the inner loop"):
                job.once(print)
            job.model(torch.ones(4)).sum().backward()


def test_a_plateau_scheduler_that_is_left_out_of_the_state_is_refused():
    model, optimizer = loops.network()
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
    with pytest.raises(ValueError, match="scheduler that is not in `state`"):
        paft.Job(model, optimizer, 1)
    paft.Job(model, optimizer, 1, state={"plateau": plateau})


def test_once_gives_back_empty_tensors_and_names_a_result_that_cannot_travel():
    model, optimizer = loops.network()
    data = paft.Batches(loops.table(4), batch_size=4, microbatch_size=4)
    with paft.Job(model, optimizer, data) as job:
        for step in job.steps(1):
            loops.fit(step, model, optimizer)
            assert job.once(lambda: torch.empty(0, 3, dtype=torch.int64)).shape == (0, 3)
            with pytest.raises(TypeError, match=r"job\.once\(\) .* not this object"):
                job.once(object)
