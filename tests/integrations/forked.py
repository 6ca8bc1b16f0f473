"""Starts ranks with torchrun's variables, forked from a process that has done its imports."""

import os
import tempfile

import torch.distributed as dist
import torch.multiprocessing


def run(ranks, function):
    def rank(number, path):
        places = {"RANK": number, "LOCAL_RANK": number, "GROUP_RANK": 0}
        sizes = {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
        os.environ.update({name: str(value) for name, value in (places | sizes).items()})
        os.environ.update(TORCHELASTIC_RUN_ID="stock", GLOO_SOCKET_IFNAME="lo")
        dist.init_process_group("gloo", f"file://{path}", rank=number, world_size=ranks)
        function()

    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            rank, (f"{folder}/store",), ranks, start_method="fork"
        )
