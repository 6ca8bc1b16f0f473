"""One small model in every layout, switched by one JSON argument.

Its sizes are odd, so that shards are uneven and some are empty. Its batches have weights that
differ between ranks, and it has dropout in both halves.
"""

import hashlib
import json
import os
import signal
import sys
import threading
import time
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import psutil
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import paft
from paft import events
from paft.checkpoint.store import catalog
from paft.checkpoint.store.storage import Storage
from paft.collectives.reduce import buckets
from tests.jobs import Run

BATCH, MICROBATCH, CHUNKS = 48, 4, 2
DEFAULTS = {
    "layout": "fsdp",  # any of fsdp, ddp, tp and pp, joined by +; "" for no process group
    "steps": 12,
    "dropout": 0.2,
    "job": {},
    "diloco": None,  # its arguments
    "flips": None,  # from this step, rank 1 of replica 1 flips a bit before FSDP2 reduces
    "checkpoints": None,  # their folder
    "evaluate": False,  # on the lead replica, before the job and after each step
    "find_unused": True,
    "no_sync": False,
    "crash": None,  # in this step, once, rank 1 of replica 1 raises while rank 0 is stuck
    "die": None,  # after this step, once, the last process kills itself
    "stored": None,  # after this step, wait for a checkpoint
    "ending": None,  # ["stop" or "break", step, "one" or "all"]
    "heals": None,  # the leader stops the job once the log shows this many
}


def make_dataset():
    generator = torch.Generator().manual_seed(1)
    inputs = torch.randn(100, 5, generator=generator)
    targets = inputs @ torch.randn(5, 1, generator=generator)
    return torch.utils.data.TensorDataset(inputs, targets, torch.arange(100))


def make_model(dropout):
    def half(*more):
        parts = nn.Linear(5, 12), nn.Tanh(), nn.Linear(12, 5), nn.Dropout(dropout)
        return nn.Sequential(*parts, *more)

    torch.manual_seed(0)
    return nn.Sequential(half(), half(nn.Linear(5, 1)))


def make_optimizer(model):
    # A large eps, or Adam would hide a gradient of the wrong scale.
    return torch.optim.AdamW(model.parameters(), lr=0.02, eps=0.1)


def weight_of(indices):
    return 1 + int(indices[0]) // MICROBATCH % 5


