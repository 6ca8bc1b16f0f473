"""Process groups that torch does not know of, so that each can be aborted and made again."""

import os
import socket
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store as Store

FOREVER = timedelta(days=3650)


def gloo_group(
    store: Store, index: int, size: int, device: Any, timeout: timedelta
) -> dist.ProcessGroupGloo:
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices, options._timeout, options._threads = [device], timeout, 1
    return dist.ProcessGroupGloo(store, index, size, options)


def collectives_begun() -> int:
    """By this rank, in all the script's groups: a mesh's collectives are not in the default one."""
    count = 0
    groups: list[Any] = list(dist.distributed_c10d._world.pg_map)
    for group in groups:
        with suppress(RuntimeError):  # its backend does not count them
            count += group._get_sequence_number_for_group()
    return count


def gloo_sockaddr(published: bytes) -> bytes:
    """gloo publishes a host name and then a sockaddr, each after its length."""
    (name_length,) = struct.unpack_from("N", published)
    return published[name_length + struct.calcsize("NN") :]


def call_gloo(listener: tuple[str, int], member: int) -> None:
    """Connect to it as that member would."""
    with socket.create_connection(listener, timeout=1) as call:
        call.sendall(struct.pack("n", member))


def nccl_group(
    store: Store, index: int, size: int, device: torch.device
) -> tuple[Any, Callable[[], None]]:
    """The group, and the call that connects it, which aborting the group interrupts."""
    options: Any = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options._timeout = FOREVER
    options.config.blocking = 0
    # An abort waits for a communicator that is still connecting, so that needs a bound.
    os.environ.setdefault("TORCH_NCCL_NONBLOCKING_TIMEOUT", "300")
    # On an error torch's watchdog must neither end the process nor sleep on the group's lock.
    with _variables(
        TORCH_NCCL_ASYNC_ERROR_HANDLING="0",
        TORCH_NCCL_DUMP_ON_TIMEOUT="0",
        TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC="0",
    ):
        backend = dist.ProcessGroupNCCL(store, index, size, options)
    group: Any = dist.ProcessGroup(store, index, size)
    group._set_default_backend(dist.ProcessGroup.BackendType.NCCL)
    group._register_backend(device, dist.ProcessGroup.BackendType.NCCL, backend)

    def connect() -> None:
        with _variables(TORCH_NCCL_RANKS_PER_ROOT=str(max(128, size))):  # one unique id
            backend.eager_connect_single_device(device)

    return group, connect


@contextmanager
def coalesced(group: Any, device: torch.device) -> Iterator[None]:
    """The sends and receives inside run as one, and the current stream waits for them."""
    group._start_coalescing(device)
    yield
    group._end_coalescing(device).wait()


@contextmanager
def _variables(**values: str) -> Iterator[None]:
    """Settings for this group, and not for the user's."""
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)


class NcclStore(Store):
    """Carries NCCL's unique id, which member 0 sets and the others get."""

    def __init__(self, meet: Callable[[str, bytes], list[bytes]]) -> None:
        super().__init__()
        self._meet = meet

    def set(self, key: str, value: Any) -> None:
        if key != "exception_dump":  # the watchdog's signal, for which no peer would come
            self._meet(f"nccl/{key}", bytes(value))

    def get(self, key: str) -> bytes:
        return self._meet(f"nccl/{key}", b"")[0]

    def check(self, keys: list[str]) -> bool:
        """torch polls for requests to dump its flight recorder; none comes this way."""
        return False
