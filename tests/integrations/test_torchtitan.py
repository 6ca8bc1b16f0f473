"""torchtitan's debug model on two replicas of two ranks: like four of its own, whatever fails."""

import json
import random
import re
import sys
from importlib import metadata

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from paft import events
from paft.integrations.torchtitan import __main__ as command
from tests import jobs

PACKAGES = jobs.ROOT / ".venv-torchtitan"
SHIM = "tests.integrations.titan"
STEPS = 5
ARGUMENTS = f"""
    --module {SHIM} --config debug --hf_assets_path .. --dataloader.dataset_path ../text
    --training.seq_len 16 --training.local_batch_size 1 --training.global_batch_size 8
    --training.steps {STEPS} --training.mixed_precision_param float32
    --debug.seed 1 --debug.deterministic --checkpoint.enable --checkpoint.interval 4
    --checkpoint.enable_first_step_checkpoint
    --validator.enable --validator.freq 3 --validator.steps 1
    --validator.dataloader.dataset c4_test --validator.dataloader.dataset_path ../text
    --metrics.disable_color_printing --metrics.enable_tensorboard
""".split()


def make_text(folder):
    """So little that every shard is begun again."""
    words, draws = [f"w{number}" for number in range(200)], random.Random(0)
    ids = {word: number for number, word in enumerate(["<s>", "</s>", *words])}
    tokenizer = Tokenizer(models.WordLevel(ids, "</s>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    rows = ({"text": " ".join(draws.choices(words, k=draws.randint(5, 30)))} for _ in range(24))
    (folder / "text").mkdir()
    (folder / "text" / "rows.json").write_text("\n".join(map(json.dumps, rows)))


def train(folder, *words):
    """The run, and the checkpoint that torchtitan wrote at its end."""
    folder.mkdir()
    own = {"HF_HOME": str(folder.parent / "cache"), "HF_HUB_OFFLINE": "1"}
    words = [sys.executable, "-m", *words, *ARGUMENTS]
    run = jobs.finish(
        jobs.start(words, folder, PYTHONPATH=f"{jobs.ROOT}:{PACKAGES}", **own), folder
    )
    dcp_to_torch_save(folder / "outputs" / "checkpoint" / f"step-{STEPS}", folder / "end.pt")
    return run, torch.load(folder / "end.pt", weights_only=False)


def as_job(folder, *faults):
    """It takes over from the stock run, as on CPUs the first weights depend on the sharding."""
    first = folder.parent / "stock" / "outputs" / "checkpoint" / "step-1"
    start = f"--checkpoint.initial_load_path={first}", "--checkpoint.no_initial_load_model_only"
    flags = f"--run-dir run --replicas 2 --min-replicas 2 --replica-size 2 --preload {SHIM}".split()
    flags += [f"--inject={fault}" for fault in faults]
    return train(folder, "paft", "run", *flags, "-m", "paft.integrations.torchtitan", *start)


def tensors(state):
    parts = state | state["optimizer"]
    return {name: value for name, value in parts.items() if isinstance(value, torch.Tensor)}


def logged(run):
    lines = re.findall(r"step: +(\d+) +loss: +(\S+) +grad_norm: +(\S+)", run.output)
    return {(step, at): float(each) for step, *two in lines for at, each in enumerate(two)}


@pytest.mark.slow
@pytest.mark.skipif(not PACKAGES.exists(), reason="scripts/test --all installs torchtitan")
def test_it_trains_as_torchtitan_does_on_four_ranks_and_faults_change_nothing(tmp_path):
    make_text(tmp_path)
    stock, theirs = train(tmp_path / "stock", SHIM, "4")
    calm, ours = as_job(tmp_path / "calm")
    assert not calm.losses and not calm.events(events.Note)
    torch.testing.assert_close(tensors(ours), tensors(theirs), rtol=0, atol=1e-5)
    assert list(logged(calm)) == list(logged(stock))[2:] != []
    assert logged(stock) | logged(calm) == pytest.approx(logged(stock), rel=1e-4)
    assert ours["train_state"]["step"] == STEPS
    assert len(list(calm.folder.rglob("events.out.tfevents.*"))) == 1

    faults = "kill:replica=leader,rank=1,step=3,phase=backward", f"kill:replica=all,step={STEPS}"
    run, after = as_job(tmp_path / "faults", *faults)
    assert (len(run.losses), len(run.rollbacks)) == (3, 1)
    torch.testing.assert_close(tensors(after), tensors(ours), rtol=0, atol=0)
    assert after["train_state"] == ours["train_state"]
    assert logged(run).items() <= logged(calm).items()


def test_a_version_that_it_cannot_drive_is_named_with_those_that_work(monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda _: "0.4.0")
    with pytest.raises(
        SystemExit, match=r"torchtitan 0\.4\.0 \(No module .*; the versions 0\.3\.x work"
    ):
        command.main()


def test_a_jobs_options_stand_among_torchtitans_own():
    words = "--paft.exact True --training.steps 3 --paft.audit-every=5 --paft.resume_from s3://a/b"
    options = {"exact": True, "audit_every": 5, "resume_from": "s3://a/b"}
    assert command.split(words.split()) == (options, ["--training.steps", "3"])
    for wrong, said in [
        ("--paft.exact --debug.seed 1", "needs a value"),
        ("--paft.exactly true", "not an option"),
        ("--paft.microbatches 4", "follows from torchtitan's settings"),
    ]:
        with pytest.raises((TypeError, ValueError), match=said):
            command.split(wrong.split())