def parallelize(model, options):
    """The model, a function that runs a batch and returns its loss, and the data's mesh."""
    kinds, mesh, stage = options.layout.split("+"), None, None
    if inner := next((kind for kind in kinds if kind in ("tp", "pp")), None):
        shape = dist.get_world_size() // 2, 2
        whole = init_device_mesh("cpu", shape, mesh_dim_names=("dp", inner))
        mesh = whole["dp"]
    if inner == "tp":
        for half in model:
            parallelize_module(half, whole["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    if inner == "pp":
        stage = whole["pp"].get_local_rank()
        del model._modules[str(1 - stage)]  # the other keeps its name
    if "fsdp" in kinds:
        for module in (next(model.children()), model):
            fully_shard(module, mesh=mesh or init_device_mesh("cpu", (dist.get_world_size(),)))
    if "ddp" in kinds:
        model = nn.parallel.DistributedDataParallel(
            model,
            process_group=mesh.get_group() if mesh else None,
            find_unused_parameters=options.find_unused,
        )

    def run(inputs, targets):
        loss = nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        return loss

    if stage is None:
        return model, run, mesh
    from torch.distributed import pipelining

    shapes = []
    if "ddp" in kinds:  # torch cannot infer them through DDP
        widths = (5, 5, 1)[stage : stage + 2]
        shapes = [torch.ones(MICROBATCH // CHUNKS, n, requires_grad=True) for n in widths]
        shapes[0].requires_grad_(bool(stage))
    group = whole.get_group("pp")
    part = pipelining.PipelineStage(model, stage, 2, torch.device("cpu"), *shapes, group=group)
    schedule = pipelining.Schedule1F1B(part, CHUNKS, nn.functional.mse_loss)

    def run_stage(inputs, targets):
        losses = []
        schedule.step(target=targets, losses=losses) if stage else schedule.step(inputs)
        return torch.stack(losses).mean() if stage else None

    return model, run_stage, mesh


def shard_hash(model):
    digest = hashlib.sha256()
    for tensor in model.state_dict().values():
        digest.update(getattr(tensor, "_local_tensor", tensor).detach().numpy().tobytes())
    return digest.hexdigest()[:16]


def main(**given):
    options = SimpleNamespace(**{**DEFAULTS, **given})
    folder = Path(options.folder)
    if options.layout and not dist.is_initialized():
        dist.init_process_group("gloo")
    rank = dist.get_rank() if options.layout else 0
    replica = int(os.environ.get("PAFT_REPLICA", 0 if options.layout else os.getenv("RANK", 0)))

    def note(kind, **fields):
        record = {"kind": kind, "replica": replica, "rank": rank, "pid": os.getpid(), **fields}
        with (folder / "notes.jsonl").open("a") as notes:
            notes.write(json.dumps(record) + "\n")

    def once(name):
        try:
            (folder / f"{name}.once").touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def evaluate():
        with torch.no_grad():
            model.eval()(dataset.tensors[0])
        model.train()

    def flip_from_now_on(module, _):
        if step.number >= options.flips and once("flipping"):
            module.weight.register_hook(lambda grad: (grad.view(torch.int32) ^ 1).view(grad.dtype))

    dataset, masks = make_dataset(), []
    model, run, mesh = parallelize(make_model(options.dropout), options)
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.register_forward_hook(lambda _, __, out: masks.append((out == 0).tolist()))
    if options.flips and (replica, rank) == (1, 1) and once("flips"):
        model[1][0].register_forward_pre_hook(flip_from_now_on)
    optimizer = make_optimizer(model)
    if options.evaluate:
        evaluate()
    data = paft.Batches(
        dataset, batch_size=BATCH, microbatch_size=MICROBATCH, shuffle=False, mesh=mesh
    )
    settings = {"exact": True, "checkpoint_every": 4, **options.job}
    if options.diloco:
        settings["between_buildings"] = paft.DiLoCo(**options.diloco)
    with paft.Job(model, optimizer, data, checkpoint_dir=options.checkpoints, **settings) as job:
        for step in job.steps(options.steps):
            for inputs, targets, indices in step:
                if step.number == options.crash and replica == 1 and once(f"crash-{rank}"):
                    note("crash")
                    dist.barrier()
                    if rank == 1:
                        raise ValueError("a bad label")
                    threading.Event().wait()
                masks.clear()
                step.weight(weight_of(indices))
                if options.no_sync and "fsdp" in options.layout:
                    model.set_requires_gradient_sync(False, recurse=options.no_sync != "partly")
                with (
                    model.no_sync()
                    if options.no_sync and "ddp" in options.layout
                    else nullcontext()
                ):
                    loss = run(inputs, targets)
                if loss is not None:
                    step.record(loss=loss)
            optimizer.step()
            loss = step.metrics["loss"]
            note("step", step=step.number, hash=shard_hash(model), loss=loss, mask=masks[-1])
            if options.evaluate and job.is_lead_replica:
                evaluate()
            if step.number - 1 == options.crash and job.is_leader and once("crashed"):
                crashed = [record["pid"] for record in Run(folder, 0, "").records("crash")]
                note("crashed", alive=list(filter(psutil.pid_exists, crashed)))
            if step.number == options.stored:
                while not catalog.names(Storage(options.checkpoints, None)):
                    time.sleep(0.02)
            last = int(os.getenv("RANK", 0)) + 1 == int(os.getenv("WORLD_SIZE", 1))
            if step.number == options.die and last and once("die"):
                os.kill(os.getpid(), signal.SIGKILL)
            if options.heals and job.is_leader:
                time.sleep(0.1)  # leave the cores to those who are starting
                log = events.read(folder / "run")
                if sum(isinstance(event, events.Healed) for event in log) >= options.heals:
                    job.stop()
            how, when, who = options.ending or (None, None, None)
            if step.number == when and (who == "all" or (replica, rank) == (1, 1)):
                if how == "break":
                    break
                job.stop()
    note("end", hash=shard_hash(model), leads=job.is_leader)


if __name__ == "__main__":
    buckets.HOOKED_BYTES = 0  # so that the sum overlaps backward, as a real model's does
    main(**json.loads(sys.argv[1]))
