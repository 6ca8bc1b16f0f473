"""The workload under paft, at its default settings."""

import os
import sys

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import paft
from scripts.benchmarks import workload
from scripts.benchmarks.workload import FOLDER, WORK


def main() -> None:
    model = workload.make_model()
    if WORK.ranks > 1:
        dist.init_process_group("gloo")
        mesh = init_device_mesh("cpu", (WORK.ranks,))
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
    optimizer = workload.make_optimizer(model)
    recorder = workload.Recorder(int(os.environ["PAFT_REPLICA"]))
    folder = FOLDER / "checkpoints" if WORK.checkpoints else None
    exact = "exact" in sys.argv[1:]
    with paft.Job(model, optimizer, WORK.microbatches, checkpoint_dir=folder, exact=exact) as job:
        for step in job.steps(10**9):
            for microbatch in step:
                with recorder.microbatch():
                    workload.loss_of(model, microbatch).backward()
            optimizer.step()
            recorder.commit(step.number)


if __name__ == "__main__":
    main()
