"""The task of trl_grpo.py in a loop of its own: replicas share the rollouts through job.map.

pip install ".[hf]" peft
paft run --replicas 2 --inject kill:replica=1,step=5 examples/grpo_loop.py --output adapter
"""

import argparse
import random
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import paft

WORDS = "apple bird boat book bread chair cloud door fish horse king lamp moon river stone tree"
PROMPTS, GROUP, TOKENS = 4, 8, 2  # prompts in a step; completions of each; tokens in one

parser = argparse.ArgumentParser(description="Train an adapter on a reward that can be checked.")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
parser.add_argument("--steps", type=int, default=12)
parser.add_argument("--checkpoint-dir", metavar="URL", help="a directory, or s3://...")
parser.add_argument("--output", default="adapter", metavar="DIR", help="for PEFT's from_pretrained")
options = parser.parse_args()

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(options.model)
adapter = LoraConfig(lora_alpha=32, fan_in_fan_out=True, task_type="CAUSAL_LM")
model: Any = get_peft_model(AutoModelForCausalLM.from_pretrained(options.model), adapter).eval()
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)


def roll_out(number: int) -> dict[str, Any]:
    """A group of completions of one prompt, with their rewards."""
    words = random.Random(number).sample(WORDS.split(), 3)
    prompt = tokenizer([f"Words: {' '.join(words)}. First word:"] * GROUP, return_tensors="pt")
    lengths = {"max_new_tokens": TOKENS, "eos_token_id": None, "pad_token_id": 0}
    ids = model.generate(**prompt, do_sample=True, top_k=0, **lengths)
    texts = tokenizer.batch_decode(ids[:, -TOKENS:])
    return {"ids": ids, "rewards": torch.tensor([float(words[0] in text) for text in texts])}


def policy_loss(ids: torch.Tensor, rewards: torch.Tensor) -> torch.Tensor:
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    logits = model(ids[:, :-1], logits_to_keep=TOKENS, use_cache=False).logits
    log_probabilities = torch.distributions.Categorical(logits=logits).log_prob(ids[:, -TOKENS:])
    loss: torch.Tensor = -(advantages[:, None] * log_probabilities).mean()
    return loss


with paft.Job(model, optimizer, PROMPTS, checkpoint_dir=options.checkpoint_dir, exact=True) as job:
    for step in job.steps(options.steps):
        first = (step.number - 1) * PROMPTS
        groups = job.map(roll_out, range(first, first + PROMPTS))  # the same on every replica
        for microbatch in step:
            group = groups[microbatch % PROMPTS]
            policy_loss(**group).backward()
            step.record(reward=group["rewards"].mean())
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if job.is_leader:
            print(f"step {step.number}: reward {step.metrics['reward']:.3f}", flush=True)
    job.once(lambda: model.save_pretrained(options.output))
