"""Every recovery is checked by a replay."""

import itertools
import logging
from pathlib import Path

import pytest
import torch
from torch import nn

import paft
from paft import events
from tests import jobs
from tests.training.replay import hidden

HIDDEN = Path(hidden.__file__)


@pytest.mark.parametrize(
    ("kind", "exact"),
    [
        *((kind, True) for kind in hidden.KINDS),
        ("lost_teacher", False),
        ("clipping_by_past_norms", False),
    ],
)
@pytest.mark.slow
def test_hidden_state_is_caught_at_the_first_heal_and_the_first_rollback(tmp_path, kind, exact):
    job = {"exact": exact, "snapshot_every": 1, "checkpoint_every": 10**6}
    run = jobs.run(tmp_path, replicas=2, script=HIDDEN, code=1, kind=kind, steps=10**6, job=job)
    (killed, refused), late = run.losses[:2], hidden.IN_THE_UPDATE.get(kind, "")
    assert (killed.replica, refused.replica, refused.cause.kind) == (1, 1, "differs")
    what = "lr of the optimizer|optimizer/|first update" if late else "gradient of model/"
    assert any(each in refused.cause.text for each in what.split("|"))
    assert "`state`" in refused.cause.text
    assert len(run.rollbacks) == 1
    assert "after the rollback" in run.output.strip().splitlines()[-1]
    assert late in run.output.strip().splitlines()[-1]
    assert not list(tmp_path.glob("checkpoints/manifests/*"))
    if not late:  # whose gradients are right
        assert {each.replicas for each in run.events(events.Committed)[3:]} <= {1}


@pytest.mark.slow
def test_a_rollback_from_storage_that_differs_leaves_the_checkpoints_as_they_are(tmp_path):
    job = {"exact": True, "snapshot_every": 0, "checkpoint_every": 200}
    options = {"kind": "hook_on_one_gradient", "steps": 10**6, "job": job, "wipes": True}
    run = jobs.run(tmp_path, script=HIDDEN, code=1, **options)
    (rollback,) = run.rollbacks
    assert rollback.source == "storage"
    assert "the gradient of model/0.bias differs" in run.output
    assert not list(tmp_path.glob(f"checkpoints/manifests/*{rollback.branch}"))
    assert paft.checkpoint.load(str(tmp_path / "checkpoints"), rollback.step)


@pytest.mark.slow
def test_an_update_is_checked_when_only_storage_is_left(tmp_path):
    job = {"snapshot_every": 0, "checkpoint_every": 200}
    options = {"kind": "slow_weights", "steps": 10**6, "job": job, "wipes": True}
    run = jobs.run(tmp_path, script=HIDDEN, code=1, **options)
    assert run.rollbacks[0].source == "storage"
    assert hidden.IN_THE_UPDATE["slow_weights"] in run.output


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize(("width", "dtype"), [(8, torch.float32), (1500, torch.bfloat16)])
@pytest.mark.parametrize("kind", [*hidden.IN_THE_UPDATE, None])
def test_a_resume_warns_of_an_update_that_differs(tmp_path, caplog, exact, width, dtype, kind):
    def launch():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(width, width), nn.Linear(width, 1)).to(dtype)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        _, after, *before = hidden.KINDS[kind or "own_generator"](model, optimizer, tmp_path)
        options = {"checkpoint_dir": tmp_path, "checkpoint_every": 2, "exact": exact}
        with paft.Job(model, optimizer, 2, **options) as job:
            for step in job.steps(9):
                if step.number == 4:
                    raise ZeroDivisionError
                for _ in step:
                    hidden.loss_of(model, torch.randn(4, width, dtype=dtype)).backward()
                for each in (*before, optimizer.step, after):
                    each()

    for _ in range(2):
        with caplog.at_level(logging.WARNING, "paft"), pytest.raises(ZeroDivisionError):
            launch()
    assert ("after the resume" in caplog.text) == bool(kind)
    assert hidden.IN_THE_UPDATE.get(kind, "") in caplog.text


def train(steps=3, scale=lambda: 1.0, crash=None, **options):
    """Gives the weights, and the microbatches that the inner loops yielded."""
    torch.manual_seed(0)
    model, seen = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    counts = {"batches": 0}
    with paft.Job(model, optimizer, 2, state={"counts": counts}, **options) as job:
        for step in job.steps(steps):
            for microbatch in step:
                seen.append(microbatch)
                counts["batches"] += 1
                (scale() * model(torch.randn(3, 4)).square().mean()).backward()
                step.record(microbatch=microbatch)
            assert step.metrics["microbatch"] == 2 * step.number - 1.5
            assert counts["batches"] == 2 * step.number
            if step.number == crash:
                raise ZeroDivisionError
            optimizer.step()
    return model.state_dict(), seen


def crashed(**options):
    with pytest.raises(ZeroDivisionError):
        train(crash=3, **options)


def test_a_first_step_repeats_one_microbatch_which_counts_once(tmp_path):
    weights, seen = train()
    assert seen == [0, 1, 2, 3, 4, 5]  # nothing could ever be recovered
    checked, seen = train(checkpoint_dir=tmp_path)
    assert sorted(seen) == [0, 0, 1, 2, 3, 4, 5]
    torch.testing.assert_close(checked, weights, rtol=0, atol=0)


def test_an_exact_job_that_cannot_repeat_a_microbatch_stops_in_its_first_step(tmp_path):
    scales = (1 + n * 2**-20 for n in itertools.count())
    with pytest.raises(paft.JobError, match=r"two different gradients of model/2\.\w+ in one"):
        train(scale=lambda: next(scales), exact=True, checkpoint_dir=tmp_path)
    assert not list(tmp_path.glob("manifests/*"))


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize(("scale", "warns"), [(1.0, False), (1.01, True)])
@pytest.mark.slow
def test_a_resume_replays_one_microbatch_and_warns_of_an_edit(
    tmp_path, caplog, exact, scale, warns
):
    options = {"checkpoint_dir": tmp_path, "checkpoint_every": 2, "exact": exact}
    crashed(**options)
    with caplog.at_level(logging.WARNING, "paft"):
        _, seen = train(scale=lambda: scale, **options)
    assert ("after the resume, microbatch 4" in caplog.text) == warns
    assert seen == [4] * (1 + warns) + [4, 5]


def test_without_exact_rounding_and_the_measured_noise_are_no_difference(tmp_path, caplog):
    def noisy():
        scales = (1 + 1e-3 * (n % 3) for n in itertools.count())
        return lambda: next(scales)

    rounded, shaky = ({"checkpoint_dir": tmp_path / n, "checkpoint_every": 2} for n in "ab")
    crashed(**rounded)
    crashed(scale=noisy(), **shaky)
    with caplog.at_level(logging.WARNING, "paft"):
        train(scale=lambda: 1 + 1e-6, **rounded)
        train(scale=lambda: 1.01, **shaky)
    assert "after the resume" not in caplog.text


def test_exact_turns_on_deterministic_algorithms_for_the_job_alone(monkeypatch):
    def modes():
        return torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark

    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    for exact, expected in (True, (True, False)), (False, (False, True)):
        seen = set()
        train(scale=lambda seen=seen: seen.add(modes()) or 1.0, exact=exact)
        assert seen == {expected}
        assert modes() == (False, True)
        assert torch.utils.deterministic.fill_uninitialized_memory
