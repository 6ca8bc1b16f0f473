"""The examples on `job.map`, with a tiny model that knows their words."""

import runpy
import sys

import pytest
import safetensors.torch
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from paft.fleet.messages import PREEMPTED
from tests import jobs
from tests.examples.test_trainers import run_here, source

WORDS = "apple bird boat book bread chair cloud door fish horse king lamp moon river stone tree"
# Dies once, in the middle of a step's rollouts.
DIES = """
def roll_out(number, own=roll_out):
    from tests.notes import Notes
    Notes(".", [("generating", 9)]).may_die("generating", number)
    return own(number)
"""


@pytest.fixture
def tiny(tmp_path):
    words = {word: number for number, word in enumerate(["<end>", *WORDS.split()])}
    coder = Tokenizer(models.WordLevel(words, unk_token="<end>"))
    coder.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=coder, eos_token="<end>")
    sizes = {"vocab_size": len(words), "n_embd": 16, "n_layer": 1, "n_head": 2}
    torch.manual_seed(0)
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    for each in tokenizer, transformers.GPT2LMHeadModel(config):
        each.save_pretrained(tmp_path / "tiny")
    return tmp_path / "tiny"


def adapter(folder):
    weights = safetensors.torch.load_file(folder / "adapter_model.safetensors")
    assert all(each.any() for each in weights.values())  # half of them start at zero
    return weights


def launch(words, folder, code=0):
    command = [sys.executable, "-m", "paft", "run", "--run-dir", "run", *map(str, words)]
    return jobs.finish(jobs.start(command, folder), folder, code)


@pytest.mark.slow
def test_the_grpo_loop_ends_alike_through_every_kind_of_fault(tmp_path, monkeypatch, tiny):
    words, text = ["--model", tiny, "--steps", 12], source("grpo_loop")
    run_here(text, [*words, "--output", tmp_path / "calm"], monkeypatch)
    (tmp_path / "loop.py").write_text(text.replace("\nwith paft.Job", f"{DIES}\nwith paft.Job"))
    words += ["--checkpoint-dir", tmp_path / "stored", "--output", tmp_path / "faults"]
    faults = "kill:replica=1,step=5,phase=backward", "kill:replica=all,step=7", "preempt:step=9"
    flags = ["--replicas", 2, "--min-replicas", 2, "--preload", "peft"]
    flags += ["--preload", "transformers.models.gpt2.modeling_gpt2"]
    flags += [word for fault in faults for word in ("--inject", fault)]
    run = launch([*flags, "loop.py", *words], tmp_path, PREEMPTED)
    assert run.rollbacks and len(run.losses) == 4
    run_here(text, words, monkeypatch)
    calm, faulty = adapter(tmp_path / "calm"), adapter(tmp_path / "faults")
    torch.testing.assert_close(faulty, calm, rtol=0, atol=0)


@pytest.mark.slow
def test_the_grpo_trainers_example_trains_its_adapter(tmp_path, monkeypatch, tiny):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    run_here(source("trl_grpo"), ["--model", tiny, "--steps", 3, "--output", tmp_path], monkeypatch)
    adapter(tmp_path)


@pytest.mark.slow
def test_the_contrastive_recipe_trains_as_one_backward_pass_over_the_whole_batch(tmp_path):
    recipe = runpy.run_path(path := jobs.ROOT / "examples" / "contrastive.py")
    torch.manual_seed(0)
    model, parts = recipe["Towers"](), recipe["PARTS"]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step in range(10):
        pairs = [recipe["embed"](model, step * parts + part) for part in range(parts)]
        optimizer.zero_grad()
        recipe["contrast"](model, torch.cat(pairs)).backward()
        optimizer.step()
    flags = ["--replicas", 3, "--min-replicas", 3, "--inject", "kill:replica=1,step=4"]
    assert launch([*flags, path, "--steps", 10], tmp_path).losses
    weights = torch.load(tmp_path / "towers.pt")
    torch.testing.assert_close(weights, model.state_dict(), rtol=0, atol=1e-5)
