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
from paft.integrations.calls import FINISHED
from paft.integrations.lightning import Strategy, library
from tests import jobs
from tests.integrations import lit
from tests.notes import fingerprint

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning")
EXACT = {"exact": True}


def here(folder, **options):
    FINISHED.clear()  # it stands for a launch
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
@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_under_diloco_and_audits_every_building_goes_by_the_leaders_validation(tmp_path):
    options = {"stops": True, "rate": 0.2, "max_epochs": 8, "limit_train_batches": 3}
    options |= {"job": EXACT | {"audit_every": 2}, "diloco": {"every": 4}}
    flags = ["--preload", "tests.integrations.lit", "--buildings", "2"]
    run = jobs.run(tmp_path, script=lit.__file__, replicas=2, flags=flags, **options)
    first, second = (each["scores"] for each in run.records("view"))
    assert first == second
    assert set(map(str, tmp_path.rglob("epoch=*.ckpt"))) == first.keys()


@pytest.mark.parametrize("first", [{"max_epochs": 1}, {"max_steps": 10}], ids=str)
@pytest.mark.slow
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


@pytest.mark.slow
def test_it_resumes_from_lightnings_own_checkpoint(tmp_path):
    options = {"noisy": True, "plateau": True, "accumulate_grad_batches": 4, "job": EXACT}
    _, whole = here(tmp_path / "whole", **options)
    here(tmp_path / "parts", max_epochs=2, **options)
    (last,) = (tmp_path / "parts").rglob("last.ckpt")
    _, resumed = here(tmp_path / "parts", resume=str(last), **options)
    assert resumed["hash"] == whole["hash"]


@pytest.mark.slow
def test_a_script_that_resumes_from_its_newest_file_heals_and_rolls_back(tmp_path):
    options = {"noisy": True, "limit_train_batches": 2, "max_epochs": 6, "keeps_all": True}
    _, calm = here(tmp_path / "calm", job=EXACT | {"microbatches": 2}, **options)
    (first,) = (tmp_path / "calm").rglob("epoch=0-*.ckpt")
    (tmp_path / "faults").mkdir()
    first.rename(tmp_path / "faults" / first.name)
    run = jobs.run(
        tmp_path / "faults",
        script=lit.__file__,
        replicas=2,
        flags=["--preload", "tests.integrations.lit", "--min-replicas", "2"],
        inject=["kill:replica=leader,step=6", "kill:replica=all,step=10"],
        job=EXACT | {"snapshot_every": 0},
        resume="newest",
        timed=True,
        **options,
    )
    assert [each.step for each in run.rollbacks] == [8]
    assert [each.cause.text for each in run.losses if each.cause.kind == "error"] == []
    assert ending(run)["hash"] == calm["hash"]
    assert len(run.records("prepared")) == 1


@pytest.mark.slow
def test_a_replica_joins_a_job_that_is_behind_the_last_checkpoint_of_all(tmp_path):
    options = {"noisy": True, "plateau": True, "limit_train_batches": 2}
    stored = EXACT | {"checkpoint_dir": str(tmp_path / "stored")}
    _, whole = here(tmp_path / "whole", job=EXACT, **options)
    here(tmp_path / "parts", job=stored, max_epochs=1, **options)
    (last,) = (tmp_path / "whole").rglob("last.ckpt")
    given = {"script": lit.__file__, "job": stored, "resume": str(last)}
    run = jobs.run(tmp_path / "parts", replicas=1, **given, **options)
    assert [each.step for each in run.events(events.Began)] == [2]
    assert (ending(run)["hash"], ending(run)["counts"]) == (whole["hash"], whole["counts"])


def test_a_half_written_file_is_passed_over_and_a_missing_one_is_named(tmp_path):
    options = {"noisy": True, "limit_train_batches": 2, "keeps_all": True}
    _, whole = here(tmp_path, job=EXACT, **options)
    (newest,), (last,) = tmp_path.rglob("epoch=2-*.ckpt"), tmp_path.rglob("last.ckpt")
    last.unlink()
    newest.write_bytes(newest.read_bytes()[:1000])
    with pytest.warns(UserWarning, match="half written; resuming from .*epoch=1"):
        assert here(tmp_path, job=EXACT, resume="newest", **options)[1]["hash"] == whole["hash"]
    module, trainer = lit.Classifier(True, True, 0.03), lit.make(tmp_path, EXACT)
    with pytest.raises(paft.JobError, match=r"gone\.ckpt cannot be loaded"):
        trainer.fit(module, lit.data(8, 0), lit.data(8, 1), ckpt_path=tmp_path / "gone.ckpt")


def test_it_goes_on_from_a_checkpoint_of_lightnings_that_was_imported(tmp_path):
    options = {"accumulate_grad_batches": 4}
    whole, _ = here(tmp_path / "stock", keeps_all=True, **options)
    (saved,) = (tmp_path / "stock").rglob("epoch=0-*.ckpt")
    odd = {"hyper_parameters": AttributeDict(folder=tmp_path, flags=Namespace(rate=1))}
    torch.save(torch.load(saved) | odd, saved)
    said = CliRunner().invoke(app, ["import", str(saved), str(tmp_path / "imported")]).output
    assert "Imported model, optimizer, scheduler as step 7" in said
    assert "left out: hyper_parameters" in said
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


