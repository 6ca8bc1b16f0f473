"""A job that trains until its test stops it, so that each fault can wait for the last to heal."""

import contextlib
import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import torch

from paft import checkpoint, events
from tests import jobs
from tests.end_to_end.faults import acts
from tests.training import train

PATIENCE = 120
SCRIPT = {"steps": 5000, "batch_size": 12}


class LiveJob:
    def __init__(self, folder):
        self.folder, self.run_dir = folder, folder / "run"
        self.checkpoints = folder / "checkpoints"
        (folder / "disk").mkdir()
        self.checkpoints.symlink_to("disk")
        self.launchers, self._processes = [], []
        self._expected = []  # processes whose exit would be a surprise
        self._log, self._read, self._scene = [], 0, 0

    # Starting and ending.

    def launch(self, *flags, inject=(), hooks=None, prefix=(), checkpoints=False, **settings):
        """Start a launcher. `settings` are the Job's."""
        hooks = {k: f"{code}\n{(hooks or {}).get(k, '')}" for k, code in acts.HOOKS.items()}
        words = jobs.command(
            self.folder,
            flags=[str(flag) for flag in flags],
            inject=inject,
            hooks=hooks,
            checkpoints=checkpoints,
            job={"exact": True, **settings},
            **SCRIPT,
        )
        self.launchers.append(self.start([*prefix, *words]))
        return self.launchers[-1]

    def paft(self, *words, prefix=()):
        return self.start([*prefix, sys.executable, "-m", "paft", *map(str, words)])

    def start(self, words):
        with (self.folder / "output").open("a") as output:
            process = subprocess.Popen(
                words,
                cwd=self.folder,
                env=jobs.environment(PAFT_SECRET="for the tests alone"),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        self._processes.append(process)
        self._expected.append(process)
        return process

    def ended(self, process):
        """Wait for its exit code."""
        self._expected.remove(process)
        return process.wait(PATIENCE)

    def kill(self, process):
        process.kill()
        self.ended(process)

    def finish(self):
        """Stop the job, which must then hold the state of an undisturbed run."""
        (self.folder / "stop").touch()
        assert {self.ended(process) for process in list(self._expected)} == {0}
        run = jobs.Run(self.folder, 0, self.output)
        assert run.hash == self.undisturbed(self.notes("end")[0]["steps"]).hash
        assert _has_one_history(self.log)

    def assert_stopped_after(self, step):
        """The job has ended early, and stored that step as an undisturbed run has it."""
        assert not self.notes("end")
        kept = checkpoint.load(self.checkpoints, step)["model"]
        torch.testing.assert_close(kept, self.undisturbed(step).weights, rtol=0, atol=0)

    def undisturbed(self, steps):
        folder = self.folder / "undisturbed"
        folder.mkdir()
        (folder / f"break-{steps}-0").touch()
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            train.main(folder=folder, **SCRIPT)
        finally:
            torch.set_num_threads(threads)
        return jobs.Run(folder, 0, "")

    def close(self):
        for process in self._processes:
            if process.poll() is None:
                send(family(process), signal.SIGKILL)
                process.wait()
        print(self.output)  # pytest shows it if the test has failed

    # Watching.

    @property
    def output(self):
        return (self.folder / "output").read_text() if self._processes else ""

    @property
    def log(self):
        with (
            contextlib.suppress(FileNotFoundError),
            (self.run_dir / "events.jsonl").open("rb") as f,
        ):
            f.seek(self._read)
            for line in f:
                if line.endswith(b"\n"):
                    self._read += len(line)
                    self._log.append(events.decode(line))
        return self._log

    def scene(self):
        """From here on, earlier events do not count."""
        self._scene = len(self.log)

    def seen(self, kind, /, **fields):
        return [
            event
            for event in self.log[self._scene :]
            if isinstance(event, kind) and _matches(event, fields)
        ]

    def losses(self):
        return [(lost.replica, lost.cause.kind) for lost in self.seen(events.ReplicaLost)]

    def notes(self, kind, **fields):
        path = self.folder / "notes.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        wanted = {"kind": kind, **fields}.items()
        return [note for note in map(json.loads, lines) if wanted <= note.items()]

    def until(self, condition, what):
        deadline = time.monotonic() + PATIENCE
        while True:
            codes = [process.poll() for process in self._expected]
            if found := condition():
                return found
            assert set(codes) <= {None}, f"a process exited before {what}"
            assert time.monotonic() < deadline, f"waited {PATIENCE} s for {what}"
            time.sleep(0.05)

    def wait(self, kind, /, **fields):
        """The scene's first such event. A field is given by its value, or by a test of it."""
        return self.until(lambda: self.seen(kind, **fields), f"{kind.__name__} {fields}")[0]

    def wait_for_note(self, kind, **fields):
        return self.until(lambda: self.notes(kind, **fields), f"note {kind} {fields}")[0]

    def trains_on(self, replicas):
        """Wait for three more commits in a row by that many replicas, none of them healing."""
        start = len(self.log)

        def steady():
            last = self.log[start:]
            last = [e for e in last if isinstance(e, events.Committed | events.ReplicaLost)][-3:]
            fields = {"replicas": replicas, "joiners": 0}
            return sum(isinstance(e, events.Committed) and _matches(e, fields) for e in last) == 3

        self.until(steady, f"steady training on {replicas} replicas")

    def worker(self, replica):
        return psutil.Process(self.notes("step", replica=replica)[-1]["pid"])

    # Acting.

    def ask(self, replica, place, act, *arguments):
        """Have the replica call a function of `acts` when it next passes the place."""
        draft = self.folder / "draft"
        draft.write_text(json.dumps([act.__name__, arguments]))
        draft.rename(self.folder / f"{place}-{replica}.act")

    def gate(self, step):
        """A file that holds replicas at the end of this step's body, until it is removed."""
        path = self.folder / f"gate-{step}"
        path.touch()
        return path

    def hold(self):
        """Hold the job at the end of a step in the near future, and return that step."""
        while True:
            step = self.notes("step")[-1]["step"] + 2
            self._held = self.gate(step)
            if not self.notes("step", step=step):
                return self.wait_for_note("gate", step=step)["step"]
            self.release()

    def release(self):
        self._held.unlink()

    def kill_workers(self, wipe):
        """Kill every worker at once, and lose the snapshots of the launchers in `wipe`."""
        servers = [child(launcher, "paft.launch.forkserver") for launcher in self.launchers]
        send(servers, signal.SIGSTOP)  # or the first to die could be back before the last has
        workers = [worker for server in servers for worker in server.children()]
        send(workers, signal.SIGKILL)
        self.until(lambda: all(worker.status() == "zombie" for worker in workers), "their deaths")
        for launcher in wipe:
            (memory,) = Path("/dev/shm").glob(f"paft-launcher-{launcher.pid}-*/memory")
            for snapshots in memory.iterdir():
                shutil.rmtree(snapshots)
        send(servers, signal.SIGCONT)

    @contextlib.contextmanager
    def storage_away(self):
        """A link that leads to itself fails every access, and comes and goes atomically."""

        def point(target):
            (self.folder / "link").symlink_to(target)
            (self.folder / "link").replace(self.checkpoints)

        point("checkpoints")
        yield
        point("disk")


def family(process):
    parent = psutil.Process(process.pid)
    return [parent, *parent.children(recursive=True)]


def child(process, module):
    return next(each for each in family(process) if module in each.cmdline())


def send(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def has(text):
    return lambda whole: text in whole


def _matches(event, fields):
    return all(
        wanted(getattr(event, name)) if callable(wanted) else getattr(event, name) == wanted
        for name, wanted in fields.items()
    )


def _has_one_history(log):
    """Within a branch, no step commits twice."""
    step = 0
    for event in log:
        if isinstance(event, events.Committed) and event.step <= step:
            return False
        if isinstance(event, events.Began | events.Committed):
            step = event.step
    return True
