"""The strategy: like Lightning's own without faults, and the same with them."""

import csv
from argparse import Namespace
from pathlib import Path

import lightning
import pytest
import torch
from lightning.fabric.utilities.data import AttributeDict
from lightning.pytorch import callbacks
from typer.testing import CliRunner

import paft
from paft import events
from paft.cli.checkpoint import app
from paft.integrations.lightning import Strategy
from tests import jobs
from tests.integrations import lit

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning")
EXACT = {"exact": True}


def here(folder, **options):
    module = lit.main(str(folder), **options)
    return module, ending(jobs.Run(folder, 0, ""))


def ending(run):
    return {name: value for name, value in run.records("end")[-1].items() if name != "replica"}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"plateau": True},
        {"val_check_interval": 0.3, "limit_train_batches": 19},
        {"max_steps": 9, "precision": "bf16-mixed"},
    ],
    ids=str,
)
def test_it_trains_and_logs_as_lightning_does_over_epochs_that_end_short(tmp_path, options):
    options = options | {"accumulate_grad_batches": 4}
    stock, theirs = here(tmp_path / "stock", **options)
    module, ours = here(tmp_path / "ours", job={}, **options)
    torch.testing.assert_close(module.state_dict(), stock.state_dict(), rtol=0, atol=1e-5)
    assert (ours["counts"], ours["files"]) == (theirs["counts"], theirs["files"])
    assert len(ours["rows"]) == len(theirs["rows"]) > 10
    for row, expected in zip(ours["rows"], theirs["rows"], strict=True):
        whole = {name: value for name, value in expected.items() if not name.endswith("_step")}
        assert {name: row[name] for name in whole} == pytest.approx(whole, rel=1e-4)


def test_what_a_step_logs_is_over_all_its_microbatches(tmp_path):
    _, ours = here(tmp_path, job={"microbatches": 4}, max_epochs=1)
    assert [row["samples_step"] for row in ours["rows"] if "samples_step" in row] == [16] * 6 + [6]


def test_faults_change_neither_the_weights_nor_the_logs_nor_the_best_checkpoint(tmp_path):
    options = {"noisy": True, "plateau": True, "stops": True, "rate": 0.1, "max_epochs": 30}
    options |= {"accumulate_grad_batches": 2, "limit_train_batches": 7}
    _, calm = here(tmp_path / "calm", job=EXACT | {"microbatches": 6}, **options)
    best = calm["best"][0] // 4 - 1  # its epoch, of 4 steps
    assert calm["counts"][1] < 30
    run = jobs.run(
        tmp_path / "faults",
        script=lit.__file__,
        replicas=3,
        flags=["--preload", "tests.integrations.lit", "--min-replicas", "2"],
        inject=["kill:replica=1,step=2,phase=backward", "kill:replica=all,step=10"],
        job=EXACT | {"snapshot_every": 7},
        deaths=[("validated", best), ("validating", best + 1)],
        **options,
    )
    assert [each.lost_steps for each in run.rollbacks] == [2]
    assert len(list(run.folder.glob("died-*"))) == 2
    assert not run.events(events.Note)
    assert ending(run) == calm


def test_under_diloco_and_audits_every_building_goes_by_the_leaders_validation(tmp_path):
    options = {"stops": True, "rate": 0.2, "max_epochs": 8, "limit_train_batches": 3}
    options |= {"job": EXACT | {"audit_every": 2}, "diloco": {"every": 4}}
    flags = ["--preload", "tests.integrations.lit", "--buildings", "2"]
    run = jobs.run(tmp_path, script=lit.__file__, replicas=2, flags=flags, **options)
    first, second = (each["scores"] for each in run.records("view"))
    assert first == second
    assert set(map(str, tmp_path.rglob("epoch=*.ckpt"))) == first.keys()


@pytest.mark.parametrize("first", [{"max_epochs": 1}, {"max_steps": 10}], ids=str)
def test_a_finished_job_goes_on_when_it_is_given_more(tmp_path, first):
    options = {"noisy": True, "plateau": True, "accumulate_grad_batches": 4}
    _, whole = here(tmp_path / "whole", job=EXACT, **options)
    job = EXACT | {"checkpoint_dir": str(tmp_path / "stored")}
    _, short = here(tmp_path / "parts", job=job, **options | first)
    _, again = here(tmp_path / "parts", job=job, **options | first)
    _, longer = here(tmp_path / "parts", job=job, **options)
    assert again["hash"] == short["hash"] != longer["hash"]
    assert longer["counts"] == whole["counts"]
    # An end in the middle of an epoch steps the epoch's scheduler once more, as in Lightning.
    assert "max_steps" in first or longer["hash"] == whole["hash"]


