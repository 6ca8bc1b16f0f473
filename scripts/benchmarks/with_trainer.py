"""A contender: distilgpt2 under transformers' Trainer, as it is under torchrun or as paft's."""

import os
import sys
from pydoc_data.topics import topics
from typing import Any

import transformers

from paft.integrations.transformers import Trainer
from scripts.benchmarks.workload import WORK, Recorder

MODEL = "distilbert/distilgpt2"


class Stamps(transformers.TrainerCallback):
    def __init__(self) -> None:
        self._recorder = Recorder(int(os.environ.get("PAFT_REPLICA", os.environ["RANK"])))

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._recorder.commit(state.global_step)


def main() -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, local_files_only=True)
    tokenizer.pad_token = tokenizer.eos_token
    paragraphs = [part for text in topics.values() for part in text.split("\n\n") if len(part) > 80]
    args = transformers.TrainingArguments(
        "output-dir",
        max_steps=10_000,
        per_device_train_batch_size=WORK.samples,
        gradient_accumulation_steps=WORK.microbatches // WORK.replicas,
        ddp_find_unused_parameters=False,
        use_cpu=True,
    )
    kind: Any = Trainer if sys.argv[1] == "paft" else transformers.Trainer
    kind(
        transformers.AutoModelForCausalLM.from_pretrained(MODEL, local_files_only=True),
        args,
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        train_dataset=[tokenizer(part, truncation=True, max_length=64) for part in paragraphs],
        callbacks=[Stamps()],
    ).train()


if __name__ == "__main__":
    main()
