"""`Trainer` and `SFTTrainer`: like the library's own without faults, and the same with them."""

import copy
import shutil
import sys

import pytest
import torch
import transformers
import trl

import paft
from paft import events
from paft.control.addresses import reserve_port
from paft.integrations.calls import FINISHED
from paft.integrations.transformers import Trainer
from tests import jobs
from tests.integrations import hf
from tests.notes import fingerprint

PRELOAD = ["--preload", "tests.integrations.hf", "--preload", "trl.trainer.sft_trainer"]
EXACT = {"exact": True}
BEST = {
    "num_train_epochs": 9,
    "learning_rate": 0.03,
    "eval_strategy": "steps",
    "eval_steps": 3,
    "save_strategy": "steps",
    "save_steps": 3,
    "save_total_limit": 2,
    "load_best_model_at_end": True,
}


def here(folder, **options):
    FINISHED.clear()  # it stands for a launch
    hf.main(str(folder), **options)
    return jobs.Run(folder, 0, "")


def ending(run):
    return {name: value for name, value in run.records("end")[-1].items() if name != "replica"}


def last_weights(run):
    """After the last step, and before the best model is loaded."""
    return max(run.records("step"), key=lambda each: each["step"])["hash"]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"kind": "own loss"},
        {"kind": "sft"},
        {"label_smoothing_factor": 0.1, "lr_scheduler_type": "cosine", "warmup_steps": 2},
        {"train_sampling_strategy": "random", "dataloader_num_workers": 1},
        {"streams": True, "max_steps": 5},
    ],
    ids=str,
)
@pytest.mark.slow
def test_it_trains_and_logs_as_the_library_does_over_epochs_that_end_short(tmp_path, options):
    options = options | {"gradient_accumulation_steps": 4}
    stock = hf.main(tmp_path / "stock", **options)
    ours = hf.main(tmp_path / "ours", job={}, **options)
    torch.testing.assert_close(ours.model.state_dict(), stock.model.state_dict(), rtol=0, atol=1e-5)
    assert len(hf.figures(ours)) > 2
    assert hf.figures(ours) == [pytest.approx(line, rel=1e-4) for line in hf.figures(stock)]
    assert getattr(ours, "calls", 0) == getattr(stock, "calls", 0)
    assert ours.args.gradient_accumulation_steps == 4


@pytest.mark.parametrize(
    "options",
    [
        {"kind": "own loss", "train_sampling_strategy": "group_by_length", "bf16": True},
        {"kind": "sft"},
    ],
    ids=["Trainer", "SFTTrainer with LoRA"],
)
@pytest.mark.slow
def test_faults_change_neither_the_weights_nor_the_logs_nor_the_best_model(tmp_path, options):
    options = options | BEST | {"noisy": True, "gradient_accumulation_steps": 2}
    calm = here(tmp_path / "calm", job=EXACT | {"microbatches": 6}, **options)
    best = int(ending(calm)["best"].partition("-")[2])
    assert 3 <= best < ending(calm)["counts"][1] < 45  # it stopped early
    deaths = [("evaluated", best), ("evaluating", best + 3)]
    kills = ["kill:replica=1,step=2,phase=backward", "kill:replica=all,step=5"]
    job, flags = EXACT | {"snapshot_every": 3}, [*PRELOAD, "--min-replicas", "2"]
    run = jobs.run(
        tmp_path / "faults",
        script=hf.__file__,
        replicas=3,
        flags=flags,
        inject=kills,
        job=job,
        deaths=deaths,
        **options,
    )
    assert run.rollbacks
    assert len(list(run.folder.glob("died-*"))) == 2
    assert not run.events(events.Note) and "torch.distributed.launch" not in run.output
    assert ending(run) == ending(calm)
    assert last_weights(run) == last_weights(calm) != ending(calm)["hash"]
    kept = [
        sorted(path.name for path in (each.folder / "out").glob("check*")) for each in (run, calm)
    ]
    assert kept[0] == kept[1]
    if options["kind"] != "sft":
        final = transformers.AutoModelForCausalLM.from_pretrained(run.folder / "final")
        assert fingerprint(final) == ending(calm)["hash"]


