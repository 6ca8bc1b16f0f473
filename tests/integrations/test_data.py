"""The data that trainers are given: samplers, iterables, loaders, and another batch size."""

import threading

import datasets
import lightning
import pytest
import torch
import transformers
from torch.utils.data import DataLoader, IterableDataset
from torchdata import nodes

from paft.integrations.lightning import Strategy
from paft.integrations.transformers import FaultTolerant

ROWS = [{"x": [n / 40, 1.0], "n": n} for n in range(40)]


class Model(lightning.LightningModule):
    """For both trainers. Its weights tell the samples of each step, and their order."""

    def __init__(self):
        super().__init__()
        self.weight, self.validations = torch.nn.Parameter(torch.ones(2)), 0

    def forward(self, x, n):
        return {"loss": (x @ self.weight - n.sin()).square().mean()}

    def training_step(self, batch, _):
        return self(**batch)

    def validation_step(self, batch, _):
        self.validations += 1

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def collate(rows):
    return transformers.default_data_collator(rows)


class Crash(Exception):
    pass


class OfTransformers(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, args, state, *_, **__):
        Crasher().on_before_optimizer_step(state)


class Crasher(lightning.Callback):
    step = None

    def on_before_optimizer_step(self, trainer, *_):
        if trainer.global_step == Crasher.step:
            raise Crash


def under_transformers(folder, loader, job, accumulation=2, steps=-1, epochs=1):
    class Stock(transformers.Trainer):
        def get_train_dataloader(self):
            return self.accelerator.prepare(loader)

    args = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=getattr(loader, "batch_size", None) or 2,
        gradient_accumulation_steps=accumulation,
        max_steps=steps,
        num_train_epochs=epochs,
        learning_rate=0.1,
        optim="sgd",
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
    )
    kind = Stock if job is None else type("Ours", (FaultTolerant, Stock), {})
    trainer = kind(Model(), args, train_dataset=ROWS, callbacks=[OfTransformers()], **job or {})
    trainer.train()
    return [*trainer.model.weight.tolist(), trainer.state.global_step, trainer.state.epoch]


def under_lightning(folder, loader, job, accumulation=2, steps=-1, epochs=1):
    trainer = lightning.Trainer(
        strategy="auto" if job is None else Strategy(seed=0, **job),
        accumulate_grad_batches=accumulation,
        max_steps=steps,
        max_epochs=epochs,
        callbacks=[Crasher()],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
    )
    trainer.fit(model := Model(), loader, DataLoader([0]))
    assert job is None or steps > 0 or model.validations == epochs
    return [*model.weight.tolist(), trainer.global_step]


@pytest.fixture(params=[under_transformers, under_lightning])
def train(request, tmp_path):
    def train(loader, job=None, **options):
        return pytest.approx(request.param(tmp_path, loader, job, **options), abs=1e-5)

    def resumed(first, second, at, halved=False, **options):
        job, Crasher.step = {"checkpoint_dir": tmp_path / "job", "checkpoint_every": 1}, at
        with pytest.raises(Crash):
            train(first, job, **options)
        Crasher.step = None
        return train(second, job, accumulation=4 if halved else 2, **options).expected

    train.resumed = resumed
    yield train
    Crasher.step = None


class Estimated:
    """Its epochs are shorter than it says, and then longer."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    @property
    def sampler(self):  # where Lightning looks for set_epoch
        return type("Sampler", (), {"set_epoch": self.set_epoch})

    def __len__(self):
        return 8

    def __iter__(self):
        return ([2 * n + self.epoch, n] for n in range((4, 10, 6)[self.epoch % 3]))


@pytest.mark.slow
def test_a_sampler_whose_length_is_an_estimate_has_the_librarys_epochs(train):
    def make():
        return DataLoader(ROWS, batch_sampler=Estimated(), collate_fn=collate)

    assert train.resumed(make(), make(), at=3, epochs=3) == train(make(), epochs=3)


class Locked(IterableDataset):
    """It has no state."""

    def __init__(self):
        self.lock = threading.Lock()

    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        return iter(ROWS[20 * info.id :][:20] if info else ROWS)


def shuffled():
    return datasets.Dataset.from_list(ROWS).to_iterable_dataset(4).shuffle(seed=1, buffer_size=8)


@pytest.mark.parametrize("make, steps", [(lambda: ROWS, -1), (Locked, 5), (shuffled, 5)])
@pytest.mark.slow
def test_a_resume_at_half_the_batch_size_ends_as_the_library_does(train, make, steps):
    whole, half, again = (DataLoader(make(), size, collate_fn=collate) for size in (4, 2, 4))
    options = {"steps": steps, "epochs": 2}
    assert train.resumed(whole, half, at=3, halved=True, **options) == train(again, **options)


def with_workers():
    return DataLoader(Locked(), 4, collate_fn=collate, num_workers=2)


def of_nodes():
    return nodes.Loader(nodes.Mapper(nodes.Batcher(nodes.IterableWrapper(ROWS), 4), collate))


@pytest.mark.parametrize("make", [with_workers, of_nodes])
@pytest.mark.slow
def test_a_loader_that_is_read_in_order_keeps_the_librarys_order(train, make):
    assert train.resumed(make(), make(), at=2, steps=4) == train(make(), steps=4)
