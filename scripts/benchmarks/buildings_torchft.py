"""The workload as one replica under torchft's DiLoCo. Its arguments: the replica, and `every`."""

import itertools
import os
import sys

import torch
import torchft
from torch._C._distributed_c10d import TCPStore
from torchft.local_sgd import DiLoCo

from scripts.benchmarks import workload
from scripts.benchmarks.buildings_link import ADDRESSES
from scripts.benchmarks.workload import SHARE, WORK


def main() -> None:
    replica, every = map(int, sys.argv[1:])
    model, address = workload.make_model(), os.environ["BENCH_ADDRESS"]
    optimizer = workload.make_optimizer(model)
    outer = torch.optim.SGD(model.parameters(), lr=0.7, momentum=0.9, nesterov=True)
    recorder = workload.Recorder(replica)
    store = TCPStore(address, 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(),
        model.load_state_dict,
        model.state_dict,
        min_replica_size=WORK.replicas,
        use_async_quorum=False,
        rank=0,
        world_size=1,
        store_addr=address,
        store_port=store.port,
        lighthouse_addr=f"http://{ADDRESSES[0]}:29510",
        replica_id=str(replica),
        hostname=address,
        init_sync=False,
    )
    with DiLoCo(manager, [model], optimizer, outer, every, pin_memory=False):
        for step in itertools.count(1):
            optimizer.zero_grad()
            for index in range(SHARE):
                with recorder.microbatch():
                    microbatch = (step - 1) * WORK.microbatches + replica * SHARE + index
                    (workload.loss_of(model, microbatch) / SHARE).backward()
            optimizer.step()
            # A sum that failed would be skipped in silence, and look like a saving.
            assert manager.current_step() == step // every
            recorder.commit(step)


if __name__ == "__main__":
    main()
