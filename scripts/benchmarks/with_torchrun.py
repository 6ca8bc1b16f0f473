"""The workload under torchrun: DDP, or HSDP if replicas have several ranks, and DCP."""

import itertools
import os
import sys
from contextlib import nullcontext
from typing import Any

import torch.distributed as dist
from torch import nn
from torch._C._distributed_c10d import PrefixStore
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import async_save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.rendezvous import rendezvous
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from scripts.benchmarks import workload
from scripts.benchmarks.workload import FOLDER, SHARE, WORK

# At paft's default of 100 it would hardly reach a checkpoint between two kills.
CHECKPOINT_EVERY = 10


def join() -> None:
    # torchrun's store keeps the addresses of the attempt before.
    store, rank, size = next(rendezvous("env://"))
    store = PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)


def distribute(model: nn.Sequential) -> Any:
    if WORK.ranks == 1:
        return DistributedDataParallel(model, gradient_as_bucket_view="views" in sys.argv[1:])
    mesh = init_device_mesh("cpu", (WORK.replicas, WORK.ranks), mesh_dim_names=("outer", "inner"))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


def state_of(model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def restore(model: nn.Module, optimizer: Optimizer) -> int:
    step = max((int(path.parent.name) for path in FOLDER.glob("dcp/*/.metadata")), default=0)
    if step:
        state = state_of(model, optimizer)
        load(state, checkpoint_id=FOLDER / "dcp" / str(step))
        weights, moments = state.values()
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    return step


def main() -> None:
    join()
    replica = dist.get_rank() // WORK.ranks
    model = distribute(workload.make_model())
    optimizer = workload.make_optimizer(model)
    recorder = workload.Recorder(replica)
    savers = dist.new_group() if WORK.checkpoints else None
    saving: Any = None
    for step in itertools.count(restore(model, optimizer) + 1):
        optimizer.zero_grad()
        for index in range(SHARE):
            last = index == SHARE - 1
            if WORK.ranks > 1:
                model.set_requires_all_reduce(last)
            syncing = nullcontext() if last or WORK.ranks > 1 else model.no_sync()
            with recorder.microbatch(), syncing:
                microbatch = (step - 1) * WORK.microbatches + replica * SHARE + index
                (workload.loss_of(model, microbatch) / SHARE).backward()
        optimizer.step()
        recorder.commit(step)
        if savers and step % CHECKPOINT_EVERY == 0:
            if saving:
                saving.result()
            state, folder = state_of(model, optimizer), FOLDER / "dcp" / str(step)
            saving = async_save(state, checkpoint_id=folder, process_group=savers)


if __name__ == "__main__":
    main()
