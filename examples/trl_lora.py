"""Fine-tune a LoRA adapter of distilgpt2 on Python's reference with TRL's SFTTrainer.

pip install ".[hf]" trl peft
paft run --replicas 3 --inject kill:replica=1,step=5 examples/trl_lora.py --output adapter
"""

import argparse
from pydoc_data.topics import topics

from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

from paft.integrations.transformers import FaultTolerant


class Tuner(FaultTolerant, SFTTrainer):
    """Any subclass of transformers' Trainer will do."""


parser = argparse.ArgumentParser(description="Fine-tune an adapter of a causal language model.")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--accumulation", type=int, default=1, help="microbatches on each replica")
parser.add_argument("--output", default="adapter", metavar="DIR", help="for PEFT's from_pretrained")
options = parser.parse_args()

paragraphs = [part for text in topics.values() for part in text.split("\n\n") if len(part) > 80]
args = SFTConfig(
    options.output,
    max_steps=options.steps,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=options.accumulation,
    learning_rate=1e-3,
    max_length=64,
    bf16=False,
    logging_steps=2,
    dataloader_pin_memory=False,
    disable_tqdm=True,
)
trainer = Tuner(
    options.model,
    args,
    train_dataset=Dataset.from_dict({"text": paragraphs}),
    peft_config=LoraConfig(lora_dropout=0.1, fan_in_fan_out=True, task_type="CAUSAL_LM"),
    exact=True,
)
trainer.train()
trainer.save_model()
trainer.save_state()
