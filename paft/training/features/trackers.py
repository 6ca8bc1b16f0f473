"""Makes TensorBoard, W&B and Hydra see one run, with each step once, whoever leads.

The leader notes in the run directory what it has logged in its latest step. A later leader
leaves out whatever it repeats of that step or an earlier one.
"""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paft.compat.tensorboard import file_of
from paft.fleet.worker import STAMP, launch_spec
from paft.protocol.plans import RestorePlan
from paft.protocol.votes import Found
from paft.system import leadership
from paft.training.connection.environment import Environment
from paft.training.features.points import Feature

if TYPE_CHECKING:
    from paft.training.inner_loop import InnerLoop

_EMPTY = 200  # bytes of an event file that has only its version


class Trackers(Feature):
    current: "Trackers | None" = None  # during a job's steps
    purged = False  # the script has told TensorBoard to forget steps, so it logs them again

    def __init__(self, env: Environment) -> None:
        assert env.spec and env.run_dir
        self._experiment, self._job = env.spec.run.experiment, env.job
        self._path = env.run_dir / f"logged-{env.job}"
        self.step, self.history = 0, ""
        self._term: tuple[int, str] | None = None  # in which the fields below were read
        self._file: int | None = None
        self._earlier: tuple[int, list[str]] = 0, []  # a former leader's step, and its keys there
        self._noted = 0  # the step whose keys the file holds
        self.undone = False  # logged steps were taken back, and the new ones will differ

    def before_step(self, loop: "InnerLoop") -> None:
        Trackers.current, self.step = self, loop.number
        self.history = f"{self._experiment}/{len(loop.plan.state.rollbacks)}"

    def after_restore(self, plan: RestorePlan, found: Found, meta: Any) -> Found:
        if not plan.rollback and not found.step:  # whatever an earlier launch logged is void
            with suppress(OSError):
                self._path.unlink()
        return found

    def close(self) -> None:
        Trackers.current = None
        self._close_file()
        if os.environ.get("WANDB_RUN_ID", "").startswith(self._experiment):
            os.environ["WANDB_RUN_ID"] = f"{self._experiment}-job-{self._job + 2}"

    def once(self, key: str, write: Callable[[], None], *, anyway: bool = False) -> None:
        if self._term != (leadership.term, self.history):
            self._term = leadership.term, self.history
            self._read()
        step, keys = self._earlier
        if not anyway and (self.step < step or (self.step == step and ascii(key) in keys)):
            return
        write()
        with suppress(OSError):
            if self._file is not None:
                head = "" if self._noted == self.step else f"{self.history}\n{self.step}\n"
                if head:
                    os.ftruncate(self._file, 0)
                os.write(self._file, f"{head}{key!a}\n".encode())
                self._noted = self.step

    def _read(self) -> None:
        self._close_file()
        self._earlier, self._noted, self.undone = (0, []), 0, False
        with suppress(OSError, ValueError):
            self._file = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
            history, step, *keys = self._path.read_text().splitlines()
            if history == self.history:
                self._earlier, self._noted = (int(step), keys), int(step)
            self.undone = history != self.history and int(step) >= self.step

    def _close_file(self) -> None:
        if self._file is not None:
            os.close(self._file)
        self._file = None


def experiment() -> str:
    """The name for what a library would name after its own process's start, if there is one."""
    spec = launch_spec(os.environ)
    return spec.run.experiment if spec else ""


def patch_tensorboard(module: Any) -> None:
    make, add = module.SummaryWriter.__init__, module.FileWriter.add_event

    @wraps(make)
    def init(self: Any, log_dir: Any = None, comment: str = "", *args: Any, **kwargs: Any) -> None:
        folder = log_dir or (experiment() and f"runs/{experiment()}{comment}")
        make(self, folder, comment, *args, **kwargs)

    @wraps(add)
    def add_event(self: Any, event: Any, step: Any = None, walltime: Any = None) -> None:
        def write() -> None:
            assert trackers
            seen, self._paft_term = vars(self).get("_paft_term"), term
            if seen != term:
                _write_last(self, module)
            # A purge is for all tags, so it must not be made at a step that counts epochs.
            if vars(self).get("_paft_purged") != term and abs(int(step) - trackers.step) <= 1:
                self._paft_purged = term
                if trackers.undone:
                    add(self, module.Event(session_log=module.SessionLog(status="START")), step)
            add(self, event, step, walltime)
            if "://" not in folder:
                self.flush()  # a kill would lose what waits

        trackers, folder = Trackers.current, self.get_logdir()
        Trackers.purged |= event.HasField("session_log")
        if not (trackers and leadership.leads and event.summary.value) or step is None:
            add(self, event, step, walltime)
            return
        term = leadership.term, trackers.history
        key = f"{folder} {event.summary.value[0].tag} {int(step)}"
        trackers.once(key, write, anyway=Trackers.purged)

    module.SummaryWriter.__init__, module.FileWriter.add_event = init, add_event


def _write_last(writer: Any, module: Any) -> None:
    """TensorBoard reads files by name, which begins with the second in which each was made."""
    folder, own = writer.get_logdir(), file_of(writer)
    with suppress(OSError):
        files = (file for file in Path(folder).glob("events.out.*") if file.name > own.name)
        if any(file.stat().st_size > _EMPTY for file in files):
            time.sleep(1.001 - time.time() % 1)
            writer.event_writer.close()
            writer.event_writer = module.EventFileWriter(folder)


def patch_wandb(module: Any) -> None:
    own = module.Run.log

    @wraps(own)
    def log(self: Any, data: Any, *args: Any, **kwargs: Any) -> None:
        if not (trackers := Trackers.current) or not isinstance(data, dict):
            own(self, data, *args, **kwargs)
        elif leadership.leads:
            key = f"{self.id} {sorted(map(str, data))}"
            trackers.once(key, lambda: own(self, data, *args, **kwargs))
        elif not self.id.startswith(experiment()):  # else every replica has this one run
            own(self, data, *args, **kwargs)

    module.Run.log = log


def patch_transformers(module: Any) -> None:
    own = module.default_logdir
    module.default_logdir = lambda: f"runs/{experiment()}" if experiment() else own()


def patch_hydra(module: Any) -> None:
    """``${now:...}`` names the output folder, which every life must name alike."""

    class Clock:
        @staticmethod
        def now() -> datetime:
            stamp = experiment().rpartition("-")[0]
            return datetime.strptime(stamp, STAMP) if stamp else datetime.now()

    module.datetime = Clock