@pytest.mark.slow
def test_a_replica_loads_its_own_microbatches_and_a_resize_keeps_the_global_batch(tmp_path):
    options = {"noisy": True, "lr_scheduler_type": "constant", "logging_steps": 1}
    calm = here(tmp_path / "calm", job=EXACT | {"microbatches": 3}, max_steps=30, **options)
    job = EXACT | {"checkpoint_dir": str(tmp_path / "stored")}
    first = jobs.run(
        tmp_path / "first",
        script=hf.__file__,
        replicas=3,
        flags=PRELOAD,
        job=job,
        max_steps=22,
        **options,
    )
    samples, loads = 21 * 6, [each["count"] for each in first.records("loads")]
    assert len(loads) == 3
    assert max(loads) < 0.4 * samples
    with pytest.warns(UserWarning, match="goes on with 3 microbatches"):
        second = here(tmp_path / "second", job=job, max_steps=30, **options)
    assert [each["step"] for each in second.records("step")] == list(range(23, 31))
    assert ending(second)["hash"] == ending(calm)["hash"]


@pytest.mark.slow
def test_under_diloco_and_audits_every_building_goes_by_the_leaders_evaluation(tmp_path):
    options = BEST | {"save_strategy": "best", "metric_for_best_model": "loss", "max_steps": 13}
    options |= {"job": EXACT | {"audit_every": 2}, "diloco": {"every": 4}}
    flags = [*PRELOAD, "--buildings", "2"]
    run = jobs.run(tmp_path, script=hf.__file__, replicas=2, flags=flags, **options)
    first, second = ((each["hash"], each["losses"], each["best"]) for each in run.records("view"))
    assert first == second


def test_a_job_that_stopped_early_stays_stopped(tmp_path):
    options = BEST | {"job": {"checkpoint_dir": str(tmp_path / "stored"), "microbatches": 6}}
    first = ending(here(tmp_path, **options))
    steps = len(jobs.Run(tmp_path, 0, "").records("step"))
    again = here(tmp_path, **options)
    assert len(again.records("step")) == steps < 45
    assert (ending(again)["hash"], ending(again)["best"]) == (first["hash"], first["best"])
    shutil.rmtree(tmp_path / "out" / first["best"])
    with pytest.raises(paft.JobError, match=f"load_best_model_at_end: .*{first['best']} is gone"):
        here(tmp_path, **options)


def test_it_resumes_from_the_librarys_own_checkpoint(tmp_path):
    options = {"noisy": True, "job": EXACT, "gradient_accumulation_steps": 4}
    whole = here(tmp_path / "whole", save_strategy="steps", save_steps=9, **options)
    resumed = here(tmp_path / "resumed", resume=str(whole.folder / "out/checkpoint-9"), **options)
    assert resumed.records("step")[0]["step"] == 10
    assert ending(resumed)["hash"] == ending(whole)["hash"]


@pytest.mark.parametrize("snapshots", [3, 0], ids=["from snapshots", "from the newest folder"])
@pytest.mark.slow
def test_a_script_that_resumes_from_its_newest_folder_heals_rolls_back_and_pushes(
    tmp_path, snapshots
):
    options = {"noisy": True, "max_steps": 12, "save_strategy": "steps", "save_steps": 2}
    options |= {"resume": "newest"}
    calm = here(tmp_path / "calm", job=EXACT | {"microbatches": 2}, **options)
    run = jobs.run(
        tmp_path / "faults",
        script=hf.__file__,
        replicas=2,
        flags=[*PRELOAD[:2], "--min-replicas", "2"],
        inject=["kill:replica=leader,step=4", "kill:replica=all,step=10"],
        job=EXACT | {"snapshot_every": snapshots},
        push_to_hub=True,
        **options,
    )
    assert [each.cause.kind for each in run.losses if each.cause.kind == "error"] == []
    assert [each.step for each in run.rollbacks] in ([[6], [9]] if snapshots else [[8]])
    assert ending(run)["hash"] == ending(calm)["hash"]
    assert not [each for each in run.events(events.Note) if "in the script" in each.text]
    pushes = run.records("push")
    assert {each["repository"] for each in pushes} == {"me/model"}
    assert pushes[-1]["message"].endswith("step 12")


def test_a_half_written_folder_is_passed_over_and_a_missing_one_needs_the_jobs_state(tmp_path):
    options = {"noisy": True, "max_steps": 6, "save_strategy": "steps", "save_steps": 2}
    stored = EXACT | {"checkpoint_dir": str(tmp_path / "stored")}
    whole = ending(here(tmp_path, job=stored, **options))["hash"]
    (tmp_path / "out/checkpoint-6/trainer_state.json").write_text("{")
    with pytest.warns(UserWarning, match="half written; resuming from .*checkpoint-4"):
        run = here(tmp_path, job=EXACT, resume=True, **options)
    assert [each["step"] for each in run.records("step")][6:] == [5, 6]
    assert ending(run)["hash"] == whole
    shutil.rmtree(gone := str(tmp_path / "out/checkpoint-2"))
    assert ending(here(tmp_path, job=stored, resume=gone, **options))["hash"] == whole
    with pytest.raises(paft.JobError, match="checkpoint-2 is no whole checkpoint"):
        here(tmp_path, job=EXACT, resume=gone, **options)


