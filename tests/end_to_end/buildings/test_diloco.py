import shutil
from copy import deepcopy

import pytest
import torch
from torch import nn

import paft
from paft import checkpoint, events
from tests import jobs
from tests.end_to_end.sharded import train as sharded
from tests.end_to_end.sharded.references import SCRIPT
from tests.training import train

TWO = ["--buildings", "2"]
DILOCO = {"every": 5, "compression": "int8"}
STORED = {"diloco": DILOCO, "checkpoints": True, "job": {"exact": True, "checkpoint_every": 3}}


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    script = {"diloco": DILOCO, "job": {"exact": True, "snapshot_every": 1}}
    return jobs.run(tmp_path_factory.mktemp("calm"), replicas=2, flags=TWO, **script)


def in_plain_torch(steps, every, lr, momentum):
    """The paper's algorithm, with two buildings that halve each step's microbatches."""
    dataset, outer = sharded.make_dataset(), sharded.make_model(0.0)
    nesterov = torch.optim.SGD(outer.parameters(), lr=lr, momentum=momentum, nesterov=True)
    models = [deepcopy(outer), deepcopy(outer)]
    optimizers = list(map(sharded.make_optimizer, models))
    for step in range(1, steps + 1):
        halves = torch.arange((step - 1) * sharded.BATCH, step * sharded.BATCH).chunk(2)
        for model, optimizer, half in zip(models, optimizers, halves, strict=True):
            batches = [dataset[rows % 100] for rows in half.split(sharded.MICROBATCH)]
            weights = [sharded.weight_of(indices) for *_, indices in batches]
            losses = [nn.functional.mse_loss(model(x), y) for x, y, _ in batches]
            optimizer.zero_grad()
            (sum(map(torch.mul, losses, weights)) / sum(weights)).backward()
            optimizer.step()
        if step % every == 0 or step == steps:
            for own, *inner in zip(*(m.parameters() for m in (outer, *models)), strict=True):
                own.grad = own.detach() - torch.stack(inner).detach().mean(0)
            nesterov.step()
            for model in models:
                model.load_state_dict(outer.state_dict())
    return outer.state_dict()


@pytest.mark.slow
def test_sharded_replicas_follow_the_papers_algorithm_through_faults(tmp_path):
    settings, stored = {"every": 5, "lr": 0.7, "momentum": 0.9}, str(tmp_path / "checkpoints")
    faults = [
        "kill:replica=1,rank=1,step=7,phase=backward",
        "wipe:step=10",
        "kill:replica=all,step=10",
    ]
    script = {"script": SCRIPT, "dropout": 0.0, "diloco": settings, "replicas": 2}
    flags = [*TWO, "--replica-size", "2"]
    stormy = jobs.run(tmp_path / "stormy", flags=flags, inject=faults, checkpoints=stored, **script)
    assert len(stormy.rollbacks) >= 2
    torch.testing.assert_close(
        checkpoint.load(stored)["model"], in_plain_torch(12, **settings), atol=1e-5, rtol=0
    )
    calm = jobs.run(tmp_path / "calm", flags=flags, **script)
    ends = [{(end["rank"], end["hash"]) for end in run.records("end")} for run in (calm, stormy)]
    assert ends[0] == ends[1]
    assert len(ends[0]) == 2


@pytest.mark.slow
def test_a_lost_replica_heals_in_its_building_and_a_lost_building_rolls_back(tmp_path, calm):
    faults = ["kill:replica=3,step=3", "kill:replica=0,step=5,phase=optimizer"]
    faults += ["kill:replica=2,step=9,phase=vote", "kill:replica=3,step=9,phase=vote"]
    flags = [*TWO, "--min-replicas", "4"]
    run = jobs.run(tmp_path, replicas=4, flags=flags, inject=faults, **STORED)
    assert run.hash == calm.hash
    assert [each.donors for each in run.events(events.Healed)][:2] == [[2], [1]]
    assert run.rollbacks
    torch.testing.assert_close(checkpoint.load(tmp_path / "checkpoints")["model"], calm.weights)
    crossed = {each.step: each.crossed for each in calm.events(events.Committed)}
    assert crossed[6] > 3 * crossed[7]


