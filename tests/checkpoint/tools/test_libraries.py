"""What transformers and PEFT write restores into their models, and exports load in them."""

import pytest
import torch
from typer.testing import CliRunner

from paft.checkpoint import Checkpointer, CheckpointError
from paft.cli.checkpoint import app
from tests.checkpoint.tools.test_convert import assert_same, save, url  # noqa: F401

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 16, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
MODELS = {
    "GPTNeoXForCausalLM": TEXT,
    "MixtralForCausalLM": TEXT | {"num_key_value_heads": 2, "num_local_experts": 11},
    "ViTForImageClassification": SIZES | {"image_size": 4, "patch_size": 2},
    "LlamaForCausalLM": TEXT,
}
ADAPTERS = {
    "lora": lambda: peft.LoraConfig(
        r=2, target_modules=["q_proj", "embed_tokens"], modules_to_save=["norm"], use_dora=True
    ),
    "ia3": lambda: peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[]),
    "prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
}


def command(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def made(name="LlamaForCausalLM", seed=0):
    torch.manual_seed(seed)
    kind = getattr(transformers, name)
    return kind(kind.config_class(**MODELS[name]))


def trained(model, seed):
    torch.manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter)
    return model


@pytest.mark.parametrize("name", list(MODELS)[:3])
def test_keys_that_transformers_converts_come_in_and_go_out(url, tmp_path, name):  # noqa: F811
    model, fresh = made(name), made(name, seed=1)
    model.save_pretrained(tmp_path / "old")
    command("import", tmp_path / "old", url)
    holder = torch.nn.ModuleDict({"inner": torch.nn.DataParallel(fresh)})
    Checkpointer(url).restore({"model": holder})
    assert_same(fresh.state_dict(), model.state_dict())

    save(f"{url}-new", {"model": model})
    command("export", f"{url}-new", tmp_path / "out")
    model.config.save_pretrained(tmp_path / "out")
    assert_same(type(model).from_pretrained(tmp_path / "out").state_dict(), model.state_dict())


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_comes_in_and_goes_out(url, tmp_path, kind):  # noqa: F811
    model, fresh = (trained(peft.get_peft_model(made(), ADAPTERS[kind]()), n) for n in (1, 2))
    model.save_pretrained(tmp_path / "old")
    assert "without its base model" in command("import", tmp_path / "old", url)
    Checkpointer(url).restore({"model": fresh})
    assert_same(fresh.state_dict(), model.state_dict())

    if kind == "lora":  # what is trained beside the adapter goes along
        trained(model.get_base_model().lm_head.requires_grad_(), 3)
    save(f"{url}-new", {"model": torch.nn.DataParallel(model)})
    command("export", f"{url}-new", tmp_path / "out")
    loaded = peft.PeftModel.from_pretrained(made(), tmp_path / "out")
    assert_same(loaded.state_dict(), model.state_dict())
    assert "load_model" in command("export", f"{url}-new", tmp_path / "whole.safetensors")


@pytest.mark.parametrize("names", [["mine"], ["default", "other"]])
def test_named_adapters_are_in_subfolders(url, tmp_path, names):  # noqa: F811
    def build(seed):
        model = peft.get_peft_model(made(), peft.LoraConfig(r=2), names[0])
        for name in names[1:]:
            model.add_adapter(name, peft.LoraConfig(r=3))
        return trained(model.set_requires_grad(names) or model, seed)

    model, fresh = build(1), build(2)
    save(url, {"model": model})
    command("export", url, tmp_path / "out")
    model.save_pretrained(tmp_path / "old")
    ours, theirs = (
        sorted(path.relative_to(folder) for path in folder.rglob("adapter_*"))
        for folder in (tmp_path / "out", tmp_path / "old")
    )
    assert ours == theirs
    command("import", tmp_path / "old", f"{url}-new")
    Checkpointer(f"{url}-new").restore({"model": fresh})
    assert_same(fresh.state_dict(), model.state_dict())


def test_an_adapter_that_transformers_itself_holds(url, tmp_path):  # noqa: F811
    model, fresh = made(), made()
    for seed, each in enumerate((model, fresh)):
        each.add_adapter(peft.LoraConfig(r=2))
        trained(each, seed)
    model.save_pretrained(tmp_path / "old")
    command("import", tmp_path / "old", url)
    Checkpointer(url).restore({"model": fresh})
    assert_same(fresh.state_dict(), model.state_dict())
    with pytest.raises(CheckpointError, match="lora_A"):
        Checkpointer(url).restore({"model": made()})

    save(f"{url}-new", {"model": model})
    command("export", f"{url}-new", tmp_path / "out")
    loaded = peft.PeftModel.from_pretrained(made(), tmp_path / "out").get_base_model()
    assert_same(loaded.state_dict(), model.state_dict())
