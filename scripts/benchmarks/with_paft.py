"""The workload under paft, at its default settings but for those that its arguments name."""

import os
import sys
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import paft
from scripts.benchmarks import workload
from scripts.benchmarks.workload import FOLDER, WORK


def options() -> dict[str, Any]:
    chosen: dict[str, Any] = {}
    for argument in sys.argv[1:]:
        match argument.split("="):
            case ["exact"]:
                chosen["exact"] = True
            case ["snapshot_every", every]:
                chosen["snapshot_every"] = int(every)
            case ["bf16" | "int8"]:
                chosen["between_buildings"] = argument
            case ["diloco", every]:
                chosen["between_buildings"] = paft.DiLoCo(every=int(every), compression="int8")
    return chosen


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
    with paft.Job(model, optimizer, WORK.microbatches, checkpoint_dir=folder, **options()) as job:
        for step in job.steps(10**9):
            for microbatch in step:
                with recorder.microbatch():
                    workload.loss_of(model, microbatch).backward()
            optimizer.step()
            recorder.commit(step.number)


if __name__ == "__main__":
    main()
