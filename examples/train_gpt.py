"""Train a small GPT on English text. Whatever is killed, it ends with the same weights.

python examples/train_gpt.py
paft run --replicas 3 --inject kill:replica=1,step=40 examples/train_gpt.py
"""

import argparse
import hashlib
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import paft

CONTEXT, WIDTH, HEADS, LAYERS, DROPOUT = 64, 64, 4, 2, 0.1
WARM_UP = 20  # steps


class GPT(nn.Module):
    """Predicts the next byte."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, WIDTH)
        self.positions = nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                WIDTH, HEADS, 4 * WIDTH, DROPOUT, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(LAYERS)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, tokens: Tensor) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, tokens.device)
        hidden = self.tokens(tokens) + self.positions
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        logits: Tensor = self.head(hidden)
        return logits


def load_passages(file: Path | None) -> TensorDataset:
    """Inputs and targets, from the file or from the language reference that ships with Python."""
    try:
        text = file.read_text("utf-8-sig") if file else "\n".join(topics.values())
    except (OSError, UnicodeDecodeError) as error:
        raise SystemExit(f"--text {file} must be a UTF-8 text file: {error}") from None
    data = bytearray(text, "utf-8")
    if len(data) <= CONTEXT:
        raise SystemExit(f"--text {file} has {len(data)} bytes; give one with over {CONTEXT}.")
    passages = torch.frombuffer(data, dtype=torch.uint8).long().unfold(0, CONTEXT + 1, CONTEXT)
    return TensorDataset(passages[:, :-1], passages[:, 1:])


def weight_hash(model: nn.Module) -> str:
    weights = b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
    return hashlib.sha256(weights).hexdigest()[:16]


@torch.no_grad()
def validation_loss(model: nn.Module, passages: TensorDataset) -> float:
    model.eval()
    total = 0.0
    for inputs, targets in DataLoader(passages, batch_size=64):
        loss = nn.functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())
        total += loss.item() * len(inputs)
    return total / len(passages)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small GPT on English text.")
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: Python's reference")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--checkpoint-dir", metavar="URL", help="a directory, or s3://...")
    parser.add_argument("--checkpoint-every", type=int, default=25, metavar="STEPS")
    parser.add_argument("--validate", action="store_true", help="on every tenth passage")
    parser.add_argument("--between-buildings", choices=["bf16", "int8", "diloco"])
    args = parser.parse_args()

    passages, held_out = load_passages(args.text), None
    if args.validate:
        tenth = torch.arange(len(passages)) % 10 == 0
        passages, held_out = TensorDataset(*passages[~tenth]), TensorDataset(*passages[tenth])
    data = paft.Batches(passages, batch_size=24, microbatch_size=4)
    between_buildings = args.between_buildings
    if between_buildings == "diloco":
        between_buildings = paft.DiLoCo(every=30, compression="int8")
    torch.set_num_threads(1)  # rounding depends on it, and the model is too small to gain from more
    torch.manual_seed(0)
    model = GPT()
    optimizer = torch.optim.AdamW(model.parameters(), lr=6e-3, weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1 / WARM_UP, total_iters=WARM_UP)

    with paft.Job(
        model,
        optimizer,
        data,
        state={"scheduler": scheduler},
        checkpoint_dir=args.checkpoint_dir,
        checkpoint_every=args.checkpoint_every,
        exact=True,
        between_buildings=between_buildings,
    ) as job:
        for step in job.steps(args.steps):
            for inputs, targets in step:  # yields more batches if a replica dies
                loss = nn.functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())
                loss.backward()
                step.record(loss=loss)
            # The step is committed, and .grad is the mean over the whole job.
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            if job.is_leader and (step.number == 1 or step.number % 20 == 0):
                print(f"step {step.number}: loss {step.metrics['loss']:.4f}", flush=True)

    if job.is_leader:
        if held_out:
            print(f"validation loss: {validation_loss(model, held_out):.4f}")
        print(f"weight hash: {weight_hash(model)}")


if __name__ == "__main__":
    main()
