"""A script that trains several set-ups under FSDP2, one after the other."""

import json
import os
import sys
from pathlib import Path

import accelerate
import datasets
import peft
import torch
import transformers
import trl
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader
from transformers.distributed import DistributedConfig
from transformers.trainer_utils import get_last_checkpoint

import paft
from paft.integrations.transformers import FaultTolerant
from tests.integrations import hf
from tests.notes import Notes

BEST = {"eval_strategy": "steps", "eval_steps": 3, "save_strategy": "steps", "save_steps": 3}
BEST |= {"load_best_model_at_end": True, "metric_for_best_model": "earliness"}


def shard_on_cpus():
    """Accelerate ignores its FSDP plugin on CPUs, where all the rest of that path runs."""
    kind, own = accelerate.state.AcceleratorState, accelerate.state.AcceleratorState.__init__

    def start(self, *args, fsdp_plugin=None, **kwargs):
        own(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin:
            self.fsdp_plugin = fsdp_plugin
            shared = accelerate.PartialState._shared_state
            self.distributed_type = shared["distributed_type"] = accelerate.DistributedType.FSDP
            if self.mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(self.mixed_precision)

    kind.__init__ = start


def write_base(folder):
    transformers.set_seed(0)
    sizes = {"vocab_size": hf.WORDS, "hidden_size": 8, "intermediate_size": 12}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "tie_word_embeddings": True}
    config = transformers.LlamaConfig(**sizes, bos_token_id=1, eos_token_id=1, pad_token_id=0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def whole(model):
    weights = model.state_dict().items()
    return {k: v.full_tensor() if isinstance(v, DTensor) else v.clone() for k, v in weights}


def may_die(note, name, place, step):
    where = f"{os.environ.get('PAFT_REPLICA')}.{torch.distributed.get_rank()}"
    note.may_die(f"{name} {place} {where}", step)


class Deaths(transformers.TrainerCallback):
    def __init__(self, note, name):
        self.note, self.name = note, name

    def on_step_end(self, args, state, control, **_):
        may_die(self.note, self.name, "stepped", state.global_step)


def train(folder, base, note, name, job, *, sft=False, at_load=None, resume=None, **arguments):
    settings = {
        "output_dir": str(folder / "out"),
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "max_steps": 7,
        "learning_rate": 0.01,
        "max_grad_norm": 0.1,
        "logging_steps": 3,
        "train_sampling_strategy": "sequential",
        "disable_tqdm": True,
        "report_to": [],
        "use_cpu": True,
        "bf16": False,
        "fsdp": not at_load,
    }
    dropout = arguments.pop("dropout", 0.0)
    args = (trl.SFTConfig if sft else transformers.TrainingArguments)(**settings | BEST | arguments)
    transformers.set_seed(0)
    sharding = {"distributed_config": DistributedConfig(**at_load)} if at_load else {}
    model = transformers.LlamaForCausalLM.from_pretrained(
        base, attention_dropout=dropout, **sharding
    )

    def reduce(logits, _):
        note("predicted", name=name, step=trainer.state.global_step)
        may_die(note, name, "evaluating", trainer.state.global_step)
        return logits.argmax(-1)

    def metrics(given):
        hits = given.predictions[:, :-1] == given.label_ids[:, 1:]
        earliness = -abs(trainer.state.global_step - 6)
        return {"hits": int(hits.sum()), "rows": len(hits), "earliness": earliness}

    rows, held_out = map(datasets.Dataset.from_list, (hf.rows(40, 0), hf.rows(13, 1)))
    given = {"train_dataset": rows, "eval_dataset": held_out, "processing_class": hf.tokenizer()}
    given |= {"compute_metrics": metrics, "preprocess_logits_for_metrics": reduce}
    if sft:
        given["peft_config"] = peft.LoraConfig(r=2, lora_dropout=dropout, task_type="CAUSAL_LM")
    else:
        given["data_collator"] = transformers.DataCollatorForLanguageModeling(
            hf.tokenizer(), mlm=False
        )
    kind = trl.SFTTrainer if sft else transformers.Trainer
    kind = kind if job is None else type("Ours", (FaultTolerant, kind), {})
    trainer = kind(model, args, callbacks=[Deaths(note, name)], **given, **job or {})
    # A restarted replica finds a folder, and so calls from another line than its peers.
    if resume := resume or get_last_checkpoint(args.output_dir):
        trainer.train(resume)
    else:
        trainer.train()
    trainer.save_model(folder / "final")
    assert any(isinstance(each, DTensor) for each in model.parameters())
    return trainer.is_world_process_zero(), whole(trainer.model), hf.figures(trainer)


def loop(folder, base, note, name, job, *, dropout=0.0, **settings):
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", reshard_after_forward=True
    )
    accelerator = accelerate.Accelerator(cpu=True, fsdp_plugin=plugin, **settings)
    model = transformers.LlamaForCausalLM.from_pretrained(base, attention_dropout=dropout).train()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    pad = transformers.DataCollatorForLanguageModeling(hf.tokenizer(), mlm=False)
    loader = DataLoader(hf.rows(40, 0), batch_size=2, collate_fn=pad)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)

    def update():
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()

    if job is None:
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss)
                update()
        leads = True
    else:
        with paft.Job(model, optimizer, loader, state={"scheduler": scheduler}, **job) as job:
            for step in job.steps(epochs=1):
                for batch in step:
                    with accelerator.accumulate(model):
                        accelerator.backward(model(**batch).loss)
                update()
                may_die(note, name, "stepped", step.number)
        leads = job.is_lead_replica
    if leads:
        model.save_pretrained(
            folder / "final",
            state_dict=accelerator.get_state_dict(model),
            is_main_process=accelerator.is_main_process,
        )
    return leads and accelerator.is_main_process, whole(model), [scheduler.get_last_lr()[0]]


def main(folder, base, setups, deaths=()):
    shard_on_cpus()
    for name, options in setups.items():
        os.environ.pop("ACCELERATE_USE_FSDP", None)  # which the set-up before has set
        ((own := Path(folder, name)) / "out").mkdir(parents=True, exist_ok=True)
        run = loop if options.pop("loop", False) else train
        leads, weights, logs = run(own, base, Notes(folder, deaths), name, **options)
        if leads:
            torch.save({"weights": weights, "logs": logs}, own / "end.pt")


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
