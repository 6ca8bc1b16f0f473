"""Teach distilgpt2 to recall the first word of a list, with TRL's GRPOTrainer and LoRA.

pip install ".[hf]" trl peft
paft run --replicas 2 --inject kill:replica=1,step=5 examples/trl_grpo.py --output adapter
"""

import argparse
import random

from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

from paft.integrations.transformers import FaultTolerant

WORDS = "apple bird boat book bread chair cloud door fish horse king lamp moon river stone tree"


class Tuner(FaultTolerant, GRPOTrainer):
    """RLOOTrainer will do too."""


def correct(completions: list[str], answer: list[str], **_: object) -> list[float]:
    return [float(word in text) for text, word in zip(completions, answer, strict=True)]


parser = argparse.ArgumentParser(description="Train an adapter on a reward that can be checked.")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
parser.add_argument("--steps", type=int, default=12)
parser.add_argument("--output", default="adapter", metavar="DIR", help="for PEFT's from_pretrained")
options = parser.parse_args()

lists = [random.Random(number).sample(WORDS.split(), 3) for number in range(1000)]
rows = [{"prompt": f"Words: {' '.join(each)}. First word:", "answer": each[0]} for each in lists]
args = GRPOConfig(
    options.output,
    max_steps=options.steps,
    per_device_train_batch_size=16,
    num_generations=8,
    max_completion_length=2,
    learning_rate=1e-3,
    activation_checkpointing=False,
    disable_dropout=True,
    bf16=False,
    logging_steps=1,
    dataloader_pin_memory=False,
    disable_tqdm=True,
)
trainer = Tuner(
    options.model,
    correct,
    args,
    train_dataset=Dataset.from_list(rows),
    peft_config=LoraConfig(lora_alpha=32, fan_in_fan_out=True, task_type="CAUSAL_LM"),
    microbatches=2,
    exact=True,
)
trainer.train()
trainer.save_model()
trainer.save_state()
