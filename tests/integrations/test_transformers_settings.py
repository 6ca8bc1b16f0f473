"""A `Trainer`'s evaluations, its loss's parameters, and settings that need the adapter's help."""

import importlib
import signal

import accelerate
import pytest
import torch
import transformers

import paft
from paft.integrations.transformers import FaultTolerant, Trainer, versions
from tests.integrations import hf
from tests.notes import fingerprint

EVALUATED = {"max_steps": 2, "eval_strategy": "steps", "eval_steps": 1}


def like(plain, kind, **given):
    data = {"train_dataset": plain.train_dataset, "data_collator": plain.data_collator}
    return kind(plain.model, plain.args, **data, **given)


class Generates(FaultTolerant, transformers.Seq2SeqTrainer): ...


def test_shared_generation_over_several_windows_gives_the_librarys_predictions(tmp_path):
    def evaluate(kind, **job):
        transformers.set_seed(0)
        sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
        config = transformers.T5Config(vocab_size=hf.WORDS, **sizes, dropout_rate=0.0)
        config.decoder_start_token_id = 0
        args = transformers.Seq2SeqTrainingArguments(
            str(tmp_path),
            **EVALUATED | {"max_steps": 1},
            train_sampling_strategy="sequential",
            per_device_eval_batch_size=1,
            predict_with_generate=True,
            generation_max_length=3,
            include_for_metrics=["inputs", "loss"],
            save_strategy="no",
            use_cpu=True,
        )
        rows = [row | {"labels": row["input_ids"][:2]} for row in hf.rows(34, 0)]
        given = {"train_dataset": rows, "eval_dataset": rows}
        given["data_collator"] = transformers.DataCollatorForSeq2Seq(hf.tokenizer())
        seen = []
        given["compute_metrics"] = lambda each: seen.append(each.elements) or {}
        kind(transformers.T5ForConditionalGeneration(config), args, **given, **job).train()
        return seen

    stock = evaluate(transformers.Seq2SeqTrainer)
    assert len(stock[0][0]) == 34
    torch.testing.assert_close(evaluate(Generates, exact=True), stock)


class Keeps(Trainer):
    def prediction_step(self, model, inputs, *args, **kwargs):
        self.kept.append(int(inputs["input_ids"].sum()))
        return super().prediction_step(model, inputs, *args, **kwargs)


def test_an_evaluation_that_changes_the_trainer_sees_each_batch_once(tmp_path):
    plain = hf.make(tmp_path, per_device_eval_batch_size=1, **EVALUATED)
    trainer = like(plain, Keeps, eval_dataset=plain.eval_dataset, exact=True)
    trainer.kept = []
    trainer.train()
    assert trainer.kept == 2 * [sum(row["input_ids"]) for row in plain.eval_dataset]


class Shortens(transformers.Trainer):
    def evaluation_loop(self, loader, *args, **kwargs):
        short = ({name: each[:, :3] for name, each in batch.items()} for batch in loader)
        return super().evaluation_loop(short, *args, **kwargs)


class AddsALoop(transformers.Trainer):
    def evaluation_loop(self, loader, *args, **kwargs):
        super().evaluation_loop(self.get_test_dataloader(hf.rows(3, 2)), *args, **kwargs)
        return super().evaluation_loop(loader, *args, **kwargs)


@pytest.mark.parametrize("base", [transformers.Trainer, Shortens, AddsALoop])
def test_other_batches_in_an_evaluation_give_the_librarys_predictions(tmp_path, base):
    def evaluate(kind, **job):
        def measure(given):
            seen.append(given.predictions)
            if len(seen) == 1:
                trainer.predict(hf.rows(2, 3))
            return {}

        plain, seen = hf.make(tmp_path, **EVALUATED | {"max_steps": 1}), []
        given = {"eval_dataset": plain.eval_dataset, "compute_metrics": measure}
        given["preprocess_logits_for_metrics"] = lambda logits, _: logits.logsumexp(-1)
        trainer = like(plain, kind, **given, **job)
        trainer.train()
        return seen

    ours = evaluate(type("Ours", (FaultTolerant, base), {}), exact=True)
    torch.testing.assert_close(ours, evaluate(base))


