"""FSDP2 under transformers, TRL and Accelerate: the libraries' result, and the same with faults."""

import peft
import pytest
import torch
import transformers

from paft import events
from tests import jobs
from tests.integrations import fsdp

FLAGS = ["--replica-size", "2", "--preload", "tests.integrations.fsdp"]
FLAGS += ["--preload", "trl.trainer.sft_trainer"]
SETUPS = {
    "Trainer": {"fsdp_config": {"activation_checkpointing": True}},
    "SFTTrainer with LoRA": {"sft": True},
    "distributed_config": {"at_load": {"fsdp_size": 2}},
    "Accelerate": {"loop": True},
}
UNABLE = {"save_only_model": True, "load_best_model_at_end": False}  # with a distributed_config


def launch(folder, base, setups, replicas=1, **options):
    flags = [*FLAGS, "--min-replicas", str(replicas)]
    given = {"base": str(base), "setups": setups, **options}
    return jobs.run(folder, script=fsdp.__file__, replicas=replicas, flags=flags, **given)


def ending(run, name):
    return torch.load(run.folder / name / "end.pt")


def loaded(folder, base):
    if not (folder / "adapter_config.json").exists():
        return transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    return peft.PeftModel.from_pretrained(model, folder).state_dict()


@pytest.mark.slow
def test_two_replicas_lose_a_rank_and_later_all_and_end_as_the_library_does(tmp_path):
    fsdp.write_base(base := tmp_path / "base")
    exact, calm, faulty, deaths = {"exact": True, "snapshot_every": 2}, {}, {}, []
    for name, options in SETUPS.items():
        unable = UNABLE if "at_load" in options else {}
        calm[f"stock {name}"] = options | unable | {"gradient_accumulation_steps": 2, "job": None}
        calm[name] = options | {"gradient_accumulation_steps": 2, "job": exact}
        faulty[name] = options | {"job": exact}
        deaths += [(f"{name} stepped 0.1", 4), (f"{name} stepped 0.0", 7)]
        deaths += [(f"{name} stepped 1.0", 7)]
    for name in "Trainer", "distributed_config":
        calm[f"resumed {name}"] = calm[name] | {
            "resume": str(tmp_path / "calm" / name / "out/checkpoint-3")
        }
    calm = launch(tmp_path / "calm", base, calm)
    faulty = launch(tmp_path / "faulty", base, faulty, replicas=2, deaths=deaths)

    assert len(faulty.rollbacks) == len(SETUPS)
    assert len(faulty.losses) == 3 * len(SETUPS)
    assert not faulty.events(events.Note)
    same = {"rtol": 0, "atol": 0}
    for name in SETUPS:
        ours, stock = ending(calm, name), ending(calm, f"stock {name}")
        assert ours["logs"] == [pytest.approx(line, rel=1e-4) for line in stock["logs"]]
        if name == "distributed_config":
            stock["weights"] = loaded(calm.folder / f"stock {name}/out/checkpoint-6", base)
        torch.testing.assert_close(ours["weights"], stock["weights"], rtol=0, atol=1e-5)
        assert ending(faulty, name)["logs"] == ours["logs"]
        torch.testing.assert_close(ending(faulty, name)["weights"], ours["weights"], **same)
        final = loaded(faulty.folder / name / "final", base)
        torch.testing.assert_close(final, ours["weights"], **same)
        for each in (f"resumed {name}",) if name in ("Trainer", "distributed_config") else ():
            torch.testing.assert_close(ending(calm, each)["weights"], ours["weights"], **same)
    # 13 rows are four batches on each of two ranks, whichever replica computes them.
    predicted = [each for each in faulty.records("predicted") if each["name"] == "Trainer"]
    assert len([each for each in predicted if each["step"] == 9]) == 8
