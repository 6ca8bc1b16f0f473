"""Finds the job that this process belongs to: under ``paft run``, under torchrun, or alone."""

import itertools
import os
import socket
from datetime import timedelta
from pathlib import Path

import msgspec
import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from paft.compat.rendezvous import from_first
from paft.control import sockets
from paft.control.client import RankInfo
from paft.control.embedded import Embedded
from paft.fleet.worker import SPEC_VARIABLE, WorkerSpec
from paft.timing import TORCHRUN_PATIENCE
from paft.training.errors import JobError

LOOPBACK = "127.0.0.1"

_joined = itertools.count()


class Environment:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        grouped = dist.is_initialized()
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if grouped else (0, 1)
        text = os.environ.get(SPEC_VARIABLE)
        self.spec = msgspec.json.decode(text, type=WorkerSpec) if text else None
        self._embedded: Embedded | None = None
        self._store: object = None
        if spec := self.spec:
            if spec.replica_size != self.size:
                raise JobError(
                    f"this replica has {spec.replica_size} ranks, but its default process group "
                    f"has {self.size}: call torch.distributed.init_process_group() before "
                    "making the Job, or leave --replica-size out"
                )
            self._replica, self._replicas = spec.replica, 0
            self.host, self.first_leader = spec.host, spec.first_leader
        else:
            # Under torchrun, a process that has not joined a group is a replica by itself.
            self._replica = 0 if grouped else int(os.environ.get("RANK", 0))
            self._replicas = 1 if grouped else int(os.environ.get("WORLD_SIZE", 1))
            self.host, self.first_leader = socket.gethostname(), self._replica == 0

    @property
    def memory_dir(self) -> Path | None:
        return Path(self.spec.memory_dir) if self.spec else None

    def connect(self) -> RankInfo:
        """Without a launcher, the first rank of the first replica serves as the coordinator."""
        if spec := self.spec:
            if next(_joined):
                raise JobError(
                    "a script under `paft run` can run one Job, because a restarted replica must "
                    "be able to rejoin it; launch each stage of training by itself"
                )
            return RankInfo(
                spec.coordinator,
                spec.life,
                spec.replica,
                self.rank,
                self.size,
                spec.address,
            )
        processes = self._replicas * self.size
        one_host = int(os.environ.get("LOCAL_WORLD_SIZE", processes)) >= processes
        master = os.environ.get("MASTER_ADDR", LOOPBACK)
        address = LOOPBACK if one_host else sockets.address_towards(master)
        coordinator = ""
        if self._replica == self.rank == 0:
            self._embedded = Embedded(address, self._replicas)
            coordinator = self._embedded.address
        if self._replicas > 1:
            coordinator = self._through_store(coordinator)
        return RankInfo(
            coordinator, self._replica + 1, self._replica, self.rank, self.size, address
        )

    def broadcast(self, text: str) -> str:
        """Rank 0's short text, on every rank of the replica."""
        data = torch.tensor(list(text.encode().ljust(256)), dtype=torch.uint8, device=self._device)
        dist.broadcast(data, 0)
        return bytes(data.tolist()).decode().rstrip()

    def close(self, *, finished: bool) -> None:
        if self._embedded:
            self._embedded.close(finished=finished)
        self._embedded = self._store = None

    def _through_store(self, coordinator: str) -> str:
        store, _, _ = next(rendezvous("env://", timeout=timedelta(seconds=TORCHRUN_PATIENCE)))
        self._store = store  # rank 0 may be its server
        return from_first(store, self._replica, self._replicas, coordinator)
