"""What other tools really write imports whole, or the import says what it left out."""

import json
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from typer.testing import CliRunner

from paft import checkpoint
from paft.checkpoint import Checkpointer, CheckpointError
from paft.checkpoint.tools.importing import read_source
from paft.cli.checkpoint import app
from tests.checkpoint.states import Net, assert_same, training

transformers = pytest.importorskip("transformers")


def imported(source, url, *flags):
    result = CliRunner().invoke(app, ["import", str(source), url, *flags], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stderr


def gpt(seed):
    torch.manual_seed(seed)
    config = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    return transformers.GPT2LMHeadModel(config)


def trainer(model, folder):
    arguments = transformers.TrainingArguments(
        folder, max_steps=2, save_steps=2, use_cpu=True, report_to=[], disable_tqdm=True
    )
    samples = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 8
    made = transformers.Trainer(model, arguments, train_dataset=samples)
    made.create_optimizer_and_scheduler(2)
    return made, {"model": model, "optimizer": made.optimizer, "scheduler": made.lr_scheduler}


def test_a_trainers_folder_restores_with_its_step_and_tied_weights(url, tmp_path):
    source, state = trainer(gpt(0), tmp_path / "lr=[0.1]")
    source.train()
    said = imported(tmp_path / "lr=[0.1]" / "checkpoint-2", url)
    assert "rng_state.pth" in said and "training_args.bin" in said and "optimizer" not in said
    _, fresh = trainer(gpt(1), tmp_path)
    assert Checkpointer(url).restore(fresh) == 2
    assert_same(fresh, state | {"scheduler": source.lr_scheduler})

    said = imported(tmp_path / "lr=[0.1]" / "checkpoint-2" / "model.safetensors", f"{url}/file")
    assert "optimizer.pt, scheduler.pt; import the folder" in said


@pytest.mark.parametrize("safe", [True, False])
def test_accelerates_folder_gives_every_model_optimizer_and_registered_object(url, tmp_path, safe):
    accelerate = pytest.importorskip("accelerate")

    def build(seed, steps):
        first, second = training(seed, steps), training(seed + 1, steps)
        extra = {"custom_checkpoint_0": nn.Linear(1, 1)}
        return first | {f"{name}_1": value for name, value in second.items()} | extra

    state, fresh = build(0, 2), build(5, 0)
    accelerator = accelerate.Accelerator(cpu=True)
    *prepared, custom = state.values()
    accelerator.prepare(*prepared)
    accelerator.register_for_checkpointing(custom)
    accelerator.save_state(tmp_path, safe_serialization=safe)
    torch.save(torch.amp.GradScaler("cpu").state_dict(), tmp_path / "scaler.pt")
    assert imported(tmp_path, url).strip().endswith("left out: random_states_0.pkl")
    assert Checkpointer(url).restore(fresh) == 0
    assert_same(fresh, state)
    assert checkpoint.load(url)["scaler"]["scale"] == 65536


@pytest.mark.parametrize("index", ["index.json", "index.fp16.json"])
def test_pickled_shards_are_joined_and_must_be_complete(tmp_path, index):
    weights, told = {"a": torch.ones(2), "b": torch.zeros(3)}, []
    files = {key: f"pytorch_model-0000{at}-of-00002.bin" for at, key in enumerate(weights, 1)}
    for key, name in files.items():
        torch.save({key: weights[key]}, tmp_path / name)
    (tmp_path / f"pytorch_model.bin.{index}").write_text(json.dumps({"weight_map": files}))
    assert_same(read_source(tmp_path, tell=told.append), {"model": weights})
    assert not told
    read_source(tmp_path / files["a"], tell=told.append)
    assert "the others are left out" in told[0]
    torch.save({}, tmp_path / files["b"])
    with pytest.raises(CheckpointError, match="lacks b"):
        read_source(tmp_path)


def test_a_part_that_needs_pickle_stops_the_import_unless_it_is_skipped(tmp_path):
    torch.save(nn.Linear(1, 1).state_dict(), tmp_path / "pytorch_model.bin")
    torch.save({"rule": nn.ReLU()}, tmp_path / "scheduler.pt")
    with pytest.raises(CheckpointError, match="--skip scheduler"):
        read_source(tmp_path)
    told = []
    state = read_source(tmp_path, entry="policy", skip=["scheduler"], tell=told.append)
    assert list(state) == ["policy"] and told == ["left out: scheduler.pt"]


def test_wrappers_at_any_depth_are_told_from_a_child_that_is_named_module(url, tmp_path):
    def build(seed, wrap):
        torch.manual_seed(seed)
        own = nn.ModuleDict({"module": nn.Linear(2, 2)})
        return nn.Sequential(wrap(Net()), own)

    def wrapped(module):
        return nn.DataParallel(torch.compile(checkpoint_wrapper(module)))

    torch.save({"nets": OrderedDict(a=build(0, wrapped).state_dict())}, tmp_path / "m.pt")
    imported(tmp_path / "m.pt", url)
    for wrap in (wrapped, lambda module: module):
        model = build(1, wrap)
        Checkpointer(url).restore({"nets": {"a": model}})
        assert_same(model, build(0, wrap))