def test_a_job_goes_on_from_its_own_state_though_the_folder_is_epochs_ahead(tmp_path):
    options = {"noisy": True, "lr_scheduler_type": "constant", "gradient_accumulation_steps": 13}
    options |= {"save_strategy": "epoch", "eval_strategy": "epoch", "metric_for_best_model": "loss"}

    def train(job, steps, resume=None):
        trainer = hf.make(
            tmp_path,
            job=job,
            max_steps=steps,
            restore_callback_states_from_checkpoint=True,
            **options,
        )
        trainer.add_callback(transformers.EarlyStoppingCallback(3, 9.0))
        trainer.add_callback(transformers.TrainerCallback())
        trainer.train(resume)
        stopper = trainer.pop_callback(transformers.EarlyStoppingCallback)
        return fingerprint(trainer.model), stopper.early_stopping_patience_counter

    stored = EXACT | {"checkpoint_dir": str(tmp_path / "stored")}
    train(stored, 2)
    whole = train(EXACT, 6)
    assert train(stored, 6, resume=True) == whole
    assert [each["step"] for each in jobs.Run(tmp_path, 0, "").records("step")][8:] == [3, 4, 5, 6]


class Decay:
    def __init__(self):
        self.calls = 0

    def __call__(self):
        self.calls += 1
        return 1 / self.calls


class Schedules(transformers.DefaultFlowCallback):
    def __init__(self, teacher):
        self.decay, self.teacher = Decay(), teacher
        self.generation = transformers.GenerationConfig(max_new_tokens=1)
        self.follower = torch.optim.SGD(teacher.parameters(), 0.1, momentum=0.9)

    def on_step_end(self, args, state, control, model, optimizer, **_):
        optimizer.param_groups[0]["weight_decay"] = self.decay()
        for slow, fast in zip(self.teacher.parameters(), model.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.3 / self.generation.max_new_tokens)
            slow.grad = slow.data - fast.data
        self.follower.step()
        self.follower.zero_grad()
        self.generation.max_new_tokens += 1
        if state.global_step == 1:
            args.max_grad_norm, state.logging_steps = 0.01, 1


