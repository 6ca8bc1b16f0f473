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
# No abort ends a communicator that is still connecting, so that needs a bound.
_NCCL_CONNECT_SECONDS = 300

_Meet = Callable[[str, bytes], list[bytes]]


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


def nccl(meet: _Meet, index: int, size: int, device: torch.device) -> "Nccl":
    rewritten = dist.ProcessGroupNCCL is getattr(dist, "ProcessGroupNCCL2", None)
    return (RevocableNccl if rewritten else Nccl)(meet, index, size, device)


class Nccl:
    """A group that any thread may abort, on the backend that torch has up to 2.15."""

    def __init__(self, meet: _Meet, index: int, size: int, device: torch.device) -> None:
        self._meet, self._store, self._device = meet, NcclStore(meet), device
        # On an error torch's watchdog must neither end the process nor sleep on the group's lock.
        with _variables(
            TORCH_NCCL_ASYNC_ERROR_HANDLING="0",
            TORCH_NCCL_DUMP_ON_TIMEOUT="0",
            TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC="0",
        ):
            self._backend: Any = dist.ProcessGroupNCCL(self._store, index, size, self._options())
        self.group: Any = dist.ProcessGroup(self._store, index, size)
        self.group._set_default_backend(dist.ProcessGroup.BackendType.NCCL)
        self.group._register_backend(device, dist.ProcessGroup.BackendType.NCCL, self._backend)

    def _options(self) -> Any:
        options: Any = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        options._timeout = FOREVER
        options.config.blocking = 0
        return options

    def connect(self) -> None:
        os.environ.setdefault("TORCH_NCCL_NONBLOCKING_TIMEOUT", str(_NCCL_CONNECT_SECONDS))
        with _variables(TORCH_NCCL_RANKS_PER_ROOT=str(max(128, self.group.size()))):  # one id
            self._backend.eager_connect_single_device(self._device)

    def has_ended_itself(self) -> bool:
        return False

    def close(self) -> None:
        """After an abort, once no other thread uses the group."""


class RevocableNccl(Nccl):
    """On the rewritten backend, which is the only one since torch 2.16.

    Left alone, that connects in its constructor, on a GPU that it guesses, and an abort frees the
    communicator under a thread that is using it. Made to be reconfigured, it waits to be told its
    peers, and an abort only revokes the communicator.
    """

    def _options(self) -> Any:
        options = super()._options()
        options.enable_reconfigure = True
        return options

    def connect(self) -> None:
        self._backend.bound_device_id = self._device
        handles = self._meet("nccl/handle", self._backend.get_reconfigure_handle().encode())
        request = dist.distributed_c10d.ReconfigureOptions()  # type: ignore[attr-defined]
        request.uuid, request.handles = 0, [handle.decode() for handle in handles]
        request.timeout = timedelta(seconds=_NCCL_CONNECT_SECONDS)
        self._backend.reconfigure(request).wait()

    def has_ended_itself(self) -> bool:
        """Its watchdog revokes the communicator on any error."""
        error = self._backend.get_error()
        return bool(error != type(error).SUCCESS)

    def close(self) -> None:
        # Only a plain abort frees it without waiting for peers. The shutdown spares a warning.
        self._backend.options.enable_reconfigure = False
        with suppress(RuntimeError):  # it reports the operations that were cut short
            self._backend.abort()
            self._backend.shutdown()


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

    def __init__(self, meet: _Meet) -> None:
        super().__init__()
        self._meet = meet

    def set(self, key: str, value: Any) -> None:
        if key != "exception_dump":  # the watchdog's signal, for which no peer would come
            self._meet(f"nccl/{key}", bytes(value))

    def get(self, key: str) -> bytes:
        return self._meet(f"nccl/{key}", b"")[0]

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        """`get` waits, where an abort can end that."""

    def compare_set(self, key: str, expected: Any, desired: Any) -> bytes:
        """Member 0 makes sure that no group has had this store before, and none has."""
        return bytes(desired)

    def check(self, keys: list[str]) -> bool:
        """torch polls for requests to dump its flight recorder; none comes this way."""
        return False
