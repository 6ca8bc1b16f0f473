"""Fine-tune distilgpt2 on Python's reference with transformers' Trainer.

pip install ".[hf]"
paft run --replicas 3 --inject kill:replica=1,step=5 examples/hf_trainer.py --output tuned
"""

import argparse
from pydoc_data.topics import topics

import transformers

from paft.integrations.transformers import Trainer

parser = argparse.ArgumentParser(description="Fine-tune a causal language model.")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--accumulation", type=int, default=1, help="microbatches on each replica")
parser.add_argument("--output", default="tuned", metavar="DIR", help="for from_pretrained")
options = parser.parse_args()

tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
tokenizer.pad_token = tokenizer.eos_token
paragraphs = [part for text in topics.values() for part in text.split("\n\n") if len(part) > 80]
samples = [tokenizer(part, truncation=True, max_length=64) for part in paragraphs]
model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
args = transformers.TrainingArguments(
    options.output,
    max_steps=options.steps,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=options.accumulation,
    train_sampling_strategy="group_by_length",
    logging_steps=2,
    eval_strategy="steps",
    eval_steps=10,
    save_steps=10,
    save_total_limit=2,
    load_best_model_at_end=True,
    dataloader_pin_memory=False,
    disable_tqdm=True,
)
trainer = Trainer(
    model,
    args,
    data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    train_dataset=samples[16:],
    eval_dataset=samples[:16],
    processing_class=tokenizer,
    callbacks=[transformers.EarlyStoppingCallback(early_stopping_patience=3)],
    exact=True,
)
trainer.train()
trainer.save_model()
trainer.save_state()
