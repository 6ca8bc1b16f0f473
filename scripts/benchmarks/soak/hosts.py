"""A run's launchers, each of which stands for a host, and the processes under them."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import psutil

from paft.control.addresses import LOOPBACK, reserve_port
from paft.fleet.messages import PREEMPTED
from scripts.benchmarks.soak.setups import Setup

MARK = "PAFT_SOAK"  # in the environment of every process of the run, however it is orphaned


class Failure(Exception):
    """The run did not survive."""


class Host:
    def __init__(self, command: list[str], folder: Path, number: int) -> None:
        self._command, self._folder, self.number = command, folder, number
        self.launchers: list[int] = []  # every one that it has had
        self.start()

    def start(self) -> None:
        with (self._folder / f"output{self.number}").open("ab") as output:
            self.launcher = psutil.Popen(
                self._command,
                env=os.environ | {MARK: str(self._folder)},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # as on a host of its own
            )
        self.launchers.append(self.launcher.pid)
        self.may_exit: set[int] = set()  # with these codes, after what was done to it
        self.preempted = False

    def processes(self) -> Iterator[tuple[str, psutil.Process]]:
        """With their roles."""
        if self.launcher.poll() is not None:
            return
        yield "launcher", self.launcher
        for process in self.launcher.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                words = process.cmdline()
                if "paft.launch.coordinator" in words:
                    yield "coordinator", process
                elif "paft.checkpoint.service" in words:
                    yield "writer", process
                elif "paft.launch.forkserver" not in words:
                    yield "other", process
                elif process.ppid() == self.launcher.pid:
                    yield "fork server", process
                else:  # a health check has one thread, and so has a child before its exec
                    yield "worker" if process.num_threads() > 1 else "other", process

    def shared_memory(self, *, ever: bool = False) -> list[Path]:
        pids = self.launchers if ever else self.launchers[-1:]
        return [path for pid in pids for path in Path("/dev/shm").glob(f"paft-launcher-{pid}-*")]


class Run:
    """Its hosts have the shape of ``on``. Like a scheduler, it starts a lost launcher again."""

    def __init__(
        self, folder: Path, setup: Setup, on: Setup, flags: list[str], steps: int, pause: float
    ) -> None:
        folder.mkdir()
        self.folder, self._port = folder, reserve_port(LOOPBACK)
        start = [sys.executable, "-m", "paft", "run", f"--run-dir={folder}", *flags]
        file = Path(__file__).with_name("trainer_job.py" if setup.loop == "trainer" else "job.py")
        script = [str(file), str(folder), str(steps), str(pause), json.dumps(asdict(setup))]
        port = self._port.getsockname()[1]
        self.hosts = [
            Host([*start, *on.flags(number, port), *script], folder, number)
            for number in range(on.hosts)
        ]

    def goes_on(self) -> bool:
        # A spare leaves at once. Its successor would join the job that is ending, and end with it.
        if any(host.preempted and host.launcher.poll() is None for host in self.hosts):
            return True
        for host in self.hosts:
            if (code := host.launcher.poll()) in host.may_exit:
                # Its successor may yet hear of that, from a host that has not left the job.
                stays = (each.may_exit for each in self.hosts if each.launcher.poll() is None)
                owed = {PREEMPTED} & (host.may_exit - {code}).union(*stays)
                host.start()
                host.may_exit |= owed
            elif code:
                raise Failure(f"the launcher of host {host.number} exited with {code}")
        return any(host.launcher.poll() is None for host in self.hosts)

    def processes(self) -> list[psutil.Process]:
        everyone, mark = psutil.process_iter(["environ"]), str(self.folder)
        return [each for each in everyone if (each.info["environ"] or {}).get(MARK) == mark]

    def final_state(self) -> set[tuple[int, int, str, float]]:
        """One entry a rank, if all replicas agree."""
        notes = map(json.loads, (self.folder / "notes.jsonl").read_text().splitlines())
        return {(note["steps"], note["rank"], note["hash"], note["loss"]) for note in notes}

    def close(self) -> None:
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self._port.close()
