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
    "Accelerate": {"loop": True},
}
SAME, CLOSE = {"rtol": 0, "atol": 0}, {"rtol": 0, "atol": 1e-5}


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
    exact, twice = {"job": {"exact": True, "snapshot_every": 2}}, {"gradient_accumulation_steps": 2}
    setups = {f"stock {name}": each | twice | {"job": None} for name, each in SETUPS.items()}
    setups |= {name: each | twice | exact for name, each in SETUPS.items()}
    setups["at load"] = {"at_load": {"fsdp_size": 2}} | twice | exact
    for name in "Trainer", "at load":
        folder = tmp_path / "calm" / name / "out/checkpoint-3"
        setups[f"resumed {name}"] = setups[name] | {"resume": str(folder)}
    calm = launch(tmp_path / "calm", base, setups)
    for name in *SETUPS, "at load":
        ours, stock = (
            ending(calm, name),
            ending(calm, f"stock {name.replace('at load', 'Trainer')}"),
        )
        torch.testing.assert_close(ours["weights"], stock["weights"], **CLOSE)
        assert ours["logs"] == [pytest.approx(line, rel=1e-4) for line in stock["logs"]]
        final = loaded(calm.folder / name / "final", base)
        torch.testing.assert_close(final, ours["weights"], **SAME)
    for name in "Trainer", "at load":
        resumed = ending(calm, f"resumed {name}")["weights"]
        torch.testing.assert_close(resumed, ending(calm, name)["weights"], **SAME)

    setups = {name: SETUPS[name] | exact for name in ("Trainer", "SFTTrainer with LoRA")}
    places = ("stepped 0.1", 4), ("stepped 0.0", 5), ("stepped 1.0", 5)  # as replica.rank
    deaths = [(f"{name} {place}", step) for name in setups for place, step in places]
    faulty = launch(tmp_path / "faulty", base, setups, replicas=2, deaths=deaths)
    assert (len(faulty.losses), len(faulty.rollbacks)) == (6, 2)
    assert not faulty.events(events.Note) + calm.events(events.Note)
    for name in setups:
        ours, expected = ending(faulty, name), ending(calm, name)
        assert ours["logs"] == expected["logs"]
        torch.testing.assert_close(ours["weights"], expected["weights"], **SAME)
        final = loaded(faulty.folder / name / "final", base)
        torch.testing.assert_close(final, expected["weights"], **SAME)
    # 13 rows are four batches on each of two ranks, whichever replica computes them.
    assert len([each for each in faulty.records("predicted") if each["step"] == 6]) == 2 * 4 * 2
