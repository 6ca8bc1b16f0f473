"""`GRPOTrainer` and `RLOOTrainer`: like TRL's own without faults, and the same with them."""

import sys

import pytest
import torch
import trl
from PIL import Image

import paft
from paft import events
from paft.checkpoint.internal import image
from paft.fleet.messages import PREEMPTED
from paft.integrations.calls import FINISHED
from paft.integrations.trl.pictures import packed, unpacked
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
    options = options | {"canned": True, "max_steps": 8}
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
    FINISHED.clear()  # it stands for a launch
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
    with pytest.warns(UserWarning, match="6 microbatches"):
        rest = here(tmp_path / "rest", job=job, **options)
    assert min(each["step"] for each in rest.records("item")) > 8
    assert rest.records("end") == calm.records("end")


@pytest.mark.slow
def test_sharded_replicas_train_as_trl_does_through_a_heal_and_a_rollback(tmp_path):
    """With one width for all prompts, it does not matter which of them are padded together."""
    options = {"canned": True, "pad_to_multiple_of": 8, "num_iterations": 2, "beta": 0.1}
    options |= {"scale_rewards": "batch", "max_steps": 7, "logging_steps": 1}
    stock = here(tmp_path / "stock", gradient_accumulation_steps=8, **options)
    run = launch(
        tmp_path / "ranks",
        ["--replica-size", "2", "--min-replicas", "2"],
        replicas=2,
        inject=["kill:replica=1,rank=1,step=2", "kill:replica=all,step=7"],
        job={"exact": True, "snapshot_every": 1},
        gradient_accumulation_steps=2,
        fsdp=True,
        **options | EVALUATES,
    )
    assert run.rollbacks and run.events(events.Healed) and not run.events(events.Note)
    torch.testing.assert_close(run.weights, stock.weights, rtol=0, atol=1e-5)
    ours, theirs = (
        [line["reward"] for line in each.records("end")[0]["logs"] if "reward" in line]
        for each in (run, stock)
    )
    assert ours == pytest.approx(theirs)


def test_an_override_sees_the_whole_batch_and_a_rollout_func_the_rows_of_an_item(tmp_path):
    def roll_out(prompts, _):
        asked.append(len(prompts))
        ids = [[number + 2, 1] for number in range(len(prompts))]
        return {"prompt_ids": [[5]] * len(ids), "completion_ids": ids, "logprobs": None}

    options = {"job": {"microbatches": 4}, "gradient_accumulation_steps": 2, "max_steps": 2}
    trainer, asked = rl.make(tmp_path / "run", **options), []

    class Own(type(trainer)):
        rollout_size = 3

        def _generate_and_score_completions(self, inputs):
            output = super()._generate_and_score_completions(inputs)
            self.seen.append((len(inputs), len(output["advantages"])))
            return output

    trainer.__class__, trainer.rollout_func, trainer.seen = Own, roll_out, []
    trainer.train()
    assert asked == [3, 3, 2] * 2
    assert trainer.seen == [(8, 8)] * 2


def test_a_group_may_span_replicas_but_not_generations(tmp_path, monkeypatch):
    with monkeypatch.context() as launched:
        launched.setenv("PAFT_REPLICA", "0")
        trainers = [rl.make(tmp_path / "run", job={"microbatches": n}, max_steps=1) for n in (2, 3)]
    trainers[0].train()
    first, second = (each["prompts"] for each in jobs.Run(tmp_path / "run", 0, "").records("item"))
    assert first == second == first[:1] * 2
    with pytest.raises(ValueError, match="generates 6 completions at a time, which is not a mul"):
        trainers[1].train()


def test_what_cannot_be_shared_is_refused(tmp_path):
    options = {"gradient_accumulation_steps": 2, "job": {"microbatches": 4}}
    trainer = rl.make(tmp_path / "run", accelerator_config={"split_batches": True}, **options)
    with pytest.raises(paft.JobError, match="cannot honour split_batches"):
        trainer.train()
    trainer = rl.make(tmp_path / "run", **options)
    trainer.args.use_vllm, trainer.args.vllm_mode = True, "server"
    with pytest.raises(paft.JobError, match="cannot honour vllm_mode='server'"):
        trainer.train()


def test_a_trl_that_lacks_what_is_replaced_is_named(tmp_path, monkeypatch):
    monkeypatch.delattr("trl.GRPOTrainer._calculate_rewards")
    with pytest.raises(ImportError, match=r"has no _calculate_rewards.* 1\.21\.x work"):
        rl.make(tmp_path, job={}, gradient_accumulation_steps=2).train()


def test_pictures_travel_without_loss():
    picture = Image.effect_noise((9, 7), 50).convert("RGBA")
    sent = image.to_bytes(packed({"images": [[picture], None], "ids": [[1, 2]]}))
    (arrived,), none = unpacked(image.from_bytes(sent))["images"]
    assert (arrived.size, arrived.tobytes(), none) == (picture.size, picture.tobytes(), None)