class Projects(transformers.Trainer):
    def create_optimizer(self, *_):
        self.head, self.heat = torch.nn.Linear(hf.WORDS, 1), torch.nn.Parameter(torch.ones(()))
        trained = [*self.model.parameters(), *self.head.parameters(), self.heat]
        self.optimizer = torch.optim.SGD(trained, 0.1, momentum=0.9)
        self.optimizer.register_step_post_hook(lambda optimizer, *_: optimizer.zero_grad())

    def compute_loss(self, model, inputs, **_):
        return (self.head(model(**inputs).logits * self.heat) - 1).square().mean()


def test_a_loss_with_parameters_trains_as_under_the_library_and_resumes(tmp_path):
    def train(steps, **job):
        options = {"lr_scheduler_type": "constant", "gradient_accumulation_steps": 2}
        kind = type("Ours", (FaultTolerant, Projects), {}) if job else Projects
        trainer = like(hf.make(tmp_path, max_steps=steps, **options), kind, **job)
        trainer.train()
        return trainer.optimizer.param_groups[0]["params"]

    train(2, checkpoint_dir=tmp_path / "stored")
    torch.testing.assert_close(train(4, checkpoint_dir=tmp_path / "stored"), train(4))


@pytest.mark.parametrize("architecture", ["gpt_neox", "mixtral"], ids=["renamed", "split"])
def test_a_folder_gives_back_the_weights_that_saving_converts(tmp_path, architecture):
    def train(resume=None):
        plain = hf.make(tmp_path, max_steps=2, save_strategy="steps", save_steps=1)
        sizes = {"vocab_size": hf.WORDS, "hidden_size": 8, "intermediate_size": 8}
        sizes |= {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
        config = transformers.AutoConfig.for_model(architecture, **sizes)
        plain.model = transformers.AutoModelForCausalLM.from_config(config)
        like(plain, Trainer).train(resume)
        return fingerprint(plain.model)

    assert train() == train(str(tmp_path / "out/checkpoint-1"))


def test_a_checkpoint_on_a_signal_is_the_jobs_own_in_the_output_folder(tmp_path):
    def train(steps, resume=None, **options):
        trainer = hf.make(tmp_path, job={}, max_steps=steps, **options)
        assert signal.getsignal(signal.SIGTERM) is handler
        trainer.train(resume)
        return fingerprint(trainer.model)

    handler, same = signal.getsignal(signal.SIGTERM), {"lr_scheduler_type": "constant"}
    jit = {"enable_jit_checkpoint": True, "save_on_each_node": True}
    with pytest.raises(paft.JobError, match="has no checkpoint of a Trainer"):
        train(2, True, **jit, **same)
    train(2, **jit, **same)
    assert train(4, True, **jit, **same) == train(4, **same)


def test_ignore_data_skip_reads_a_stream_from_its_start_as_the_library_does(tmp_path):
    options = {"streams": True, "lr_scheduler_type": "constant", "ignore_data_skip": True}
    hf.make(tmp_path, max_steps=2, save_strategy="steps", **options).train()
    stock, ours = (hf.make(tmp_path, job=job, max_steps=4, **options) for job in (None, {}))
    for trainer in stock, ours:
        trainer.train(str(tmp_path / "out/checkpoint-2"))
    torch.testing.assert_close(ours.model.state_dict(), stock.model.state_dict())


def test_auto_find_batch_size_trains_if_the_batch_fits_and_else_says_what_to_lower(tmp_path):
    def overflow(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    trainer = hf.make(tmp_path, job={}, max_steps=1, auto_find_batch_size=True)
    assert trainer.train().global_step == 1
    trainer.model.register_forward_pre_hook(overflow)
    with pytest.raises(paft.JobError, match="lower per_device_train_batch_size"):
        trainer.train()


def test_a_version_that_cannot_be_driven_is_named_with_those_that_work(monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "_run_epoch")
    with pytest.raises(ImportError, match=r"\(Trainer has no _run_epoch\); the versions 5.10 to "):
        importlib.reload(versions)


@pytest.mark.parametrize(("engine", "name"), [("FSDP", "version 1"), ("DEEPSPEED", "DeepSpeed")])
def test_a_loop_under_another_engine_of_accelerate_is_refused(monkeypatch, engine, name):
    state = accelerate.state.AcceleratorState._shared_state
    monkeypatch.setitem(state, "distributed_type", accelerate.DistributedType(engine))
    monkeypatch.setitem(state, "fsdp_plugin", type("Plugin", (), {"fsdp_version": 1}))
    model = torch.nn.Linear(1, 1)
    with pytest.raises(paft.JobError, match=f"cannot honour Accelerate's .*{name}"):
        paft.Job(model, torch.optim.SGD(model.parameters()), 1)
