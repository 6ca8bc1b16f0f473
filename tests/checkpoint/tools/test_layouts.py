"""An import restores into a script's objects, however its author named and nested them."""

import re
from argparse import Namespace

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.optim import lr_scheduler
from torch.optim.swa_utils import AveragedModel
from typer.testing import CliRunner

import paft
from paft.checkpoint import Checkpointer, CheckpointError, load
from paft.cli.checkpoint import app
from tests.checkpoint.tools.test_convert import (
    assert_same,
    assert_trains_on_alike,
    dicts,
    pytestmark,  # noqa: F401
    training,
)


@pytest.fixture
def bring(tmp_path):
    def run(value, *flags, write=torch.save, code=0):
        write(value, tmp_path / "old")
        words = ["import", str(tmp_path / "old"), run.url, *flags]
        result = CliRunner().invoke(app, words, catch_exceptions=False)
        assert result.exit_code == code, result.output
        run.said = result.output
        return Checkpointer(run.url)

    run.url = f"memory://{tmp_path}"
    return run


def as_dcp(value, path):
    dcp.save(value, checkpoint_id=path)


def tutorial(state):
    own = {f"{name}_state_dict": value for name, value in dicts(state).items()}
    return own | {"epoch": 3, "args": Namespace(rate=0.1)}


def timm(state):
    model, optimizer, scheduler = dicts(state).values()
    average = training(7)["model"].state_dict()
    return {"state_dict_ema": average, "state_dict": model, "opt": optimizer, "sched": scheduler}


def unusual(state):
    model, optimizer, scheduler = dicts(state).values()
    wrapped = {f"backbone.{key}": value for key, value in model.items()}
    return {"student": wrapped, "adam": [optimizer], "more": {"decay": scheduler}}


def recipe(state):
    model, optimizer = get_state_dict(state["model"], state["optimizer"])
    return {"app": {"model": model, "optim": optimizer, "lr": state["scheduler"].state_dict()}}


def torchtitan(state):
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    model, optimizer = get_state_dict(state["model"], state["optimizer"], options=options)
    return {**model, "optimizer": optimizer, "lr_scheduler": state["scheduler"].state_dict()}


@pytest.mark.parametrize("layout", [tutorial, timm, unusual, recipe, torchtitan])
def test_every_part_is_found_by_what_it_holds(bring, layout):
    state, fresh = training(0), training(1, steps=0)
    bring(layout(state), write=as_dcp if layout in (recipe, torchtitan) else torch.save).restore(
        fresh
    )
    assert_trains_on_alike(fresh, state)


def test_the_stored_names_stay_and_a_counter_is_pointed_out(bring):
    state, fresh = training(0), training(1)["model"]
    bring(tutorial(state)).restore({"model_state_dict": fresh})
    assert_same(fresh.state_dict(), load(bring.url)["model_state_dict"])
    assert "epoch=3" in bring.said and "--step" in bring.said


def test_several_models_are_told_apart_by_their_names_and_shapes(bring):
    def build(seed):
        torch.manual_seed(seed)
        models = {"generator": nn.Linear(2, 3), "critic": nn.Linear(3, 1)}
        optimizers = {name: torch.optim.Adam(m.parameters()) for name, m in models.items()}
        return {"model": models, "optimizer": optimizers, "ema": AveragedModel(nn.Linear(2, 3))}

    old, new = build(0), build(1)
    for name, model in old["model"].items():
        model(torch.ones(model.in_features)).sum().backward()
        old["optimizer"][name].step()
    parts = *old["model"].values(), *old["optimizer"].values(), old["ema"]
    names = "netG", "netD", "optimizerG", "optimizerD", "swa_model"
    bring(dicts(dict(zip(names, parts, strict=True)))).restore(new)
    for name in old["model"]:
        assert_same(new["model"][name].state_dict(), old["model"][name].state_dict())
        assert_same(*(each["optimizer"][name].state_dict()["state"] for each in (new, old)))
    assert_same(new["ema"].state_dict(), old["ema"].state_dict())


def test_it_does_not_guess_between_two_models_and_rename_decides(bring):
    state, fresh = training(0), training(1)
    saved = {"nets": {"a": training(2)["model"].state_dict(), "b": state["model"].state_dict()}}
    with pytest.raises(CheckpointError, match="--rename nets/a=model"):
        bring(saved).restore({"model": fresh["model"]})
    bring.url += "-again"
    renames = "nets/b=model", "model/1=norm", "running_mean=mean", "norm=1", "mean=running_mean"
    bring(saved, *(f"--rename={each}" for each in renames)).restore({"model": fresh["model"]})
    assert_same(fresh["model"].state_dict(), state["model"].state_dict())


@pytest.mark.parametrize(
    ("flag", "words"),
    [("a", "write OLD=NEW"), ("c=d", "no such entry"), ("a=b", "free"), ("x=y", "one key")],
)
def test_a_rename_that_cannot_be_is_refused(bring, flag, words):
    bring({"a": {"x": torch.ones(1), "y": torch.ones(1)}, "b": 1}, "--rename", flag, code=2)
    assert words in bring.said


