"""A batch size that is a function of the step."""

import pytest
import torch

import paft
from tests import jobs
from tests.training import loops
from tests.training.data.test_loader import counted

SIZES = [2, 2, 4, 6, 6, 2, 8]


def run(batch_size, steps, body=lambda job, step: None, shuffle=True, **options):
    (model, optimizer), seen = loops.network(), []
    data = paft.Batches(range(100), batch_size=batch_size, microbatch_size=2, shuffle=shuffle)
    with paft.Job(model, optimizer, data, **options) as job:
        for step in job.steps(steps):
            seen.append([n for batch in counted(step, model, torch.Tensor.tolist) for n in batch])
            assert step.size == len(seen[-1])
            body(job, step)
    return seen


def listed(step):
    return SIZES[step - 1]


def test_steps_cut_the_usual_order_at_their_own_sizes_across_resumes(tmp_path):
    whole = run(listed, 7)
    assert list(map(len, whole)) == SIZES
    assert [n for step in whole for n in step] == run(30, 1)[0]
    assert [s for n in (2, 5, 7) for s in run(listed, n, checkpoint_dir=tmp_path)] == whole


def test_a_rollback_skips_the_samples_of_the_steps_that_it_names(tmp_path):
    asked = []

    def body(job, step):
        if step.number == 5 and not asked:
            asked.append(job.roll_back(3, skip=2))  # it goes back to the checkpoint of step 2

    seen = run(listed, 6, body, shuffle=False, checkpoint_dir=tmp_path, checkpoint_every=2)
    assert seen[5] == list(range(sum(SIZES[:4]), sum(SIZES[:4]) + SIZES[2]))


def test_a_bad_size_is_named_before_the_first_step():
    with pytest.raises(ValueError, match=r"batch_size\(900\)=5 is not a multiple .* try 4 or 6"):
        run(lambda step: 5 if step == 900 else 2, 1000, lambda *_: pytest.fail("it trained"))
    with pytest.raises(TypeError, match=r"batch_size\(1\)"):
        run(lambda step: 2.5, 3)


def test_so_is_a_function_that_follows_the_training():
    size = [2]
    with pytest.raises(paft.JobError, match=r"batch_size\(2\) has given two different sizes"):
        run(lambda _: size[-1], 3, lambda *_: size.append(4))


RAMPS = """
import torch, paft
from tests.notes import Notes, fingerprint

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters())
data = paft.Batches(torch.randn(50, 4), batch_size=lambda n: 2 * (1 + n // 6), microbatch_size=2)
with paft.Job(model, optimizer, data, exact=True) as job:
    for step in job.steps(30):
        for batch in step:
            model(batch).square().mean().backward()
        optimizer.step()
Notes(".")("end", hash=fingerprint(model))
"""


@pytest.mark.slow
def test_more_replicas_than_microbatches_keep_the_bits_through_kills(tmp_path, monkeypatch):
    (script := tmp_path / "train.py").write_text(RAMPS)
    kills = ["kill:replica=0,step=3", "kill:replica=2,step=6", "kill:replica=all,step=12"]
    faulty = jobs.run(tmp_path / "faulty", script=script, replicas=3, inject=kills)
    monkeypatch.chdir(tmp_path)
    exec(RAMPS, {})
    assert faulty.rollbacks and faulty.hash == jobs.Run(tmp_path, 0, "").hash
