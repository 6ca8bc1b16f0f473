"""What a sharded run is compared with: the same ranks undisturbed, and plain torch alone."""

from pathlib import Path

import torch
from torch import nn

from paft.training.data import seeding
from tests import jobs
from tests.checkpoint.ranks import on_ranks
from tests.end_to_end.sharded import train

SCRIPT = Path(train.__file__)


def _train(_, options):
    train.main(**options)


def one_replica(folder, size, **options):
    """Run the script on `size` ranks with no launcher."""
    folder.mkdir(parents=True, exist_ok=True)
    on_ranks(size, _train, {"folder": str(folder), **options})
    return jobs.Run(folder, 0, "")


def hashes(run):
    """Each rank's shards after each step. Every replica and every life must agree on them."""
    found = {}
    for record in run.records("step"):
        assert found.setdefault((record["step"], record["rank"]), record["hash"]) == record["hash"]
    return found


def one_process(steps, *, data_ranks=1, pipeline=False, dropout=train.DEFAULTS["dropout"]):
    """The weights and each step's loss, from a loop that has no job in it."""
    model, dataset, losses = train.make_model(dropout), train.make_dataset(), []
    optimizer = train.make_optimizer(model)
    for step in range(steps):
        terms, weights = [], []
        for start in range(step * train.BATCH, (step + 1) * train.BATCH, train.MICROBATCH):
            place = divmod(start // train.MICROBATCH, data_ranks)
            hidden, targets, indices = dataset[torch.arange(start, start + train.MICROBATCH) % 100]
            for stage, part in enumerate(model if pipeline else [model]):
                torch.manual_seed(seeding.derive(0, "microbatch", *place, stage))
                hidden = torch.cat([*map(part, hidden.chunk(train.CHUNKS if pipeline else 1))])
            weights.append(train.weight_of(indices))
            terms.append(weights[-1] * nn.functional.mse_loss(hidden, targets))
        loss = sum(terms) / sum(weights)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return model.state_dict(), losses
