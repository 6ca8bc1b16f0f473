"""What this machine gives its workers: an address, devices, shared memory and variables."""

import contextlib
import fcntl
import os
import resource
import secrets
import shutil
import socket
from pathlib import Path

from paft.control import addresses
from paft.fleet.messages import Assignment, RankAssignment, RendezvousAddress
from paft.fleet.worker import RunNames, WorkerSpec
from paft.launch.host.devices import Devices
from paft.launch.options import Options, refusal
from paft.launch.output import STDOUT
from paft.system.configuration import LAUNCH_VARIABLE

SHARED_MEMORY = Path("/dev/shm")
_PREFIX = "paft-launcher-"
_RENDEZVOUS_BYTES = 1 << 20
# How torchrun, srun, mpirun and jsrun have numbered the launchers. A library that saw these would
# take them for its replica's ranks. Those that describe the job or its resources stay.
_OF_LAUNCHERS = (
    *("TORCHELASTIC_", "JSM_NAMESPACE_"),
    *(f"SLURM_{name}" for name in ("NTASKS", "NPROCS", "PROCID", "LOCALID", "NODEID", "GTIDS")),
    *("SLURM_TASKS_PER_NODE", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"),
    *("OMPI_", "PMI_", "PMIX_", "MV2_COMM_WORLD_", "MPI_LOCAL"),
)


class Machine:
    def __init__(self, options: Options, address: str = addresses.LOOPBACK) -> None:
        self._options, self.address = options, address
        self.run, self.run_dir = RunNames(), ""  # once the supervisor has named the run
        self.launch = ""  # likewise
        self.name = socket.gethostname()
        if not options.settings.alone:
            self.name += f"-{os.getpid() if options.settings.min_hosts else options.host}"
        self.loopback, self._devices = addresses.is_loopback(address), Devices(options)
        # A rank holds a socket for each of its peers, and the launcher five files for each rank.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

        _sweep()
        self.scratch = SHARED_MEMORY / f"{_PREFIX}{os.getpid()}-{secrets.token_hex(4)}"
        self.memory = self.scratch / "memory"
        try:
            self._lock = self._make_scratch()
        except OSError as error:
            raise refusal(f"write to {SHARED_MEMORY}", error, "mount a tmpfs there") from None

    def tend(self) -> None:
        """Make the scratch folder again if systemd has emptied /dev/shm at a user's logout."""
        with contextlib.suppress(OSError):
            if not os.fstat(self._lock).st_nlink or not self.memory.exists():
                fcntl.flock(self._lock, fcntl.LOCK_UN)
                old, self._lock = self._lock, self._make_scratch()
                os.close(old)

    def _make_scratch(self) -> int:
        with contextlib.ExitStack() as undo:
            self.scratch.mkdir(mode=0o700, exist_ok=True)
            undo.callback(shutil.rmtree, self.scratch, ignore_errors=True)
            lock = os.open(self.scratch, os.O_RDONLY)
            undo.callback(os.close, lock)
            fcntl.flock(lock, fcntl.LOCK_EX)
            self.memory.mkdir(exist_ok=True)
            undo.pop_all()
        return lock

    def store_file(self, life: int) -> str | None:
        """Name the file in which a replica's ranks meet. With None they meet over TCP."""
        self.tend()
        with contextlib.suppress(OSError):
            if self.loopback and shutil.disk_usage(self.scratch).free >= _RENDEZVOUS_BYTES:
                return str(self.scratch / f"{life}.store")
        return None

    def close(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)
        os.close(self._lock)

    def environment(self) -> dict[str, str]:
        """Return the fork server's variables, which every worker inherits."""
        defaults, settings = {"OMP_NUM_THREADS": "1"}, self._options.settings
        defaults["WANDB_RESUME"] = "allow"  # a new leader goes on with the same run
        defaults["WANDB__TRANSACTION_LOG_FLUSH_INTERVAL"] = "0.02"  # a kill loses what waits
        defaults["HYDRA_FULL_ERROR"] = "1"  # else an exception reaches paft as a bare exit code
        defaults["PAFT_HOST_SLOTS"] = str(settings.slots_a_host)
        if os.isatty(STDOUT):  # workers write to pipes, where Rich's bars would not move
            defaults |= {"TTY_COMPATIBLE": "1", "COLUMNS": str(shutil.get_terminal_size().columns)}
        if self._devices.any:
            # Else an error between replicas makes the script's own NCCL group end the process.
            defaults["TORCH_NCCL_DUMP_ON_TIMEOUT"] = "0"
            # Else torch.cuda.is_available() in a preloaded module spoils CUDA for every fork.
            defaults["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
            if settings.hosts == 1 and self._devices.shared:
                defaults["PAFT_BACKEND"] = "gloo"  # NCCL refuses two ranks on one GPU
        if interface := addresses.interface_of(self.address):
            defaults[addresses.INTERFACE_VARIABLE] = interface
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(_OF_LAUNCHERS)}
        return defaults | inherited

    def spec(self, assignment: Assignment, given: RankAssignment, run_dir: Path) -> WorkerSpec:
        return WorkerSpec(
            life=assignment.life,
            replica=assignment.replica,
            rank=given.rank,
            replica_size=self._options.settings.layout.replica_size,
            first_leader=assignment.first_leader,
            host=self.name,
            address=self.address,
            memory_dir=str(self.memory),
            replicas=self._options.settings.layout.replicas,
            failpoints=given.failpoints,
            building=assignment.building,
            buildings=self._options.settings.count_buildings,
            run_dir=str(run_dir),
            run=self.run,
            debug=self._options.debug,
        )

    def rank_variables(
        self, assignment: Assignment, given: RankAssignment, at: RendezvousAddress
    ) -> dict[str, str]:
        size = self._options.settings.layout.replica_size
        variables = {
            "RANK": given.rank,
            "WORLD_SIZE": size,
            "LOCAL_RANK": assignment.ranks.index(given),
            "LOCAL_WORLD_SIZE": len(assignment.ranks),
            "GROUP_RANK": assignment.group,
            "GROUP_WORLD_SIZE": assignment.groups,
            "ROLE_RANK": given.rank,
            "ROLE_WORLD_SIZE": size,
            "MASTER_ADDR": at.address,
            "MASTER_PORT": at.port,
            "PAFT_REPLICA": assignment.replica,
            "TORCHELASTIC_RUN_ID": self.run.id,
            LAUNCH_VARIABLE: self.launch,
            **self.run_variables(),
        }
        if not os.environ.get("WANDB_RUN_ID"):
            variables["WANDB_RUN_ID"] = self.run.experiment
        devices = [other.device for other in assignment.ranks]
        return {k: str(v) for k, v in variables.items()} | self.slot_variables(given.slot, devices)

    def run_variables(self) -> dict[str, str]:
        return {"PAFT_RUN_ID": self.run.id, "PAFT_RUN_DIR": self.run.folder or self.run_dir}

    def slot_variables(self, slot: str, devices: list[int]) -> dict[str, str]:
        """Return the variables with which ``LOCAL_RANK`` selects the slot's GPU."""
        if not self._devices.any:
            return {"PAFT_SLOT": slot}
        return {"PAFT_SLOT": slot, "CUDA_VISIBLE_DEVICES": ",".join(self._devices.of(devices))}


def _sweep() -> None:
    """Remove what was left when a launcher and its fork server were both killed."""
    for memory in SHARED_MEMORY.glob(f"{_PREFIX}*/memory"):
        with contextlib.suppress(OSError):
            folder = os.open(memory.parent, os.O_RDONLY)
            try:
                fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(memory.parent)
            finally:
                os.close(folder)
