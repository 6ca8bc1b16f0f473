"""What one launcher is to do, and whether it can."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from paft.control.store import EtcdJob
from paft.errors import UserError
from paft.faults.kinds import Fault
from paft.fleet.injection import slots_hit
from paft.fleet.messages import SCRIPT, LaunchSettings
from paft.fleet.topology.buildings import Buildings
from paft.system.shortage import is_shortage
from paft.system.sources import Sources


class LaunchError(UserError):
    """The launcher cannot start. The text is for the user."""

    def __init__(self, text: str, code: int = 1) -> None:
        """The launcher exits with ``code`` if it has started, and otherwise with 2."""
        super().__init__(text)
        self.code = code


class ShortageError(LaunchError):
    """The launcher lacks room, descriptors or a host's name, which may yet come."""


def refusal(action: str, error: OSError, remedy: str) -> LaunchError:
    if is_shortage(error):
        return ShortageError(f"cannot {action}: {error.strerror}")
    return LaunchError(f"cannot {action}: {error.strerror}; {remedy}.")


def check_command(command: Sequence[str]) -> None:
    """Refuse what no worker could run. Nothing is imported, so only a module's top is sought."""
    name = command[command[0] == "-m"]
    if command[0] != "-m":
        if not Path(name).is_file() or not os.access(name, os.R_OK):
            raise LaunchError(
                f"cannot read the script {name!r}; give the path of a Python file, or -m and a "
                "module, after paft's own flags."
            )
    elif not _is_module(name) or (name.endswith(".py") and Path(name).is_file()):
        raise LaunchError(f"-m takes a module's name, such as package.train, not {name!r}.")
    elif not (PathFinder.find_spec(top := name.partition(".")[0], [""]) or find_spec(top)):
        raise LaunchError(
            f"there is no module {top!r}; start in the folder that holds it, or install it."
        )


def _is_module(name: str) -> bool:
    return bool(re.fullmatch(r"[\w-]+(\.[\w-]+)*", name))


@dataclass(frozen=True)
class Options:
    settings: LaunchSettings
    command: tuple[str, ...]  # as after `python`: a script, or -m and a module; then arguments
    host: int = 0
    address: str = "127.0.0.1:0"  # the coordinator's, if that is given
    standalone: bool = False  # `paft coordinator` runs it, and no launcher does
    etcd: EtcdJob | None = None
    run_dir: Path | None = None
    preload: tuple[str, ...] = ()
    health_check: str | None = None
    grace: float = 25.0
    neighbour: int = 0  # how many launchers come before this one on its machine
    building: str = ""
    debug: bool = False
    on_event: str | None = None

    @property
    def coordinates(self) -> bool:
        """Whether its flags give this launcher the coordinator, which ends the job if it leaves."""
        return bool(self.address) and not (self.host or self.standalone or self.settings.min_hosts)

    def sources(self) -> Sources:
        if self.command[0] == "-m":
            return Sources.of_module(self.command[1])
        return Sources.of(Path(self.command[0]), SCRIPT)

    def check(self) -> None:
        settings, layout = self.settings, self.settings.layout
        check_command(self.command)
        if settings.min_replicas > layout.replicas:
            raise LaunchError(
                f"--min-replicas {settings.min_replicas} is more than the job's "
                f"{layout.replicas}; lower it, or raise --replicas."
            )
        if layout.size % settings.hosts:
            raise LaunchError(
                f"{layout.size} slots (ranks and spares) do not divide among {settings.hosts} "
                "launchers; change --replicas, --replica-size or --spares."
            )
        if self.host >= settings.hosts:
            raise LaunchError(f"--host must be below --hosts {settings.hosts}, not {self.host}.")
        for module in self.preload:
            if not _is_module(module):
                raise LaunchError(f"--preload takes a module's name, not {module!r}.")
        buildings = self._buildings()
        for fault in settings.faults:
            if problem := self._problem(fault, buildings):
                raise LaunchError(f"--inject {fault.text!r}: {problem}")

    def _buildings(self) -> Buildings:
        """Return the buildings that the flags describe. Raise ``UserError`` if they cannot be."""
        settings = self.settings
        if settings.named_buildings and not re.fullmatch(r"\w[\w.-]{0,63}", self.building):
            raise LaunchError(
                f"--building takes up to 64 letters, digits and any of _.-, not {self.building!r}."
            )
        most = min(settings.hosts, settings.layout.replicas)
        if settings.named_buildings and settings.buildings > most:
            raise LaunchError(
                f"--buildings {settings.buildings} is more than this job can fill, as each needs "
                "a host and a replica; lower it, or raise --hosts and --replicas. To emulate "
                "buildings, leave out --building."
            )
        return settings.find_buildings({0: self.building} if settings.alone else {})

    def _problem(self, fault: Fault, buildings: Buildings) -> str | None:
        layout, names = buildings.layout, buildings.names
        if fault.building and names and fault.building not in names:
            return f"there is no building {fault.building!r}: the job has {', '.join(names)}."
        if fault.building and not buildings.areas:
            return "the job has no buildings; give --buildings N, or each host's --building."
        for replica in (fault.replica, fault.peer):
            if isinstance(replica, int) and replica >= layout.replicas:
                return f"there is no replica {replica}: replicas are 0 to {layout.replicas - 1}."
        if fault.rank is not None and fault.rank >= layout.replica_size:
            return f"there is no rank {fault.rank}: ranks are 0 to {layout.replica_size - 1}."
        if fault.kind == "cut" and layout.replicas < 2:
            return "a link joins two replicas, and this job has one."
        if fault.target == "coordinator" and self.host == 0 and self.standalone:
            return "the coordinator runs separately, so send it the signal yourself."
        if fault.dir and "://" in fault.dir:
            return "dir must be a local folder."
        try:
            slots_hit(fault, buildings)
        except ValueError as error:
            return str(error)
        return None
