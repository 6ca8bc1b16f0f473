"""Carries out injected faults, with real signals and real damage to files."""

import contextlib
import os
import shutil
import signal
from collections.abc import Iterator
from pathlib import Path

import psutil

from paft.fleet.fault import Fault
from paft.launch.loop import Loop
from paft.launch.workers.group import WorkerGroup

WRITER_MODULE = "paft.checkpoint.service"


class FaultInjector:
    def __init__(self, group: WorkerGroup, memory: Path, loop: Loop) -> None:
        self._group, self._memory, self._loop = group, memory, loop
        self._hidden: set[Path] = set()

    def strike(self, fault: Fault, life: int | None, rank: int | None, coordinator: int) -> None:
        """``coordinator`` is its pid, or 0. Raises ``OSError`` if there is nothing to break."""
        match fault.kind:
            case "preempt":
                os.kill(os.getpid(), signal.SIGTERM)
            case "wipe":
                for path in self._memory.iterdir():
                    if path.is_dir():
                        shutil.rmtree(path, ignore_errors=True)
                    else:
                        path.unlink(missing_ok=True)
            case "damage":
                _damage(Path(fault.dir or ""))
            case "away":
                self._hide(Path(fault.dir or "").absolute(), fault.duration or 0.0)
            case _:
                for victim in self._victims(fault, life, rank, coordinator):
                    self._signal(fault, victim)

    def close(self) -> None:
        for folder in list(self._hidden):
            self._reveal(folder)

    def _victims(
        self, fault: Fault, life: int | None, rank: int | None, coordinator: int
    ) -> Iterator[psutil.Process]:
        pids = [w.process.pid for w in self._group.workers(life, rank) if not w.exited]
        for pid in filter(None, [coordinator] if fault.target == "coordinator" else pids):
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                if fault.target == "writer":
                    yield from (c for c in process.children() if WRITER_MODULE in c.cmdline())
                else:
                    yield process

    def _signal(self, fault: Fault, victim: psutil.Process) -> None:
        def send(number: int) -> None:
            with contextlib.suppress(psutil.Error):
                victim.send_signal(number)

        send(signal.SIGKILL if fault.kind == "kill" else signal.SIGSTOP)
        if fault.duration:
            self._loop.later(fault.duration, lambda: send(signal.SIGCONT))

    def _hide(self, folder: Path, seconds: float) -> None:
        if folder not in self._hidden:
            folder.rename(_hiding_place(folder))
            self._hidden.add(folder)
            self._loop.later(seconds, lambda: self._reveal(folder))
            # A file in its place, or the writer would just make the folder again.
            shutil.rmtree(folder, ignore_errors=True)
            folder.touch()

    def _reveal(self, folder: Path) -> None:
        self._hidden.remove(folder)
        hidden = _hiding_place(folder)
        folder.unlink(missing_ok=True)
        try:
            hidden.rename(folder)
        except OSError:  # the writer has just made it again
            shutil.copytree(hidden, folder, dirs_exist_ok=True)
            shutil.rmtree(hidden)


def _hiding_place(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.away")


def _damage(folder: Path) -> None:
    """Invert bytes in the middle of the largest file of the newest checkpoint."""
    from paft.checkpoint.store.catalog import DATA, MANIFESTS
    from paft.checkpoint.store.format import Name

    names = filter(None, (Name.parse(path.name) for path in (folder / MANIFESTS).glob("*")))
    files = list((folder / DATA / str(max(names, default=None))).glob("*"))
    if not files:
        raise FileNotFoundError(f"there is no checkpoint with data in {folder}")
    victim = max(files, key=lambda path: path.stat().st_size)
    with victim.open("r+b") as file:
        middle = file.seek(victim.stat().st_size // 2)
        inverted = bytes(byte ^ 0xFF for byte in file.read(64))
        file.seek(middle)
        file.write(inverted)
