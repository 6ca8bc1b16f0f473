"""A contrastive loss whose negatives are the whole job's batch, by caching its gradient.

paft run --replicas 3 --inject kill:replica=1,step=20 examples/contrastive.py
"""

import argparse
from functools import partial

import torch
from torch import Tensor, nn

import paft

PARTS, ROWS = 6, 16  # microbatches in a step, and pairs in each


class Towers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.left, self.right = (
            nn.Sequential(nn.Linear(32, 64), nn.Dropout(0.1), nn.GELU(), nn.Linear(64, 16))
            for _ in range(2)
        )
        self.log_scale = nn.Parameter(torch.tensor(2.0))


def embed(model: Towers, microbatch: int) -> Tensor:
    """Both views of each pair. A microbatch goes through twice, and must draw alike each time."""
    torch.manual_seed(microbatch)
    left = torch.randn(ROWS, 32)
    right = left.roll(1, 1) + 0.3 * torch.randn(ROWS, 32)
    return nn.functional.normalize(torch.stack([model.left(left), model.right(right)], 1), dim=2)


def contrast(model: Towers, pairs: Tensor) -> Tensor:
    scores = model.log_scale.exp() * pairs[:, 0] @ pairs[:, 1].T
    return nn.functional.cross_entropy(scores, torch.arange(len(pairs)))


def main() -> None:
    parser = argparse.ArgumentParser(description="Match two views of random vectors.")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--output", default="towers.pt", metavar="FILE")
    options = parser.parse_args()
    torch.manual_seed(0)
    model = Towers()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    with paft.Job(model, optimizer, PARTS, exact=True) as job:
        for step in job.steps(options.steps):
            first = (step.number - 1) * PARTS
            with torch.no_grad():
                parts = job.map(partial(embed, model), range(first, first + PARTS))
            loss = contrast(model, torch.cat([part.requires_grad_() for part in parts]))
            loss.backward()  # to the embeddings and the scale, alike on every replica
            for microbatch in step:  # the job takes a mean, and the chain rule needs the sum
                embed(model, microbatch).backward(PARTS * parts[microbatch % PARTS].grad)
            optimizer.step()
            if job.is_leader and step.number % 20 == 0:
                print(f"step {step.number}: loss {loss.item():.4f}", flush=True)
        job.once(lambda: torch.save(model.state_dict(), options.output))


if __name__ == "__main__":
    main()