def test_an_iterable_has_epochs_if_its_length_is_known_and_no_schedule_by_epochs_if_not(tmp_path):
    settings = {"accumulate_grad_batches": 3, "max_steps": 6}
    (stock, _), (ours, trainer) = (
        fitted(tmp_path, torch.utils.data.DataLoader(SizedRows(), batch_size=4), job, **settings)
        for job in (None, {})
    )
    assert trainer.current_epoch == 3
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=1e-5)
    with (
        pytest.warns(UserWarning, match="the whole run is one epoch"),
        pytest.raises(paft.JobError, match="a scheduler that goes by epochs"),
    ):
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


def test_a_second_trainer_with_the_same_folder_trains_its_own_model(tmp_path):
    def sweep(job):
        loaders = lit.data(16, 0), lit.data(16, 1)
        return [fingerprint(fitted(tmp_path, each, job, max_epochs=1)[0]) for each in loaders]

    expected, job = sweep({}), {"checkpoint_dir": tmp_path / "stored"}
    assert sweep(job) == expected and len(set(expected)) == 2
    assert (tmp_path / "stored" / "call-2").is_dir()
    FINISHED.clear()
    assert sweep(job) == expected
    assert not (tmp_path / "stored" / "call-3").exists()


class Counts(callbacks.ModelCheckpoint):
    """It adds to one of the library's, and changes the trainer's and a callback's arguments."""

    def __init__(self):
        super().__init__(save_top_k=0)
        self.validations = self.passes = 0

    def on_after_backward(self, trainer, module):
        self.passes += 1

    def on_validation_end(self, trainer, module):
        self.validations += not trainer.sanity_checking
        if self.validations == 1:
            trainer.gradient_clip_val, trainer.early_stopping_callback.min_delta = 0.01, -1e-9


class Doubles(lit.Classifier):
    def training_step(self, batch, batch_idx):
        batch[0].mul_(2)
        return super().training_step(batch, batch_idx)


def test_what_callbacks_hold_is_state_and_a_batch_that_is_repeated_leaves_no_trace(tmp_path):
    def fit(epochs, patience=9, **job):
        lightning.seed_everything(0, verbose=False)
        used = [Counts(), callbacks.EarlyStopping("val_loss", patience=patience)]
        used.append(callbacks.SpikeDetection(warmup=99))
        strategy = Strategy(exact=True, microbatches=2, **job)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        where = {"accelerator": "cpu", "default_root_dir": tmp_path}
        trainer = lightning.Trainer(
            strategy=strategy, callbacks=used, max_epochs=epochs, **quiet, **where
        )
        trainer.fit(module := Doubles(False, True, 0.03), lit.data(16, 0), lit.data(8, 1))
        held = used[0].validations, used[0].passes, used[1].min_delta, trainer.gradient_clip_val
        figures = {name: float(value) for name, value in trainer.callback_metrics.items()}
        return (fingerprint(module), held, figures), used[1].patience

    whole, _ = fit(4)
    assert whole[1] == (4, 16, -1e-9, 0.01)
    audited = {"checkpoint_dir": tmp_path / "stored", "audit_every": 1}
    fit(2, **audited)
    assert fit(4, patience=20, **audited) == (whole, 20)


class Normed(lit.Classifier):
    def __init__(self, noisy, plateau, rate):
        super().__init__(noisy, plateau, rate)
        self.net.insert(1, torch.nn.BatchNorm1d(32))


class Gathers(lit.Classifier):
    def training_step(self, batch, batch_idx):
        return super().training_step(self.all_gather(batch), batch_idx)


@pytest.mark.parametrize(("named", "kind"), [("sync_batchnorm", Normed), ("all_gather", Gathers)])
def test_what_would_join_the_batches_of_several_processes_is_named(tmp_path, named, kind):
    settings = {"sync_batchnorm": True, "max_epochs": 1}
    fitted(tmp_path, lit.data(16, 0), {}, kind, **settings)
    with pytest.raises(paft.JobError, match=f"cannot honour {named}"):
        fitted(tmp_path, lit.data(16, 0), {"microbatches": 2}, kind, **settings)


def test_it_trains_under_the_other_package_too_and_names_a_version_that_it_cannot_drive(
    tmp_path, monkeypatch
):
    import pytorch_lightning as other

    class Regression(other.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Linear(8, 1)

        def configure_model(self):
            self.meshes = [self.device_mesh and self.device_mesh.mesh_dim_names]

        def training_step(self, batch, _):
            self.log("loss", loss := self.net(batch[0]).square().mean())
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    def fit(strategy, epochs):
        other.seed_everything(0, verbose=False)
        stops = other.callbacks.EarlyStopping("loss", patience=9)
        given = {"max_epochs": epochs, "logger": other.loggers.CSVLogger(tmp_path)}
        trainer = other.Trainer(strategy=strategy, accelerator="cpu", callbacks=stops, **given)
        trainer.fit(module := Regression(), lit.data(16, 0))
        return module, stops.best_score

    stock, best = fit("auto", 3)
    fit(Strategy(checkpoint_dir=tmp_path / "stored"), 1)
    ours, our_best = fit(Strategy(checkpoint_dir=tmp_path / "stored"), 3)
    torch.testing.assert_close((ours.state_dict(), our_best), (stock.state_dict(), best))
    assert ours.meshes == [("data_parallel", "tensor_parallel")]
    assert not torch.distributed.is_initialized()
    monkeypatch.delattr(other.loops._FitLoop, "on_advance_end")
    library.load.cache_clear()
    with pytest.raises(ImportError, match=r"pytorch_lightning .*on_advance_end.* 2\.6\.x work"):
        fit(Strategy(), 1)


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