@pytest.mark.slow
def test_a_job_resumes_between_outer_steps_from_what_all_buildings_have(tmp_path, calm):
    launch = {"replicas": 2, "flags": TWO, "pause": 0.02, **STORED}
    for step in 2, 7:  # the second launch knows that both have stored the first one's last step
        preempted = jobs.run(tmp_path, inject=[f"preempt:step={step}"], code=143, **launch)
    first, last = preempted.events(events.Finished)
    second = tmp_path / "checkpoints" / "building-1"
    shutil.move(second, tmp_path / "away")
    assert "put its folder in checkpoint_dir back" in jobs.run(tmp_path, code=1, **launch).output
    shutil.rmtree(second, ignore_errors=True)
    shutil.move(tmp_path / "away", second)
    with pytest.raises(paft.JobError, match="the stored run was trained with DiLoCo"):
        train.main(folder=str(tmp_path), checkpoints=True)
    max((second / "manifests").iterdir()).unlink()
    run = jobs.run(tmp_path, **launch)
    assert first.step <= run.events(events.Began)[-1].step < last.step
    assert run.hash == calm.hash


@pytest.mark.slow
def test_all_go_back_past_a_buildings_lost_checkpoints_but_never_to_scratch(tmp_path, calm):
    job = {**STORED["job"], "checkpoint_every": 2, "keep": 9}
    launch = {"replicas": 2, "flags": TWO, **STORED, "job": job}
    for step in 4, 7:  # the second launch knows that both have stored the first one's last step
        jobs.run(tmp_path, inject=[f"preempt:step={step}"], code=143, **launch)
    folders = tmp_path / "checkpoints/manifests", tmp_path / "checkpoints/building-1/manifests"
    for manifest in sorted(folders[1].iterdir())[1:]:
        manifest.unlink()
    oldest, *later = sorted(folders[0].iterdir())
    oldest.rename(tmp_path / "away")
    assert "no earlier step in common" in jobs.run(tmp_path, code=1, **launch).output
    assert sorted(folders[0].iterdir()) == later
    (tmp_path / "away").rename(oldest)
    run = jobs.run(tmp_path, **launch)
    assert run.events(events.Began)[-1].step == 2
    assert run.hash == calm.hash


@pytest.mark.slow
def test_without_exact_the_others_go_on_and_a_building_rejoins_at_an_outer_step(tmp_path):
    hooks = {"body": "if step.number % 5 == 1 and replica == 1 and step.number > 5: job.stop()"}
    script = {"diloco": DILOCO, "job": {}, "steps": 5000, "hooks": hooks}
    run = jobs.run(tmp_path, replicas=2, flags=TWO, inject=["kill:replica=1,step=3"], **script)
    (healed,) = run.events(events.Healed)
    assert healed.step % 5 == 0
    assert not run.rollbacks
    assert len(run.records("end")) == 2
    assert run.hash  # one replica stopped, and the last outer step joined both


@pytest.mark.parametrize("who", ["True", "replica == 1"])
@pytest.mark.slow
def test_a_break_on_all_replicas_stores_each_building_and_on_one_is_an_error(tmp_path, who):
    hooks = {"start": f"if {who}: (folder / f'break-7-{{replica}}').touch()"}
    code = int(who != "True")
    run = jobs.run(tmp_path, replicas=2, flags=TWO, hooks=hooks, code=code, **STORED)
    assert ("break out of the loop on every replica" in run.output) == bool(code)
    for folder in "checkpoints", "checkpoints/building-1":
        assert checkpoint.load(tmp_path / folder)["counts"]["steps"] == 7


@pytest.mark.parametrize(
    "settings", [{"every": 0}, {"lr": 0}, {"momentum": 1}, {"compression": "fp8"}]
)
def test_bad_settings_are_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        paft.DiLoCo(**settings)
