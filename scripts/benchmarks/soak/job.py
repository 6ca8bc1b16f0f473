"""What the soak trains: a small model, until a file tells it to stop."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from xxhash import xxh3_64_hexdigest

import paft
from paft.compat.tensors import local
from paft.protocol.rules import writers

MICROBATCH, MICROBATCHES = 4, 4


class Shard:
    """Every n-th microbatch, read in order."""

    def __init__(self, dataset: TensorDataset, index: int, shards: int) -> None:
        self._dataset, self._taken = dataset, 0
        self._starts = range(0, len(dataset), MICROBATCH)[index::shards]

    def __iter__(self) -> "Shard":
        return self

    def __next__(self) -> tuple[torch.Tensor, ...]:
        if self._taken == len(self._starts):
            raise StopIteration
        start, self._taken = self._starts[self._taken], self._taken + 1
        return tuple(self._dataset[start : start + MICROBATCH])

    def state_dict(self) -> dict[str, int]:
        return {"taken": self._taken}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._taken = state["taken"]


def make_data(kind: str, ranks: int) -> dict[str, Any]:
    inputs = torch.randn(250, 16)
    dataset = TensorDataset(inputs, (inputs @ torch.randn(16, 4)).sin())
    if kind == "loader":
        return {"data": DataLoader(dataset, MICROBATCH, shuffle=True), "microbatches": MICROBATCHES}
    if kind == "stream":
        shards = lambda index, count: Shard(dataset, index, count)  # noqa: E731
        return {"data": paft.Stream(shards, shards=5, microbatches=MICROBATCHES)}
    batch = MICROBATCH * MICROBATCHES * ranks
    return {"data": paft.Batches(dataset, batch_size=batch, microbatch_size=MICROBATCH)}


def main(folder: Path, steps: int, pause: float, setup: dict[str, Any]) -> None:
    torch.manual_seed(0)
    data, rank = make_data(setup["data"], setup["ranks"]), 0
    model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Dropout(0.1), nn.Linear(64, 4))
    if setup["ranks"] > 1:
        from torch.distributed.fsdp import fully_shard

        dist.init_process_group("gloo")
        fully_shard(model)
        rank = dist.get_rank()
    if setup["audit_every"]:
        faulty = folder / f"faulty-{os.getpid()}"
        next(model.parameters()).register_hook(
            lambda grad: grad * float(faulty.readlink().name) if faulty.is_symlink() else grad
        )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9999)
    # Training may forget an old mistake, but a sum over every step's loss does not.
    totals = {"steps": 0, "loss": 0.0}
    ballast = torch.zeros(writers.LEAST_BYTES // 4 if setup["large"] else 1024).view(-1, 1024)
    between = setup["between_buildings"]
    if between == "diloco":
        between = paft.DiLoCo(every=7, compression="bf16")

    @torch.no_grad()
    def roll_out(item: int) -> torch.Tensor:
        """It depends on the weights and on its seed, and items take unequal times."""
        time.sleep(pause * item / 4)
        return model(torch.randn(1, 16)).tanh() / 50  # type: ignore[no-any-return]

    with paft.Job(
        model,
        optimizer,
        **data,
        state={"scheduler": scheduler, "totals": totals, "ballast": {"rows": ballast}},
        checkpoint_dir=folder / "checkpoints",
        checkpoint_every=10,
        keep_every=50,
        snapshot_every=setup["snapshot_every"],
        exact=True,
        between_buildings=between,
        audit_every=setup["audit_every"],
    ) as job:
        for step in job.steps(steps):
            rollouts = job.map(roll_out, range(5)) if setup["loop"] == "map" else []
            for batch, targets in step:
                loss = nn.functional.mse_loss(model(batch), targets + sum(rollouts))
                loss.backward()
                step.record(loss=loss)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            totals["steps"] += 1
            totals["loss"] += step.metrics["loss"]
            ballast[step.number * 257 % len(ballast)] += step.metrics["loss"]
            if (folder / "stop").exists():
                job.stop()
            time.sleep(pause)
    momenta = [state["momentum_buffer"] for state in optimizer.state.values()]
    # Under DiLoCo, each building has its own momenta.
    tensors = [ballast, *model.parameters(), *([] if isinstance(between, paft.DiLoCo) else momenta)]
    digest = xxh3_64_hexdigest(b"".join(local(each).detach().numpy().tobytes() for each in tensors))
    with (folder / "notes.jsonl").open("a") as notes:
        notes.write(json.dumps({"rank": rank, "hash": digest, **totals}) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]), json.loads(sys.argv[4]))
