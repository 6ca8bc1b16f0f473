"""`GRPOTrainer` and `RLOOTrainer`: like TRL's own without faults, and the same with them."""

import sys

import pytest
import torch
import trl

from paft import events
from paft.fleet.messages import PREEMPTED
from tests import jobs
from tests.integrations import rl

EVALUATES = {"eval_strategy": "steps", "eval_steps": 3}


@pytest.mark.parametrize(
    ("options", "slices"),
    [
        ({"log_completions": True} | EVALUATES, None),
        ({"num_iterations": 2, "beta": 0.1, "scale_rewards": "batch", "loss_type": "bnpo"}, 3),
        ({"lora": True, "beta": 0.1, "use_adaptive_entropy": True, "entropy_target": 9.0}, 1),
        ({"streams": True, "num_iterations": 2, "shuffle_dataset": False}, None),
        ({"kind": "RLOO"} | EVALUATES, None),
        ({"kind": "RLOO", "num_iterations": 2, "normalize_advantages": True, "lora": True}, 3),
    ],
    ids=str,
)
def test_given_the_same_completions_it_trains_and_logs_as_trl_does(
    tmp_path, monkeypatch, options, slices
):
    """Ours stands for two processes, and TRL's one accumulates over the microbatches of both."""
    for kind in (trl.GRPOTrainer, trl.RLOOTrainer):
        monkeypatch.setattr(sys.modules[kind.__module__], "shuffle_sequence_dict", lambda x: x)
    options = options | {"script": True, "max_steps": 8}
    stock = rl.main(
        tmp_path / "stock",
        gradient_accumulation_steps=4,
        steps_per_generation=slices and 2 * slices,
        **options,
    )
    ours = rl.main(
        tmp_path / "ours",
        job={"microbatches": 4},
        gradient_accumulation_steps=2,
        **{"generation_batch_size": 4 * slices} if slices else {},
        **options,
    )
    torch.testing.assert_close(ours.model.state_dict(), stock.model.state_dict(), rtol=0, atol=1e-5)
    assert len(rl.figures(ours)) > 4
    assert rl.figures(ours) == [pytest.approx(each, 1e-4, 1e-6) for each in rl.figures(stock)]
    if options.get("log_completions"):
        assert ours._logs == stock._logs
    items = jobs.Run(tmp_path / "ours", 0, "").records("item")
    assert {len(each["prompts"]) for each in items} == {2 * (slices or 2)}


def here(folder, **options):
    rl.main(str(folder), **options)
    return jobs.Run(folder, 0, "")


def launch(folder, flags=(), **options):
    flags = ["--preload", "tests.integrations.rl", *flags]
    return jobs.run(folder, script=rl.__file__, flags=flags, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"num_iterations": 2, "generation_batch_size": 16, "beta": 0.1, "log_completions": True}
        | {"sync_ref_model": True, "ref_model_sync_steps": 2},
        {"kind": "RLOO", "lora": True},
    ],
    ids=["GRPO with generations that wait", "RLOO with LoRA"],
)
@pytest.mark.slow
def test_kills_the_loss_of_all_and_a_preemption_change_neither_weights_nor_logs(tmp_path, options):
    options = options | EVALUATES | {"gradient_accumulation_steps": 2, "max_steps": 12}
    calm = here(tmp_path / "calm", job={"exact": True, "microbatches": 6}, **options)
    job = {"exact": True, "snapshot_every": 1, "checkpoint_dir": str(tmp_path / "stored")}
    run = launch(
        tmp_path / "faults",
        ["--min-replicas", "3"],
        replicas=3,
        deaths=[("generating", 3)],
        inject=[
            "kill:replica=1,step=4,phase=backward",
            "kill:replica=all,step=7",
            "preempt:step=9",
        ],
        code=PREEMPTED,
        job=job,
        **options,
    )
    assert run.rollbacks and (run.folder / "died-generating-3").exists()
    assert not [note for note in run.events(events.Note) if "SIGTERM" not in note.text]
    items = [[each for each in r.records("item") if each["step"] == 3] for r in (run, calm)]
    assert len({each["replica"] for each in run.records("item")}) > 1
    assert sorted(e["prompts"] for e in items[0]) == sorted(e["prompts"] for e in items[1])
    with pytest.warns(UserWarning, match="goes on with the 6 microbatches"):
        rest = here(tmp_path / "rest", job=job, **options)
    assert min(each["step"] for each in rest.records("item")) > 8
    assert rest.records("end") == calm.records("end")
