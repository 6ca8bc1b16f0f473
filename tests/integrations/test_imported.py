"""A trainer goes on from an import of a stock run's checkpoint."""

import lightning
import peft
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint
from torch.utils.data import DataLoader

from paft import JobError
from paft.checkpoint import CheckpointError
from paft.integrations.lightning import Strategy
from paft.integrations.transformers import Trainer
from tests.checkpoint.tools.test_libraries import command, made

BEST = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}


def rows(low, high):
    tokens = torch.randint(low, high, (12, 6), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in tokens]


def train(make, folder, settings, resume=None, **options):
    usual = {"max_steps": 6, "save_steps": 2, "learning_rate": 0.05, "use_cpu": True}
    usual |= {"per_device_train_batch_size": 2, "report_to": [], "disable_tqdm": True}
    arguments = transformers.TrainingArguments(folder, **usual | settings)
    # Training on other tokens only makes the held-out loss worse, so the best step is the first.
    data = {"train_dataset": rows(3, 8), "eval_dataset": rows(8, 16)}
    trainer = (Trainer if options else transformers.Trainer)(make(), arguments, **data, **options)
    trainer.train(resume)
    return trainer


def assert_close(ours, theirs):
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (lambda: peft.get_peft_model(made(), peft.LoraConfig(r=2, task_type="CAUSAL_LM")), BEST),
        (lambda: made("GPTNeoXForCausalLM"), {}),
        (made, {"save_only_model": True}),
    ],
    ids=["the best adapter is past", "renamed keys", "weights alone"],
)
def test_the_trainer_ends_as_the_stock_one(tmp_path, make, settings):
    stock, source = train(make, tmp_path / "stock", settings), tmp_path / "stock" / "checkpoint-4"
    if "save_only_model" in settings:  # which goes on with a new optimizer
        stock = train(make, tmp_path / "again", settings, str(source))
    command("import", source, tmp_path / "job")
    ours = train(make, tmp_path / "ours", settings, checkpoint_dir=tmp_path / "job")
    assert_close(ours.model, stock.model)
    assert ours.state.best_global_step == (2 if settings is BEST else None)
    assert len(ours.state.log_history) == len(stock.state.log_history)


@pytest.mark.parametrize("imports", [False, True], ids=["resumed", "imported"])
def test_another_global_batch_than_the_stock_runs_does_not_pass_unseen(tmp_path, caplog, imports):
    epochs = {"max_steps": -1, "num_train_epochs": 2}
    stock, source = train(made, tmp_path / "stock", epochs), tmp_path / "stock" / "checkpoint-4"

    def go_on(microbatches):
        folder = tmp_path / str(microbatches)
        if imports:
            command("import", source, folder / "job")
        options = {"microbatches": microbatches, "checkpoint_dir": folder / "job"}
        return train(made, folder, epochs, None if imports else str(source), **options)

    assert_close(go_on(1).model, stock.model)
    assert "global batch" not in caplog.text
    go_on(2)
    assert (
        "at epoch 0.67, but with 2 microbatches a step the job goes on from epoch 1.33"
        in caplog.text
    )
    for microbatches in 3, 6:  # which end at its step, and before it
        with pytest.raises(
            CheckpointError if imports else JobError,
            match=r"step 4 is past the end.* seems to be 1",
        ):
            go_on(microbatches)


class Counting(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.epochs = torch.nn.Linear(2, 1), 0

    def training_step(self, batch):
        return (self.layer(batch) - self.epochs).square().mean()

    def on_train_epoch_start(self):
        self.epochs += 1

    def on_save_checkpoint(self, checkpoint):
        checkpoint["epochs"] = self.epochs

    def on_load_checkpoint(self, checkpoint):
        self.epochs = checkpoint["epochs"]

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)


def test_lightnings_hooks_and_its_average_get_their_state_back(tmp_path):
    def fit(*callbacks, **settings):
        settings |= {"max_epochs": 3, "logger": False, "enable_progress_bar": False}
        settings |= {"enable_checkpointing": bool(callbacks), "accelerator": "cpu"}
        trainer = lightning.Trainer(
            callbacks=[EMAWeightAveraging(decay=0.8), *callbacks], **settings
        )
        trainer.fit(module := Counting(), DataLoader(torch.arange(12.0).view(6, 2) / 12, 2))
        return module

    stock = fit(ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1))
    command("import", tmp_path / "epoch=1.ckpt", tmp_path / "job")
    assert_close(fit(strategy=Strategy(checkpoint_dir=tmp_path / "job")), stock)


@pytest.mark.parametrize("imports", [False, True], ids=["resumed", "imported"])
def test_lightning_names_another_global_batch_and_a_loader_that_ddp_shuffles(
    tmp_path, caplog, recwarn, imports
):
    def fit(*callbacks, start=None, **settings):
        settings |= {"max_epochs": 4, "logger": False, "enable_progress_bar": False}
        settings |= {"enable_checkpointing": bool(callbacks), "accelerator": "cpu"}
        trainer = lightning.Trainer(callbacks=list(callbacks), **settings)
        trainer.fit(module := Counting(), DataLoader(torch.ones(8, 2), 2), ckpt_path=start)
        return module

    def go_on(microbatches):
        folder = tmp_path / str(microbatches)
        if imports:
            command("import", source, folder)
        strategy = Strategy(checkpoint_dir=folder, microbatches=microbatches)
        return fit(start=None if imports else source, strategy=strategy)

    def says_unshuffled():
        return any("paft keeps its order" in str(each.message) for each in recwarn)

    stock = fit(ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1))
    source = tmp_path / "epoch=0.ckpt"
    assert_close(go_on(1), stock)
    assert "global batch" not in caplog.text and not says_unshuffled()
    go_on(3)
    assert "its step is at epoch 2.00" in caplog.text and says_unshuffled()
    with pytest.raises(JobError, match=r"its step is at epoch 4\.00"):
        go_on(4)


class Validated(Counting):
    def training_step(self, batch):
        return (self.layer(batch) - self.current_epoch).square().mean()

    def validation_step(self, batch):
        self.log("loss", self.layer(batch).mean())


@pytest.mark.parametrize("length", [{"max_steps": 6}, {"max_epochs": 3}], ids=str)
@pytest.mark.parametrize(
    "moment",
    [{}, {"save_on_train_epoch_end": False}, {"every_n_train_steps": 1}],
    ids=["an epoch's end", "validation's end", "every step"],
)
def test_lightning_goes_on_from_a_checkpoint_of_any_moment(tmp_path, length, moment):
    def fit(*callbacks, start=None, **settings):
        settings |= {"logger": False, "enable_progress_bar": False, "accelerator": "cpu"}
        settings |= {"enable_checkpointing": bool(callbacks), "accumulate_grad_batches": 2}
        trainer = lightning.Trainer(callbacks=list(callbacks), **settings, **length)
        loader = DataLoader(torch.arange(12.0).view(6, 2) / 12, 2)
        trainer.fit(module := Validated(), loader, loader, ckpt_path=start)
        return module

    stock = fit(ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **moment))
    for start in sorted(tmp_path.glob("*.ckpt"))[:2]:
        assert_close(fit(start=start, strategy=Strategy()), stock)
