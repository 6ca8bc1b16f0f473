"""Filling new memory, which costs a restore more than decoding does."""

import ctypes
import mmap
from concurrent.futures import ThreadPoolExecutor

import psutil
import torch

from .errors import CheckpointError

_THREADS = 4
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class Budget:
    """Refuses a checkpoint that asks for more than this host's memory, before it is allocated."""

    def __init__(self) -> None:
        self._limit = psutil.virtual_memory().total
        self._spent = 0

    def spend(self, nbytes: int) -> None:
        self._spent += nbytes
        if self._spent > self._limit:
            raise CheckpointError(
                f"the checkpoint needs over {self._spent >> 20:,} MiB, and the limit is this "
                f"host's memory, {self._limit >> 20:,} MiB; restore it into sharded state"
            )


def prefer_huge(tensor: torch.Tensor) -> None:
    """Ask for huge pages under a new, dense tensor: 512 times fewer faults when it is filled."""
    if tensor.is_cpu and tensor.nbytes >= 2 << 20:
        start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
        _madvise(start, tensor.nbytes - mmap.PAGESIZE, mmap.MADV_HUGEPAGE)


def copy_all(pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Copy each source to its destination. Workers often run torch on one thread, so use more."""
    large = [pair for pair in pairs if pair[0].is_cpu and pair[0].nbytes >= 1 << 20]

    @torch.inference_mode()
    def copy(pair: tuple[torch.Tensor, torch.Tensor]) -> None:
        pair[0].copy_(pair[1])

    with ThreadPoolExecutor(_THREADS, "paft-fill") as pool:
        copies = pool.map(copy, sorted(large, key=lambda pair: -pair[0].nbytes))
        for destination, source in pairs:
            if not destination.is_cpu or destination.nbytes < 1 << 20:
                destination.copy_(source)
        list(copies)
