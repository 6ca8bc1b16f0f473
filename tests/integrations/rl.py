"""A script on TRL's `GRPOTrainer` or `RLOOTrainer`, switched by one JSON argument."""

import json
import random
import sys
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from types import SimpleNamespace

import datasets
import peft
import torch
import transformers
import trl
from tokenizers import pre_tokenizers
from trl import GRPOTrainer, RLOOTrainer

from paft.integrations.transformers import FaultTolerant
from tests.integrations import fsdp, hf
from tests.notes import Notes, fingerprint


def prompts(count, seed):
    draw = random.Random(seed)
    words = (draw.choices(range(2, hf.WORDS), k=draw.randrange(1, 6)) for _ in range(count))
    texts = [" ".join(f"w{word}" for word in each) for each in words]
    return datasets.Dataset.from_dict({"prompt": texts, "number": range(count)})


def with_canned(base):
    class Canned(base):
        """Its completions follow from the prompts and the step, whoever makes them."""

        def _generate_single_turn(self, prompt_ids, *_):
            found = []
            for ids in prompt_ids:
                key = self.state.global_step, *ids
                DRAWN[key] = DRAWN.get(key, 0) + 1
                draw = random.Random(repr((key, DRAWN[key])))
                found.append([*draw.choices(range(2, hf.WORDS), k=draw.randrange(1, 7)), 1][:5])
            return (found, None, None) if base is GRPOTrainer else found

    DRAWN = {}
    return Canned


def make(folder, kind="GRPO", job=None, deaths=(), canned=False, lora=False, **arguments):
    """With `job`, the options of paft's trainer; without, the library's own."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    note = Notes(folder, deaths)
    server, streams = arguments.pop("server", None), arguments.pop("streams", False)

    def high(completion_ids, number, trainer_state, log_metric, log_extra, **_):
        if trainer.model.training:
            note.may_die("generating", trainer_state.global_step + 1)
            note("item", step=trainer_state.global_step + 1, prompts=number)
        log_metric("first", sum(ids[0] for ids in completion_ids) / len(number))
        log_extra("number", number)
        return [sum(ids) / hf.WORDS / len(ids) for ids in completion_ids]

    def short(completion_ids, number, **_):
        return [
            -0.1 * len(c) if n % 3 else None for c, n in zip(completion_ids, number, strict=True)
        ]

    def served(number, **_):
        with closing(HTTPConnection("127.0.0.1", server)) as connection:
            connection.request("GET", f"/{len(number)}")
            return json.load(connection.getresponse())

    class Scored(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            note("scored", step=state.global_step, rewards=list(trainer._logs["rewards"]["served"]))

    settings = {
        "output_dir": str(Path(folder, "out")),
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 4,
        "num_generations": 4,
        "max_completion_length": 5,
        "max_steps": 6,
        "learning_rate": 0.01,
        "logging_steps": 2,
        "save_strategy": "no",
        "disable_tqdm": True,
        "report_to": [],
        "use_cpu": True,
        "bf16": False,
    } | arguments
    transformers.set_seed(0)
    sizes = {"vocab_size": hf.WORDS, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 16}
    drops = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.1 * (not canned))
    config = transformers.GPT2Config(**sizes, **drops, bos_token_id=1, eos_token_id=1)
    if not (start := Path(folder).parent / f"start-{canned}").exists():  # the reference's too
        transformers.GPT2LMHeadModel(config).save_pretrained(start)
    tokenizer, train = hf.tokenizer(), prompts(13, 0)
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    adapter = {"r": 2, "target_modules": ["c_attn"], "fan_in_fan_out": True}
    base = {"GRPO": GRPOTrainer, "RLOO": RLOOTrainer}[kind]
    base = with_canned(base) if canned else base
    trainer = (base if job is None else type("Ours", (FaultTolerant, base), {}))(
        str(start),
        [served] if server else [high, short],
        getattr(trl, f"{kind}Config")(**settings),
        train_dataset=train.to_iterable_dataset() if streams else train,
        eval_dataset=prompts(3, 1),
        processing_class=tokenizer,
        callbacks=[Scored()] if server else [],
        peft_config=peft.LoraConfig(**adapter, task_type="CAUSAL_LM") if lora else None,
        **job or {},
    )
    return trainer


def figures(trainer):
    return [{k: v for k, v in line.items() if k != "step_time"} for line in hf.figures(trainer)]


def main(folder, **options):
    if options.get("fsdp"):
        fsdp.shard_on_cpus()
    trainer = make(folder, **options)
    trainer.train()
    parts = trainer.model.state_dict()
    whole = {k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in parts.items()}
    assert any(whole[k] is not parts[k] for k in parts) == bool(options.get("fsdp"))
    if trainer.is_world_process_zero():
        torch.save(whole, Path(folder, "weights.pt"))
    if trainer.args.process_index == 0:
        model = SimpleNamespace(state_dict=lambda: whole)
        Notes(folder)("end", hash=fingerprint(model), logs=figures(trainer))
    return trainer


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