class MeanTeacher(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        output = model(**inputs, num_items_in_batch=num_items_in_batch)
        gap = (output.logits - self.teacher(**inputs).logits).square().mean()
        self.log({"gap": gap.item()})
        return output.loss + gap


def test_what_a_trainer_and_its_callbacks_hold_is_state_and_an_edited_argument_is_not(tmp_path):
    def train(steps, delay=0, **job):
        options = {"max_steps": steps, "lr_scheduler_type": "constant", "eval_delay": delay}
        plain = hf.make(tmp_path, **options)
        given = {"train_dataset": plain.train_dataset, "data_collator": plain.data_collator}
        trainer = MeanTeacher(plain.model, plain.args, **given, exact=True, microbatches=2, **job)
        trainer.teacher = copy.deepcopy(plain.model).requires_grad_(False).eval()
        trainer.add_callback(Schedules(trainer.teacher))
        trainer.train()
        return trainer

    whole = train(5)
    train(2, checkpoint_dir=tmp_path / "stored", audit_every=1)
    resumed = train(5, 7.0, checkpoint_dir=tmp_path / "stored", audit_every=1)
    assert fingerprint(resumed.model) == fingerprint(whole.model)
    assert fingerprint(resumed.teacher) == fingerprint(whole.teacher)
    assert (resumed.args.max_grad_norm, resumed.args.eval_delay) == (0.01, 7.0)
    # The audits computed some batches twice.
    assert hf.figures(resumed)[:-1] == hf.figures(whole)[:-1]
    assert len([line for line in whole.state.log_history if "gap" in line]) == 10


def test_split_batches_and_counts_of_tokens_by_process_give_what_three_processes_do(tmp_path):
    def train(job, **options):
        trainer = hf.make(tmp_path, job=job, max_steps=3, optim="sgd", **options)
        trainer.train()
        return trainer.model.state_dict()

    three, close = {"microbatches": 3}, {"rtol": 0, "atol": 1e-6}
    whole = train(None, per_device_train_batch_size=6)
    split = {"per_device_train_batch_size": 6, "accelerator_config": {"split_batches": True}}
    torch.testing.assert_close(train(three, **split), whole, **close)
    means = hf.make(tmp_path, max_steps=3, optim="sgd", gradient_accumulation_steps=3)
    step, count = means.training_step, means._get_num_items_in_batch
    means.training_step = lambda model, batch, _: step(model, batch, 3 * count([batch], "cpu"))
    means.train()
    apart = train(three, average_tokens_across_devices=False)
    torch.testing.assert_close(apart, means.model.state_dict(), **close)
    assert max((apart[key] - whole[key]).abs().max() for key in whole) > 1e-5


@pytest.mark.parametrize("streams", [False, True])
def test_a_collator_with_its_own_seed_masks_alike_after_a_resume(tmp_path, streams):
    def train(steps, **job):
        options = {"max_steps": steps, "lr_scheduler_type": "constant", "streams": streams}
        trainer, words = hf.make(tmp_path, job=job, **options), hf.tokenizer()
        words.mask_token = "w2"
        trainer.data_collator = transformers.DataCollatorForLanguageModeling(
            words, mlm_probability=0.9, seed=3
        )
        trainer.train()
        return fingerprint(trainer.model)

    stored = tmp_path / "stored"
    assert train(2, checkpoint_dir=stored) != train(4, checkpoint_dir=stored) == train(4)


def test_a_second_call_trains_again_and_keeps_a_callback_that_the_first_added(tmp_path):
    class Adds(transformers.TrainerCallback):
        def on_train_end(self, *_, **__):
            trainer.add_callback(added := transformers.TrainerCallback())
            kept.append(added)

    ends, stored = [], {"checkpoint_dir": tmp_path / "stored"}
    for job in None, stored, stored:  # the last only resumes both
        FINISHED.clear()
        trainer, kept = hf.make(tmp_path, job=job, max_steps=3), []
        trainer.add_callback(Adds())
        trainer.train()
        trainer.train()
        assert trainer.callback_handler.callbacks[-2:] == kept
        ends.append(trainer.model.state_dict())
    torch.testing.assert_close(ends[1], ends[0], rtol=0, atol=1e-5)
    torch.testing.assert_close(ends[2], ends[1], rtol=0, atol=0)


@pytest.mark.slow
def test_under_torchrun_its_ranks_are_one_replica_that_trains_as_the_library_does(tmp_path):
    options = {"max_steps": 5, "gradient_accumulation_steps": 2, "job": {}}
    with reserve_port("127.0.0.1") as holder:
        words = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        words += ["--master-addr=127.0.0.1", f"--master-port={holder.getsockname()[1]}"]
        words += jobs.script_words(tmp_path / "two", hf.__file__, **options)
        jobs.finish(jobs.start(words, tmp_path, GLOO_SOCKET_IFNAME="lo"), tmp_path)
    ours = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "two" / "final")
    stock = hf.main(tmp_path / "one", max_steps=5, gradient_accumulation_steps=4)
    torch.testing.assert_close(ours.state_dict(), stock.model.state_dict(), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("deepspeed", "zero.json"),
        ("optim", "adalomo"),
        ("fsdp_config", {"version": 1}),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_named(tmp_path, name, value):
    args = transformers.TrainingArguments(str(tmp_path), use_cpu=True)
    setattr(args, name, value)
    args.fsdp = name == "fsdp_config"
    with pytest.raises(paft.JobError, match=f"cannot honour {name}"):
        Trainer(torch.nn.Linear(1, 1), args)


def test_so_are_other_trainers_that_generate_and_a_shrinking_step(tmp_path):
    with pytest.raises(paft.JobError, match="GRPOConfig's num_generations"):
        Trainer(torch.nn.Linear(1, 1), trl.GRPOConfig(str(tmp_path), use_cpu=True, bf16=False))
    with pytest.raises(ValueError, match="on_failure='shrink' cannot go with a trainer"):
        Trainer(torch.nn.Linear(1, 1), on_failure="shrink")


def test_and_a_callback_that_ends_an_epoch_early(tmp_path):
    class Skips(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_epoch_stop = True

    trainer = hf.make(tmp_path, job={})
    trainer.add_callback(Skips())
    with pytest.raises(paft.JobError, match="should_epoch_stop"):
        trainer.train()
