"""Loops as people write them, each switched on by its name in one JSON argument."""

import json
import random
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset, WeightedRandomSampler

import paft
from tests.notes import Notes, fingerprint

mse = nn.functional.mse_loss


def table(count, seed=0):
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, inputs.sum(1, keepdim=True).sin())


def network(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 1))
    return model, torch.optim.AdamW(model.parameters(), 0.05)


def fit(step, model, optimizer):
    for inputs, targets in step:
        step.weight(len(inputs))
        mse(model(inputs), targets).backward()
    optimizer.step()


class Noisy(Dataset):
    def __init__(self, count):
        self.table = table(count)

    def __len__(self):
        return len(self.table)

    def __getitem__(self, index):
        inputs, target = self.table[index]
        return inputs + 0.1 * random.random() * torch.randn(4), target


class Buckets:
    """As people write them: no len(), another count each epoch, and a shuffle in place."""

    def __init__(self, count):
        self.indices, self.random = list(range(count)), random.Random(5)

    def __iter__(self):
        self.random.shuffle(self.indices)
        rest = self.indices
        while rest:
            size = self.random.randint(2, 6)
            yield rest[:size]
            rest = rest[size:]


def loaders(note, sampler, workers=0, **options):
    dataset, (model, optimizer) = Noisy(53), network()
    weights = torch.arange(53.0)
    order = {
        "buckets": {"batch_sampler": Buckets(53)},
        "weighted": {"batch_size": 4, "sampler": WeightedRandomSampler(weights, 50)},
    }[sampler]
    loader = DataLoader(dataset, num_workers=workers, **order)
    with paft.Job(model, optimizer, loader, microbatches=4, exact=True, **options) as job:
        for step in job.steps(epochs=4):
            fit(step, model, optimizer)
            note("step", step=step.number, facts=(step.epoch, step.ends_epoch, step.size))
    note("end", hash=fingerprint(model))


def early_stopping(note, **options):
    """The rate, the best model and the last step all follow from a shared evaluation."""
    (model, optimizer), best = network(), {"loss": 9.0, "step": 0}
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, factor=0.9)
    data = paft.Batches(table(24), batch_size=12, microbatch_size=2)
    state, held_out = {"plateau": plateau, "best": best}, table(61, 1)

    def save():
        note.may_die("saving", step.number)
        torch.save(model.state_dict(), note.folder / "best.pt")

    with paft.Job(model, optimizer, data, state=state, exact=True, **options) as job:
        for step in job.steps(100):
            fit(step, model, optimizer)
            model.eval()
            evaluation = job.evaluate(held_out, microbatch_size=4)
            for inputs, targets in evaluation:
                if job.is_leader:
                    note.may_die("evaluating", step.number)
                evaluation.record(loss=mse(model(inputs), targets))
                note("evaluated", step=step.number, samples=len(inputs))
            model.train()
            plateau.step(loss := evaluation.metrics["loss"])
            note("loss", step=step.number, loss=loss)
            if loss < best["loss"]:
                best.update(loss=loss, step=step.number)
                job.once(save)
            if job.is_leader and step.number - best["step"] >= 3:
                job.stop()
    note("end", hash=fingerprint(model), best=best, rate=plateau.get_last_lr())


def normalized(note, **options):
    """DDP broadcasts buffers in a pass, and only one replica gets the one held-out batch."""
    torch.distributed.init_process_group("gloo")
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
    model = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    data = paft.Batches(table(48), batch_size=16, microbatch_size=4)
    with paft.Job(model, optimizer, data, exact=True, verify_every=1, **options) as job:
        for step in job.steps(5):
            fit(step, model.train(), optimizer)
            evaluation = job.evaluate(table(6, 1), microbatch_size=4)
            with torch.no_grad():
                for inputs, targets in evaluation:
                    evaluation.record(loss=mse(model.eval()(inputs), targets))
            model.train()
            note("loss", step=step.number, loss=evaluation.metrics["loss"])
    note("end", hash=fingerprint(model))


def stages(note, **options):
    """The second job's teacher and first weights come from the first, and it holds neither."""
    teacher, optimizer = network()
    data = paft.Batches(table(24), batch_size=12, microbatch_size=2)
    with paft.Job(teacher, optimizer, data, exact=True, **options) as job:
        for step in job.steps(4):
            fit(step, teacher, optimizer)
    if job.is_leader:
        note.may_die("between", 0)
        note("first", hash=fingerprint(teacher))
    student = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(student.parameters(), 0.1, momentum=0.9)
    with paft.Job(student, optimizer, data, exact=True, **options) as job:
        for step in job.steps(9):
            for inputs, _ in step:
                mse(student(inputs), teacher.eval()(inputs).detach()).backward()
            optimizer.step()
    note("end", hash=fingerprint(student))


