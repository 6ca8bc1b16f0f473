"""Run a function on several ranks, as real processes forked from a server that has torch."""

import gc
import multiprocessing.connection
import os
import tempfile
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(
    [
        "torch._dynamo",
        "torch.distributed.fsdp",
        "torch.distributed.tensor.parallel",
        "pytest",
        "hypothesis",
        "paft.checkpoint.checkpointer",
        "paft.training.job",
    ]
)


def _rank(function, rank, size, store, pipe, args):
    gc.freeze()  # a collection would copy the server's pages
    try:
        torch.set_num_threads(1)
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group(
            "gloo", f"file://{store}", timedelta(seconds=120), world_size=size, rank=rank
        )
        result = function(rank, *args)
        dist.barrier()
        pipe.send((None, result))
    except BaseException:
        pipe.send((traceback.format_exc(), None))


def on_ranks(size, function, *args):
    """Give each rank's result of `function(rank, *args)`, or fail with the first traceback."""
    with tempfile.TemporaryDirectory() as folder:
        pipes, processes = {}, []
        for rank in range(size):
            ours, theirs = context.Pipe(duplex=False)
            arguments = (function, rank, size, f"{folder}/store", theirs, args)
            processes.append(context.Process(target=_rank, args=arguments))
            processes[-1].start()
            theirs.close()
            pipes[ours] = rank
        results = {}
        try:
            while pipes:
                ready = multiprocessing.connection.wait(list(pipes), 200)
                assert ready, f"ranks {list(pipes.values())} did not finish"
                failure, results[pipes[ready[0]]] = ready[0].recv()
                assert failure is None, f"rank {pipes[ready[0]]}:\n{failure}"
                del pipes[ready[0]]
        finally:
            for process in processes:
                process.kill()
                process.join()
    return [results[rank] for rank in range(size)]