def test_it_resumes_from_lightnings_own_checkpoint(tmp_path):
    options = {"noisy": True, "plateau": True, "accumulate_grad_batches": 4, "job": EXACT}
    _, whole = here(tmp_path / "whole", **options)
    here(tmp_path / "parts", max_epochs=2, **options)
    (last,) = (tmp_path / "parts").rglob("last.ckpt")
    _, resumed = here(tmp_path / "parts", resume=str(last), **options)
    assert resumed["hash"] == whole["hash"]


def test_it_goes_on_from_a_checkpoint_of_lightnings_that_was_imported(tmp_path):
    options = {"accumulate_grad_batches": 4}
    whole, _ = here(tmp_path / "stock", keeps_all=True, **options)
    (saved,) = (tmp_path / "stock").rglob("epoch=0-*.ckpt")
    odd = {"hyper_parameters": AttributeDict(folder=tmp_path, flags=Namespace(rate=1))}
    torch.save(torch.load(saved) | odd, saved)
    said = CliRunner().invoke(app, ["import", str(saved), str(tmp_path / "imported")]).output
    assert "Imported model, optimizer, scheduler as step 7" in said
    assert "left out: callbacks, epoch" in said
    module, ours = here(tmp_path / "ours", job={"resume_from": tmp_path / "imported"}, **options)
    assert ours["counts"][:2] == [21, 3]
    torch.testing.assert_close(module.state_dict(), whole.state_dict(), rtol=0, atol=1e-5)


class Rows(torch.utils.data.IterableDataset):
    def __init__(self):
        self.rows, self.at, self.start = lit.data(24, 0).dataset, 0, 0

    def __iter__(self):
        self.at, self.start = self.start, 0
        while self.at < len(self.rows):
            self.at += 1
            yield self.rows[self.at - 1]

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.start = state["at"]


class SizedRows(Rows):
    def __len__(self):
        return len(self.rows)


class Direct(lit.Classifier):
    def training_step(self, batch, batch_idx):
        output = super().training_step(batch, batch_idx)
        self.logger.log_metrics({"direct": output["loss"]}, step=batch_idx)
        return output


def fitted(folder, loader, job, kind=lit.Classifier, **settings):
    lightning.seed_everything(0, verbose=False)
    module, trainer = kind(False, True, 0.03), lit.make(folder, job, **settings)
    trainer.fit(module, loader, lit.data(8, 1))
    return module, trainer


def test_an_iterable_has_epochs_if_its_length_is_known_and_a_warning_if_not(tmp_path):
    settings = {"accumulate_grad_batches": 3, "max_steps": 6}
    (stock, _), (ours, trainer) = (
        fitted(tmp_path, torch.utils.data.DataLoader(SizedRows(), batch_size=4), job, **settings)
        for job in (None, {})
    )
    assert trainer.current_epoch == 3
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=1e-5)
    with pytest.warns(UserWarning, match="the whole run is one epoch"):
        fitted(tmp_path, torch.utils.data.DataLoader(Rows(), batch_size=4), {}, **settings)


def test_a_second_fit_is_a_new_job_and_a_batch_may_call_its_logger(tmp_path):
    ends = []
    for job in None, {"checkpoint_dir": tmp_path / "stored"}:
        settings = {"max_epochs": 1, "accumulate_grad_batches": 2}
        module, trainer = fitted(tmp_path, lit.data(16, 0), job, Direct, **settings)
        with Path(trainer.logger.log_dir, "metrics.csv").open() as file:
            rows = [row["step"] for row in csv.DictReader(file) if row["direct"]]
        assert rows == ["0", "1", "2", "3"]
        trainer.fit_loop.max_epochs = 2
        trainer.fit(module, lit.data(16, 0), lit.data(8, 1))
        ends.append(module.state_dict())
    torch.testing.assert_close(*ends, rtol=0, atol=1e-5)


class Manual(lit.Classifier):
    automatic_optimization = False


class Quasi(lit.Classifier):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters())


@pytest.mark.parametrize(
    ("named", "kind", "settings"),
    [
        ("automatic_optimization=False", Manual, {}),
        ("LBFGS's second call", Quasi, {}),
        (
            "ModelPruning",
            lit.Classifier,
            {"callbacks": [callbacks.ModelPruning("l1_unstructured")]},
        ),
        ("devices=2", lit.Classifier, {"devices": 2}),
        ("reload_dataloaders", lit.Classifier, {"reload_dataloaders_every_n_epochs": 1}),
        (
            "GradientAcc",
            lit.Classifier,
            {"callbacks": [callbacks.GradientAccumulationScheduler({0: 2})]},
        ),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_named(tmp_path, named, kind, settings):
    trainer = lightning.Trainer(
        strategy=Strategy(), accelerator="cpu", default_root_dir=tmp_path, max_steps=2, **settings
    )
    with pytest.raises(paft.JobError, match=f"cannot honour {named}"):
        trainer.fit(kind(False, False, 0.1), lit.data(16, 0))
