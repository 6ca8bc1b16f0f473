"""Fine-tune distilgpt2 from transformers, and export it for from_pretrained.

pip install ".[hf]"
paft run --replicas 2 --inject kill:replica=1,step=5 examples/finetune_hf.py --output tuned
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, get_cosine_schedule_with_warmup

import paft

HELD_OUT = 8  # paragraphs
MAX_TOKENS = 64


def load_paragraphs(file: Path | None) -> list[str]:
    """From the file, or from the language reference that ships with Python."""
    try:
        text = file.read_text("utf-8-sig") if file else "\n\n".join(topics.values())
    except (OSError, UnicodeDecodeError) as error:
        raise SystemExit(f"--text {file} must be a UTF-8 text file: {error}") from None
    paragraphs = [" ".join(words) for part in text.split("\n\n") if len(words := part.split()) > 4]
    if len(paragraphs) <= HELD_OUT:
        raise SystemExit(f"--text {file} needs over {HELD_OUT} paragraphs, between empty lines.")
    return paragraphs


def bf16_is_fast() -> bool:
    """A CPU without instructions for bf16 emulates it, tens of times slower than fp32."""
    cpu = torch.cpu.get_capabilities()
    return torch.cuda.is_available() or bool(cpu.get("avx512_bf16") or cpu.get("bf16"))


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune a causal language model.")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: Python's reference")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--evaluate-every", type=int, default=10, metavar="STEPS")
    parser.add_argument(
        "--bf16",
        action=argparse.BooleanOptionalAction,
        default=bf16_is_fast(),
        help="autocast to bf16 (default: if the hardware has it)",
    )
    parser.add_argument("--checkpoint-dir", metavar="URL", help="a directory, or s3://...")
    parser.add_argument("--output", type=Path, metavar="DIR", help="for from_pretrained")
    args = parser.parse_args()

    paragraphs = load_paragraphs(args.text)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.eos_token
    model: Any = AutoModelForCausalLM.from_pretrained(args.model)  # its head is its embedding
    model.to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    scheduler = get_cosine_schedule_with_warmup(optimizer, args.steps // 10, args.steps)

    def pad(texts: list[str]) -> Any:
        return tokenizer(
            texts, padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt"
        )

    def loss_and_tokens(batch: Any) -> tuple[torch.Tensor, int]:
        labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
        with torch.autocast(device.type, torch.bfloat16, enabled=args.bf16):
            loss = model(**batch.to(device), labels=labels.to(device)).loss
        return loss, int((labels[:, 1:] != -100).sum())

    data = paft.Batches(
        paragraphs[HELD_OUT:], batch_size=args.batch_size, microbatch_size=2, collate_fn=pad
    )
    with paft.Job(
        model,
        optimizer,
        data,
        state={"scheduler": scheduler},
        checkpoint_dir=args.checkpoint_dir,
        exact=True,
    ) as job:
        for step in job.steps(args.steps):
            for batch in step:
                loss, tokens = loss_and_tokens(batch)
                step.weight(tokens)  # so that every token counts alike, however batches are padded
                loss.backward()
                step.record(loss=loss)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            if job.is_leader:
                print(f"step {step.number}: loss {step.metrics['loss']:.4f}", flush=True)
            if job.is_leader and step.number % args.evaluate_every == 0:
                with job.allow(600), torch.no_grad():
                    model.eval()
                    held_out, _ = loss_and_tokens(pad(paragraphs[:HELD_OUT]))
                    model.train()
                print(f"step {step.number}: held-out loss {held_out:.4f}", flush=True)

    if job.is_leader and args.output:
        model.save_pretrained(args.output)
        tokenizer.save_pretrained(args.output)


if __name__ == "__main__":
    main()
