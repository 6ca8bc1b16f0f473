"""A script that changes its dataset during training."""

import functools
import os

import datasets
import pytest
import torch
import transformers
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    StackDataset,
    Subset,
    WeightedRandomSampler,
)

import paft
from paft.integrations.transformers import Trainer
from tests import jobs
from tests.training.data.test_loader import counted

SHARED = {}  # which nothing follows


class Scale:
    def __init__(self, by):
        self.by = by

    def __call__(self, value):
        return value * self.by


class Rows(Dataset):
    value = 1.0

    def __init__(self):
        self.transforms, self.last = [Scale(1.0)], None

    def __len__(self):
        return 8

    def remember(self, index):
        self.last = index

    def __getitem__(self, index):
        self.remember(index)
        return torch.full((4,), self.transforms[0](self.value) * SHARED.get("by", 1))


EDITS = {
    "a number": lambda rows, by: setattr(rows, "value", by),
    "a transform's number": lambda rows, by: setattr(rows.transforms[0], "by", by),
    "a transform": lambda rows, by: setattr(rows, "transforms", [Scale(by)]),
    "a global": lambda _, by: SHARED.update(by=by),
}


def seen_by(steps, edit, *, kind="loader", workers=0, after=(2, 4), rows=None, **options):
    """The value in each step. An epoch has two, and the dataset changes ``after`` some."""
    SHARED.clear()
    model, rows, seen = torch.nn.Linear(4, 1), rows or Rows(), []
    part = Subset(rows, range(8))
    data = paft.Batches(part, batch_size=4, microbatch_size=2, num_workers=workers)
    if kind == "loader":
        data, options["microbatches"] = DataLoader(part, 2, num_workers=workers), 2
    with paft.Job(model, torch.optim.SGD(model.parameters()), data, **options) as job:
        for step in job.steps(steps):
            (value,) = set(counted(step, model, lambda batch: float(batch.mean())))
            seen.append(value)
            if step.number in after:
                EDITS[edit](rows, float(step.number))
    return seen


@pytest.mark.parametrize("edit", EDITS)
def test_loader_workers_see_any_change_between_epochs(edit):
    assert seen_by(6, edit, workers=1) == [1, 1, 2, 2, 4, 4]


@pytest.mark.parametrize("kind", ["loader", "batches"])
@pytest.mark.parametrize("edit", ["a transform's number", "a transform"])
def test_and_a_change_of_an_attribute_from_the_next_step(edit, kind):
    assert seen_by(5, edit, kind=kind, workers=1, after=[3]) == [1, 1, 1, 3, 3]


@pytest.mark.parametrize("kind", ["loader", "batches"])
@pytest.mark.parametrize("edit", ["a number", "a transform's number"])
def test_numbers_are_carried_through_resumes_but_not_into_a_new_run(tmp_path, caplog, edit, kind):
    options = {"kind": kind, "after": [2, 5]}
    parts = [seen_by(steps, edit, checkpoint_dir=tmp_path, **options) for steps in (3, 4, 5, 7)]
    assert parts == [[1, 1, 2], [2], [2], [5, 5]] and not caplog.text
    assert seen_by(9, edit, resume_from=tmp_path, **options) == [1, 1]


@pytest.mark.parametrize("workers", [0, 1])
def test_what_loading_changes_is_not_carried(tmp_path, monkeypatch, workers):
    monkeypatch.setitem(EDITS, "validation", lambda rows, by: (rows[3], setattr(rows, "value", by)))
    seen_by(3, "validation", checkpoint_dir=tmp_path, workers=workers)
    seen_by(3, "a number", checkpoint_dir=tmp_path, workers=1, rows=(rows := Rows()))
    assert (rows.value, rows.last) == (2, None)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("guarded", [False, True])
