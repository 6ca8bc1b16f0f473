"""Finds the job that this process belongs to: under ``paft run``, under torchrun, or alone."""

import itertools
import os
import re
import socket
import sys
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous
from xxhash import xxh3_64_hexdigest

from paft.checkpoint.internal import folder
from paft.compat.rendezvous import from_first
from paft.control import addresses
from paft.control.client import RankInfo
from paft.control.embedded import Embedded
from paft.fleet.worker import launch_spec
from paft.system import imports
from paft.timing import TORCHRUN_PATIENCE
from paft.training.errors import JobError


class _Process:
    """What a script's jobs under one launcher pass on to each other."""

    jobs = itertools.count()
    leads: bool | None = None
    busy = False
    finished: "Environment | None" = None  # the last job, until its snapshots are dropped


class Environment:
    def __init__(self) -> None:
        self.job, self._joined, self._stores = 0, False, False
        grouped = dist.is_initialized()
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if grouped else (0, 1)
        self.spec = launch_spec(os.environ)
        self._embedded: Embedded | None = None
        self._store: object = None
        if spec := self.spec:
            if spec.replica_size != self.size:
                raise JobError(
                    f"this replica has {spec.replica_size} ranks, but its default process group "
                    f"has {self.size}: call torch.distributed.init_process_group() before "
                    "making the Job, or leave --replica-size out"
                )
            self.replica, self.replicas = spec.replica, spec.replicas
            # A global batch that follows from the replicas must be alike in both runs of chaos.
            self.replicas = int(os.environ.get("PAFT_CHAOS_REPLICAS", self.replicas))
            self.host = spec.host
            self.first_leader = spec.first_leader if _Process.leads is None else _Process.leads
        else:
            # Under torchrun, a process that has not joined a group is a replica by itself.
            self.replica = 0 if grouped else int(os.environ.get("RANK", 0))
            self.replicas = 1 if grouped else int(os.environ.get("WORLD_SIZE", 1))
            self.host, self.first_leader = socket.gethostname(), self.replica == 0

    @property
    def memory_dir(self) -> Path | None:
        return Path(self.spec.memory_dir) if self.spec else None

    @property
    def run_dir(self) -> Path | None:
        return Path(self.spec.run_dir) if self.spec and self.spec.run_dir else None

    @property
    def command(self) -> str:
        """A checksum of the script's text and arguments."""
        text, path = None, getattr(sys.modules["__main__"], "__file__", "")
        if imports.active:
            text = imports.active.sources.get("text", imports.active.sources.place("path"))
        with suppress(OSError):
            text = text or Path(path).read_bytes()
        return xxh3_64_hexdigest(repr((text, sys.argv[1:])).encode())[:8]

    @property
    def snapshot_dir(self) -> Path | None:
        return self.memory_dir and folder.job_folder(self.memory_dir, self.job)

    def number_job(self, *, stores: bool) -> None:
        """A restarted replica makes the same jobs in the same order."""
        self._stores = stores
        self.job = next(_Process.jobs) if self.spec else 0

    def connect(self) -> RankInfo:
        """Without a launcher, the first rank of the first replica serves as the coordinator."""
        if spec := self.spec:
            if _Process.busy:
                raise JobError("leave one job's `with` block before the next job begins its steps")
            _Process.busy = self._joined = True
            if _Process.finished:
                _Process.finished._drop_snapshots()
            where = self.rank, self.size, spec.address, self.job
            return RankInfo("", spec.life, spec.replica, *where, spec.directions)
        processes = self.replicas * self.size
        one_host = int(os.environ.get("LOCAL_WORLD_SIZE", processes)) >= processes
        master = os.environ.get("MASTER_ADDR", addresses.LOOPBACK)
        address = addresses.LOOPBACK if one_host else addresses.own(master)
        coordinator = ""
        if self.replica == self.rank == 0:
            self._embedded = Embedded(address, self.replicas)
            coordinator = self._embedded.address
        if self.replicas > 1:
            coordinator = self._through_store(coordinator)
        return RankInfo(coordinator, self.replica + 1, self.replica, self.rank, self.size, address)

    def broadcast(self, device: torch.device, text: str) -> str:
        """Rank 0's short text, on every rank of the replica."""
        data = torch.tensor(list(text.encode().ljust(256)), dtype=torch.uint8, device=device)
        dist.broadcast(data, 0)
        return bytes(data.tolist()).decode().rstrip()

    def close(self, *, finished: bool, leads: bool) -> None:
        if self._joined:
            _Process.busy, _Process.leads = False, leads
            _Process.finished = self if finished else None
        if self._embedded:
            self._embedded.close(finished=finished)
        self._embedded = self._store = None

    def _drop_snapshots(self) -> None:
        """Of a finished job. A restarted replica needs only its last state, from anywhere."""
        assert self.snapshot_dir
        groups = (each for each in self.snapshot_dir.glob("*") if not each.name.startswith("job-"))
        for path in (rank for at in (self.snapshot_dir, *groups) for rank in at.glob("rank-*")):
            names = folder.SnapshotFolder(path).names()
            last = None if self._stores else max(names, key=names.__getitem__, default=None)
            for file in path.glob("*"):
                if not re.match(rf"{last}\b", file.name):
                    file.unlink(missing_ok=True)

    def _through_store(self, coordinator: str) -> str:
        store, _, _ = next(rendezvous("env://", timeout=timedelta(seconds=TORCHRUN_PATIENCE)))
        self._store = store  # rank 0 may be its server
        return from_first(store, self.replica, self.replicas, coordinator)
