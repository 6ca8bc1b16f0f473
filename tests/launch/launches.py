"""Starts real launchers, and waits for what they log."""

import contextlib
import os
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

from paft import events

PAFT = [sys.executable, "-m", "paft"]
PATIENCE = 120.0

# Trains until a file named "stop" appears.
TRAINING = """
    import os, pathlib, time, torch, paft
    model = torch.nn.Linear(2, 1)
    if int(os.environ["WORLD_SIZE"]) > 1:
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with paft.Job(model, optimizer, 4) as job:
        for step in job.steps(10**6):
            for _ in step:
                model(torch.ones(2)).sum().backward()
            optimizer.step()
            time.sleep(0.02)
            if pathlib.Path("stop").exists():
                job.stop()
    if job.is_leader:
        print("the end")
"""


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.02)
    return found


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Folder:
    """A user's folder, and the processes started in it."""

    def __init__(self, path):
        self.path, self.run_dir = path, path / "run"
        self._stack = contextlib.ExitStack()
        self._outputs = {}
        path.mkdir()

    def write(self, name, text):
        (self.path / name).write_text(textwrap.dedent(text))

    def address(self):
        """Held, so that only a server that asks for this very port gets it."""
        holder = self._stack.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{holder.getsockname()[1]}"

    def start(self, *arguments, command=PAFT, stdin=None):
        outputs = [self.path / f"{len(self._outputs)}.{name}" for name in ("out", "err")]
        with outputs[0].open("wb") as out, outputs[1].open("wb") as err:
            process = subprocess.Popen(
                [*command, *arguments], cwd=self.path, stdin=stdin, stdout=out, stderr=err
            )
        self._outputs[process] = outputs
        self._stack.callback(_end, process)
        return process

    def run(self, *arguments):
        return self.start("run", "--run-dir", "run", *arguments)

    def result(self, process):
        """Its exit code, stdout and stderr."""
        return process.wait(PATIENCE), *(path.read_text() for path in self._outputs[process])

    def logged(self, kind, **fields):
        log = events.read(self.run_dir) if (self.run_dir / events.LOG_NAME).exists() else ()
        found = [event for event in log if isinstance(event, kind)]
        return [e for e in found if all(getattr(e, k) == v for k, v in fields.items())]

    def await_commit(self, replicas):
        """Wait for a commit, from now on, by that many replicas."""
        before = len(self.logged(events.Committed, replicas=replicas))
        until(lambda: len(self.logged(events.Committed, replicas=replicas)) > before)

    def stop(self):
        (self.path / "stop").touch()

    def close(self):
        self._stack.close()


def scratch_of(launcher):
    return list(Path("/dev/shm").glob(f"paft-launcher-{launcher.pid}-*"))


def _end(process):
    if process.poll() is None:
        for member in [*psutil.Process(process.pid).children(), psutil.Process(process.pid)]:
            if "paft.launch.forkserver" not in member.cmdline():  # it cleans up
                with contextlib.suppress(OSError):
                    os.kill(member.pid, 9)
        process.wait()