def test_weights_alone_leave_the_rest_as_it_is_but_a_trained_weight_must_be_there(bring):
    weights, fresh = training(0)["model"].state_dict(), training(1, steps=0)
    with pytest.warns(UserWarning, match="has no optimizer, scheduler"):
        bring(weights).restore(fresh)
    assert_same(fresh["model"].state_dict(), weights)
    assert not fresh["optimizer"].state
    bring.url += "-again"
    del weights["2.bias"]
    with pytest.raises(CheckpointError, match=r"2\.bias: not stored"):
        bring(weights).restore(fresh)


def test_a_job_does_not_go_back_to_weights_alone_with_the_moments_that_it_has_since(bring):
    bring(nn.Linear(2, 1).state_dict(), "--step", "1")
    model = nn.Linear(2, 1)
    optimizer = torch.optim.Adam(model.parameters())
    job = paft.Job(model, optimizer, 1, checkpoint_dir=bring.url, checkpoint_every=1, keep=None)
    with pytest.raises(paft.JobError, match="only a new process"), job:
        for step in job.steps(5):
            for _ in step:
                model(torch.ones(2)).sum().backward()
            optimizer.step()
            if step.number == 3:
                job.roll_back(1)


SCHEDULES = {
    "warm-up": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, 0.1, total_iters=3), lr_scheduler.CosineAnnealingLR(o, 9)], [3]
    ),
    "steps": lambda o: lr_scheduler.StepLR(o, 4),
    "cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.02, total_steps=13),
}


def scheduled(schedule):
    model = nn.Linear(2, 1)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    return {"model": model, "optimizer": optimizer, "scheduler": schedule(optimizer)}


def update(state):
    rate = state["optimizer"].param_groups[0]["lr"]
    state["optimizer"].step()
    state["scheduler"].step()
    return rate


def rates_of_job(state, **options):
    seen, held = [], {"scheduler": state["scheduler"]}
    with paft.Job(state["model"], state["optimizer"], 1, state=held, **options) as job:
        for step in job.steps(12):
            for _ in step:
                state["model"](torch.ones(2)).sum().backward()
            seen.append(update(state))
    return seen


@pytest.mark.parametrize("place", ["checkpoint_dir", "resume_from"])
@pytest.mark.parametrize("lacking", ["optimizer", "scheduler"])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_rate_is_that_of_the_schedulers_position(bring, caplog, schedule, lacking, place):
    old, new = scheduled(SCHEDULES[schedule]), scheduled(SCHEDULES[schedule])
    rates = [update(old) for _ in range(6)]
    bring({name: each.state_dict() for name, each in old.items() if name != lacking}, "--step=6")
    seen = rates_of_job(new, **{place: bring.url})
    assert seen == pytest.approx(rates if lacking == "scheduler" else [update(old) for _ in seen])
    assert re.search(f"{lacking}.* begins as the script made it", caplog.text)


@pytest.mark.parametrize("old", SCHEDULES)
@pytest.mark.parametrize("new", SCHEDULES)
def test_the_scripts_kind_of_scheduler_goes_on_from_the_imports_position(bring, caplog, old, new):
    stored, wanted = scheduled(SCHEDULES[old]), scheduled(SCHEDULES[new])
    for _ in range(6):
        update(stored)
    bring(dicts(stored), "--step=6")
    seen = rates_of_job(scheduled(SCHEDULES[new]), checkpoint_dir=bring.url)
    assert seen == pytest.approx([update(wanted) for _ in range(12)][6:])
    assert bool(caplog.text) == (old != new) == ("another kind" in caplog.text)


class Halving(lr_scheduler.LRScheduler):
    gamma = None

    def get_lr(self):
        return [group["lr"] * (self.gamma or 1) for group in self.optimizer.param_groups]


def test_what_a_run_has_set_in_its_own_kind_of_scheduler_stays(bring, caplog):
    old = scheduled(Halving)
    old["scheduler"].gamma = 0.5
    update(old)
    bring(dicts(old), "--step=10")
    assert rates_of_job(scheduled(Halving), checkpoint_dir=bring.url) == [0.005, 0.0025]
    assert not caplog.text


def test_an_edited_schedule_that_an_import_overrides_is_named(bring, caplog):
    bring(dicts(scheduled(SCHEDULES["steps"])), "--step=6")
    rates_of_job(scheduled(lambda o: lr_scheduler.StepLR(o, 5)), checkpoint_dir=bring.url)
    assert "step_size of scheduler is 5 here, not 4. To go on with the script's" in caplog.text


@pytest.mark.parametrize("kind", ["named", "named before", "dcp"])
def test_moments_follow_the_names_of_their_parameters(bring, kind):
    def build(order, named):
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        parameters = model.named_parameters() if named else model.parameters()
        return {"model": model, "optimizer": torch.optim.Adam(list(parameters)[::order])}

    old, new = build(1, kind != "dcp"), build(-1, kind == "named")
    old["model"](torch.ones(2)).sum().backward()
    old["optimizer"].step()
    saved = (
        dict(zip(old, get_state_dict(*old.values()), strict=True)) if kind == "dcp" else dicts(old)
    )
    names = new["optimizer"].param_groups[0].get("param_names")
    bring(saved, write=as_dcp if kind == "dcp" else torch.save).restore(new)
    for was, now in zip(old["model"].parameters(), new["model"].parameters(), strict=True):
        assert_same(new["optimizer"].state[now], old["optimizer"].state[was])
    assert new["optimizer"].param_groups[0].get("param_names") == names
