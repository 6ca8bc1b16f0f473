"""Train a small model of bytes on a streaming `datasets` pipeline: packed, shuffled and sharded.

pip install ".[stream]"
paft run --replicas 3 --inject kill:replica=1,step=5 examples/stream.py --output streamed.pt
"""

import argparse
from pydoc_data.topics import topics

import torch
from datasets import Dataset
from datasets.distributed import split_dataset_by_node
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

import paft

CONTEXT, SHARDS = 8, 6

parser = argparse.ArgumentParser(description="Train a model of the next byte on a stream.")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--workers", type=int, default=0, help="of each shard's loader, up to 2")
parser.add_argument("--output", default="streamed.pt", metavar="FILE")
options = parser.parse_args()

# As from load_dataset(..., streaming=True).
texts = Dataset.from_dict({"text": list(topics.values())}).to_iterable_dataset(2 * SHARDS)


def pack(rows: dict[str, list[str]]) -> dict[str, torch.Tensor]:
    joined = torch.tensor(list("".join(rows["text"]).encode()))
    return {"window": joined.unfold(0, CONTEXT + 1, CONTEXT + 1)}


def open_shard(index: int, shards: int) -> StatefulDataLoader:
    shard = split_dataset_by_node(texts, index, shards)
    packed = shard.map(pack, batched=True, batch_size=2, remove_columns="text").with_format("torch")
    shuffled = paft.Shuffled(packed, buffer_size=200)
    return StatefulDataLoader(shuffled, batch_size=16, num_workers=options.workers)


torch.manual_seed(0)
hidden = nn.Linear(16 * CONTEXT, 128), nn.GELU(), nn.Dropout(0.1)
model = nn.Sequential(nn.Embedding(256, 16), nn.Flatten(), *hidden, nn.Linear(128, 256))
optimizer = torch.optim.AdamW(model.parameters(), 0.01)

data = paft.Stream(open_shard, shards=SHARDS, microbatches=SHARDS)
with paft.Job(model, optimizer, data, exact=True) as job:
    for step in job.steps(options.steps):
        for batch in step:
            windows = batch["window"]
            loss = nn.functional.cross_entropy(model(windows[:, :-1]), windows[:, -1])
            step.weight(len(windows))
            loss.backward()
            step.record(loss=loss)
        optimizer.step()
        if job.is_leader and step.number % 10 == 0:
            print(f"step {step.number}: loss {step.metrics['loss']!r}")

if job.is_leader:
    torch.save(model.state_dict(), options.output)
