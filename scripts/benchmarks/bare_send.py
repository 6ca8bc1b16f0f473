"""As many bytes as the workload's state, from rank 0 to warm memory on rank 1, once a step."""

import itertools

import torch
import torch.distributed as dist

from scripts.benchmarks.workload import WORK, Recorder


def main() -> None:
    dist.init_process_group("gloo")
    state = torch.ones(3 * WORK.parameters)  # the weights and two moments
    recorder = Recorder(dist.get_rank())
    for step in itertools.count(1):
        if dist.get_rank():
            dist.recv(state, 0)
        else:
            dist.send(state, 1)
        recorder.commit(step)


if __name__ == "__main__":
    main()
