"""A live job on test hosts."""

import itertools
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import torch

from paft import events
from paft.control import addresses
from paft.control.store import EtcdJob, open_store
from tests import jobs
from tests.cluster import train
from tests.end_to_end.faults.live import PATIENCE, LiveJob
from tests.end_to_end.faults.network import Network

SECRET = "for the tests alone"
BIN = Path(sys.executable).parent


class ClusterJob(LiveJob):
    """Its commands run in `self.cwd`, which has the script as train.py."""

    def __init__(self, folder, *, ipv6=False):
        super().__init__(folder)
        self.net, self.cwd, self.hosts = Network(folder, ipv6=ipv6), folder, {}
        self.variables = jobs.environment(
            PAFT_SECRET=SECRET, TEST_FOLDER=str(folder), CHECKPOINTS=str(self.checkpoints)
        )
        self.variables["CUDA_VISIBLE_DEVICES"] = ""  # each would be a slot, and get a power limit
        self.variables["PATH"] = f"{BIN}:{self.variables['PATH']}"
        for name in list(self.variables):
            if name.lower().endswith("_proxy") or name.startswith(("GLOO_", "SLURM_", "AWS_")):
                del self.variables[name]
        shutil.copy(train.__file__, folder)
        (folder / "output").touch()
        self._etcd = None

    def share_nothing(self, watcher, endpoints):
        """Returns the flags for that. Each host works on its own disk, and the log is in etcd."""
        self.cwd, self._watcher = self.net.local, watcher
        self._etcd = open_store(EtcdJob(tuple(f"http://{each}" for each in endpoints), "mine"))
        self._tail = self._etcd.tail()
        return "--etcd", ",".join(endpoints), "--job", "mine"

    def add_host(self):
        host = self.net.add()
        shutil.copy(train.__file__, host.disk)
        return host

    def run(self, host, *words, **variables):
        """Start a command whose exit would be a surprise."""
        with (self.folder / "output").open("a") as output:
            process = self._open(host, words, variables, stdout=output, stderr=output)
        self._expected.append(process)
        self.hosts[process] = host
        return process

    def ask(self, host, *words, code=0, **variables):
        """Run a command to its end, and return its output; its errors, if it is to fail."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = self._open(host, words, variables, **pipes)
        output, errors = process.communicate(timeout=PATIENCE)
        assert code is None or process.returncode == code, output + errors
        return errors if code else output

    def launch(self, host, *flags, **variables):
        self.launchers.append(self.run(host, "paft", "run", *flags, "train.py", **variables))
        return self.launchers[-1]

    def status(self, host, *where):
        return json.loads(self.ask(host, "paft", "status", "--json", *where))

    def terminate(self, process):
        (command,) = psutil.Process(process.pid).children()
        command.send_signal(signal.SIGTERM)
        return self.ended(process)

    def lose(self, *hosts):
        for host in hosts:
            host.plug("down")
        for host in hosts:
            host.lose()
        for process in [each for each in self._expected if self.hosts[each] in hosts]:
            self.ended(process)

    @property
    def coordinator(self):
        """Its host."""
        seen = (
            self._watcher.call(self._etcd.look) if self._etcd else open_store(self.run_dir).look()
        )
        ip, _ = addresses.split(seen.claim.address)
        return next(host for host in self.net.hosts if host.address == ip)

    @property
    def log(self):
        if not self._etcd:
            return super().log
        self._log += self._watcher.call(list, self._tail.read())
        return self._log

    def finish(self):
        (self.folder / "stop").touch()
        assert {self.ended(each) for each in self.launchers if each in self._expected} <= {0}
        self.check_weights()
        for before, after in itertools.pairwise(self._commits_and_starts()):
            assert isinstance(after, events.Began) or after.step > before.step, "two histories"

    def check_weights(self):
        ((found, steps),) = {(note["hash"], note["steps"]) for note in self.notes("end")}
        (folder := self.folder / "undisturbed").mkdir()
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            assert found == train.main(folder, steps)
        finally:
            torch.set_num_threads(threads)

    def redone(self):
        """Steps that were applied, and applied again after a later start from an earlier one."""
        reached, again = 0, 0
        for event in self._commits_and_starts():
            again += max(reached - event.step, 0) if isinstance(event, events.Began) else 0
            reached = event.step
        return again

    def close(self):
        self.net.close()
        super().close()

    def _commits_and_starts(self):
        return [event for event in self.log if isinstance(event, events.Began | events.Committed)]

    def _open(self, host, words, variables, **streams):
        words = [*host.prefix, "env", f"--chdir={self.cwd}", *map(str, words)]
        environment = {k: v for k, v in (self.variables | variables).items() if v is not None}
        process = subprocess.Popen(words, env=environment, stdin=subprocess.DEVNULL, **streams)
        self._processes.append(process)
        return process