def embeddings(note, **options):
    torch.manual_seed(0)
    names = ("adam", "adagrad", "momentum", "functional")
    model = nn.ModuleDict(
        {name: nn.Embedding(50, 3, sparse=name != "functional") for name in names}
    )
    optimizers = {
        "adam": torch.optim.SparseAdam(model["adam"].parameters(), 0.1),
        "adagrad": torch.optim.Adagrad(model["adagrad"].parameters(), 0.1),
        "momentum": torch.optim.SGD(model["momentum"].parameters(), 0.1, momentum=0.9),
        "functional": torch.optim.SparseAdam(model["functional"].parameters(), 0.1),
    }

    def loss(microbatch):
        rows = torch.randint(50, (5,), generator=torch.Generator().manual_seed(microbatch))
        found = [model[name](rows) for name in names[:3]]
        found.append(nn.functional.embedding(rows, model["functional"].weight, sparse=True))
        return sum(found).square().mean()

    def update():
        for optimizer in optimizers.values():
            optimizer.step()
            optimizer.zero_grad()

    if options.pop("plain", False):
        for step in range(8):
            (sum((1 + at) * loss(3 * step + at) for at in range(3)) / 6).backward()
            update()
        return model
    with paft.Job(model, optimizers, 3, exact=True, **options) as job:
        for step in job.steps(8):
            for microbatch in step:
                step.weight(1 + microbatch % 3)
                loss(microbatch).backward()
            update()
    note("end", hash=fingerprint(model))
    return model


def accelerated(note, **options):
    from accelerate import Accelerator

    accelerator, (model, optimizer) = (
        Accelerator(cpu=True, gradient_accumulation_steps=2),
        network(),
    )
    model[2].p = 0.0
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    loader = DataLoader(table(48), batch_size=4)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    if options.pop("plain", False):
        for inputs, targets in (batch for _ in range(2) for batch in loader):
            with accelerator.accumulate(model):
                accelerator.backward(mse(model(inputs), targets))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        return model
    with paft.Job(model, optimizer, loader, state={"lr": scheduler}, exact=True, **options) as job:
        for step in job.steps(epochs=2):
            for inputs, targets in step:
                with accelerator.accumulate(model):
                    accelerator.backward(mse(model(inputs), targets))
            optimizer.step()
            scheduler.step()
    note("end", hash=fingerprint(accelerator.unwrap_model(model)), steps=step.number)
    return model


def streaming(note, shards, workers=0, **options):
    """Packed, shuffled and augmented rows of `datasets`, in shards that end at different steps."""
    import datasets
    from torchdata.stateful_dataloader import StatefulDataLoader

    def open_shard(index, count):
        rows = [{"values": [float(n % 7)] * (1 + n % 5)} for n in range(index, 150, count)]
        stream = datasets.Dataset.from_list(rows).to_iterable_dataset(num_shards=2)
        packed = stream.map(pack, batched=True, batch_size=10).map(jitter)
        shuffled = paft.Shuffled(packed, buffer_size=5)
        return StatefulDataLoader(shuffled, batch_size=3, num_workers=workers, collate_fn=collate)

    model, optimizer = network()
    data = paft.Stream(open_shard, shards=shards, microbatches=4)
    with paft.Job(model, optimizer, data, exact=True, **options) as job:
        for step in job.steps(14):
            fit(step, model, optimizer)
    note("end", hash=fingerprint(model))


def pack(rows):
    values = [value for row in rows["values"] for value in row]
    return {"values": [values[at : at + 4] for at in range(0, len(values) - 3, 4)]}


def jitter(row):
    return {"values": [value + random.random() for value in row["values"]]}


def collate(rows):
    inputs = torch.tensor([row["values"] for row in rows]) + torch.rand(len(rows), 4)
    return inputs, inputs.sum(1, keepdim=True).sin()


def main(folder, loop, deaths=(), **options):
    Path(folder).mkdir(parents=True, exist_ok=True)
    return globals()[loop](Notes(folder, deaths), **options)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