def test_a_script_may_replace_an_object_in_any_step_beside_a_number(
    tmp_path, caplog, guarded, workers
):
    def run(steps):
        model, rows, seen = torch.nn.Linear(4, 1), Rows(), []
        data = paft.Batches(rows, batch_size=2, microbatch_size=2, num_workers=workers)
        optimizer = torch.optim.SGD(model.parameters())
        with paft.Job(model, optimizer, data, checkpoint_dir=tmp_path) as job:
            for step in job.steps(steps):
                if not guarded or (step.number > 1 and rows.value != 3):
                    rows.transforms = [Scale(5.0 if step.number > 1 else 1.0)]
                    if guarded or step.number == 2:
                        rows.value = 3
                seen += counted(step, model, lambda batch: float(batch.mean()))
        return seen

    assert run(3) + run(4) + run(5) == [1, 15, 15, 15, 15] and not caplog.text


class Pushing(Rows):
    """Its loading names `value` and `clamp` on other objects, and makes `table` once."""

    def clamp(self, by):
        self.value = by

    @functools.cached_property
    def table(self):
        return torch.ones(4)

    def __getitem__(self, index):
        other = Scale(1)
        other.value = self.value
        return (self.table * other.value).clamp(0)


@pytest.mark.parametrize("workers", [0, 1])
def test_only_what_loading_sets_on_the_dataset_itself_is_its_own(
    tmp_path, monkeypatch, caplog, workers
):
    monkeypatch.setitem(EDITS, "setter", lambda rows, by: (rows[0], rows.clamp(by)))
    options = {"checkpoint_dir": tmp_path, "workers": workers}
    parts = [seen_by(steps, "setter", rows=Pushing(), **options) for steps in (3, 4)]
    assert parts == [[1, 1, 2], [2]] and not caplog.text


class Cached(Rows):
    def __init__(self):
        self.cache = {}

    def __getitem__(self, index):
        return self.cache.setdefault(0, torch.full((4,), self.value))


def test_a_cache_that_the_script_empties_is_emptied_in_workers_too(monkeypatch):
    monkeypatch.setitem(EDITS, "reset", lambda rows, by: vars(rows).update(value=by, cache={}))
    assert seen_by(3, "reset", kind="batches", workers=1, rows=Cached()) == [1, 1, 2]


def test_a_dataset_among_too_many_to_follow_still_reaches_workers_between_epochs():
    model, parts, seen = torch.nn.Linear(4, 1), [Rows() for _ in range(300)], []
    loader = DataLoader(Subset(ConcatDataset(parts), [2399]), num_workers=1)
    with paft.Job(model, torch.optim.SGD(model.parameters()), loader) as job:
        for step in job.steps(epochs=3):
            seen += counted(step, model, lambda batch: float(batch.mean()))
            parts[-1].value += 1
    assert seen == [1, 2, 3]


def with_pid(rows):
    return {"pid": [os.getpid()] * len(rows["n"])}


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.slow
def test_workers_outlast_changed_numbers_and_a_format_that_is_put_back(method):
    table, model = datasets.Dataset.from_dict({"n": range(8)}), torch.nn.Linear(4, 1)
    table.set_transform(with_pid)
    rows, seen = Rows(), []
    both = StackDataset(table, rows)
    loader = DataLoader(both, 2, num_workers=1, multiprocessing_context=method)
    with paft.Job(model, torch.optim.SGD(model.parameters()), loader) as job:
        for step in job.steps(4):
            seen += counted(step, model, lambda b: (int(b[0]["pid"][0]), float(b[1].mean())))
            rows.value += 1
            table.set_format("numpy")
            table.set_transform(with_pid)
    assert seen == [(seen[0][0], value) for value in (1, 2, 3, 4)]


def test_an_object_that_cannot_be_carried_is_named(tmp_path, caplog):
    seen_by(3, "a transform", checkpoint_dir=tmp_path)
    assert not caplog.text
    seen_by(4, "a transform", checkpoint_dir=tmp_path)
    assert "the run had replaced dataset.dataset.transforms" in caplog.text


