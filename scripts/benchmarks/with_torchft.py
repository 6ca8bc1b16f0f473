"""The workload as one replica under torchft. Its arguments: the replica, and "tuned" or not."""

import sys
from contextlib import nullcontext
from datetime import timedelta
from typing import Any

import torch
import torchft
from torch import Tensor
from torch._C._distributed_c10d import GradBucket, TCPStore
from torch.nn.parallel import DistributedDataParallel
from torchft.process_group import ProcessGroupDummy

from scripts.benchmarks import workload
from scripts.benchmarks.workload import SHARE, WORK


def main() -> None:
    replica, tuned = int(sys.argv[1]), "tuned" in sys.argv[2:]
    model = workload.make_model()
    optimizer = workload.make_optimizer(model)
    recorder = workload.Recorder(replica)

    def load(state: dict[str, Any]) -> None:
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(**{"timeout": timedelta(seconds=0.5)} if tuned else {}),
        load,
        lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
        min_replica_size=1,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr="http://127.0.0.1:29510",
        replica_id=str(replica),
        hostname="127.0.0.1",
        init_sync=False,
        **{"heartbeat_interval": timedelta(milliseconds=20)} if tuned else {},
    )
    reductions: list[Any] = []

    def reduce(_: None, bucket: GradBucket) -> torch.futures.Future[Tensor]:
        reductions.append(manager.allreduce(bucket.buffer()))
        done: torch.futures.Future[Tensor] = torch.futures.Future()
        done.set_result(bucket.buffer())
        return done

    # As torchft's own wrapper, which cannot be used: it asserts when a gloo reduction fails.
    wrapped = DistributedDataParallel(
        model,
        process_group=ProcessGroupDummy(0, 1),
        find_unused_parameters=True,
        gradient_as_bucket_view=True,
    )
    wrapped.register_comm_hook(None, reduce)
    while True:
        manager.start_quorum()
        optimizer.zero_grad()
        for index in range(SHARE):
            with recorder.microbatch(), nullcontext() if index == SHARE - 1 else wrapped.no_sync():
                microbatch = manager.current_step() * WORK.microbatches + replica * SHARE + index
                (workload.loss_of(wrapped, microbatch) / SHARE).backward()
        while reductions:
            reductions.pop(0).wait()
        if not manager.is_participating():
            recorder.discard()
        if manager.should_commit():
            optimizer.step()
            recorder.commit(manager.current_step())
        else:
            recorder.discard()


if __name__ == "__main__":
    main()