@pytest.mark.parametrize("reweights", [False, True])
def test_a_change_to_a_sampler_is_named_but_not_its_own(recwarn, reweights):
    model, sampler = torch.nn.Linear(4, 1), WeightedRandomSampler([1.0] * 8, 8)
    sampler = sampler if reweights else DistributedSampler(range(8), 1, 0)
    loader = DataLoader(Rows(), 4, sampler=sampler)
    with paft.Job(model, torch.optim.SGD(model.parameters()), loader) as job:
        for step in job.steps(epochs=3):
            counted(step, model, len)
            if reweights:
                sampler.weights = torch.arange(8.0)
            else:
                sampler.set_epoch(step.epoch)
    told = [each for each in recwarn if "the script has changed" in str(each.message)]
    assert len(told) == reweights
    assert all("weights of its WeightedRandomSampler" in str(each.message) for each in told)


class Tokens(Dataset):
    """Each epoch has other rows."""

    epoch = shift = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 8

    def __getitem__(self, index):
        seed = 1000 * self.epoch + 100 * self.shift + index
        row = torch.randint(16, (6,), generator=torch.Generator().manual_seed(seed))
        return {"input_ids": row, "labels": row}


class Curriculum(transformers.TrainerCallback):
    def on_epoch_begin(self, args, state, control, train_dataloader, **_):
        train_dataloader.dataset.shift = round(state.epoch)

    def on_step_end(self, args, state, control, train_dataloader, **_):
        if isinstance(train_dataloader.dataset, IterableDataset):
            train_dataloader.dataset.shift = state.global_step


def tuned(kind, folder, workers=0, rows=Tokens, steps=-1):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=16,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    usual = {"report_to": [], "use_cpu": True, "disable_tqdm": True, "save_strategy": "no"}
    usual |= {"per_device_train_batch_size": 2, "learning_rate": 0.05, "num_train_epochs": 3}
    usual |= {
        "gradient_accumulation_steps": 2,
        "dataloader_num_workers": workers,
        "max_steps": steps,
    }
    model, arguments = (
        transformers.LlamaForCausalLM(config),
        transformers.TrainingArguments(folder, **usual),
    )
    kind(model, arguments, train_dataset=rows(), callbacks=[Curriculum()]).train()
    return model.state_dict()


@pytest.mark.parametrize("workers", [0, 1])
def test_a_trainer_tells_the_dataset_its_epoch_and_follows_a_callback(tmp_path, workers):
    ours, stock = (tuned(kind, tmp_path, workers) for kind in (Trainer, transformers.Trainer))
    torch.testing.assert_close(ours, stock, rtol=0, atol=1e-4)


class Endless(IterableDataset):
    def __iter__(self):
        return iter(Tokens()[index] for index in range(99))


def test_a_change_to_a_trainers_iterable_is_named(tmp_path):
    with pytest.warns(UserWarning, match="has changed shift of its Endless"):
        tuned(Trainer, tmp_path, rows=Endless, steps=2)


CURRICULUM = """
import torch, paft
from torch.utils.data import DataLoader
from tests.notes import Notes
from tests.training.data.test_edits import Rows, counted

rows, model, note = Rows(), torch.nn.Linear(4, 1), Notes(".")
loader, optimizer = DataLoader(rows, 1, num_workers=1), torch.optim.SGD(model.parameters())
with paft.Job(model, optimizer, loader, microbatches=2, exact=True) as job:
    for step in job.steps(epochs=5):
        note("seen", step=step.number, values=counted(step, model, lambda b: float(b.mean())))
        if step.ends_epoch:
            rows.value *= 2
"""


@pytest.mark.slow
def test_a_curriculum_survives_a_heal_and_a_rollback(tmp_path):
    (script := tmp_path / "train.py").write_text(CURRICULUM)
    flags = ["--min-replicas", "2", "--preload", "tests.training.data.test_edits"]
    kills = ["kill:replica=0,step=6", "kill:replica=all,step=15"]
    run = jobs.run(tmp_path, script=script, replicas=2, inject=kills, flags=flags)
    seen = {(each["step"], value) for each in run.records("seen") for value in each["values"]}
    assert run.rollbacks and seen == {(step + 1, 2 ** (step // 4)) for step in range(20)}
