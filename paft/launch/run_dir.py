"""Chooses a run's directory, and keeps two live jobs out of one."""

import fcntl
import itertools
import socket
import time
from contextlib import ExitStack
from pathlib import Path
from typing import IO

from paft.control.sockets import split_address
from paft.control.store import open_store
from paft.control.store.files import RunFolder
from paft.control.store.interface import Store
from paft.fleet.messages import ExitStatus
from paft.fleet.records import SupervisorRecord
from paft.launch.options import LaunchError, Options, refusal
from paft.launch.output import LOG_FOLDER

DEFAULT_PARENT = Path("paft-runs")


def create(run_dir: Path) -> Path:
    try:
        (run_dir / LOG_FOLDER).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _unwritable(run_dir, error) from None
    return run_dir.absolute()


def fresh() -> Path:
    """A new directory that is named after the time."""
    stamp = time.strftime("%Y%m%d-%H%M%S")
    for number in itertools.count(1):
        path = DEFAULT_PARENT / (stamp if number == 1 else f"{stamp}-{number}")
        try:
            path.mkdir(parents=True)
            break
        except OSError as error:
            if not (isinstance(error, FileExistsError) and path.exists()):
                raise _unwritable(DEFAULT_PARENT, error) from None
    return path


def claim(run_dir: Path, options: Options) -> IO[bytes]:
    """Begin a launch here. The directory is this launcher's while the returned file is open."""
    path, store = run_dir / "launcher.lock", open_store(run_dir)
    taken = _answers(store.address() or "") and store.is_live()
    try:
        with ExitStack() as undo:
            lock = undo.enter_context(path.open("ab"))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:  # some shared filesystems have no locks; epochs still hold
                taken |= isinstance(error, BlockingIOError)
            if taken:
                raise LaunchError(
                    f"a live job is using {run_dir}; end it, or give another --run-dir."
                )
            if not _goes_on(store, options):
                store.reset()
            undo.pop_all()
    except OSError as error:
        raise _unwritable(run_dir, error) from None
    return lock


def exit_status(run_dir: RunFolder, sender: str) -> ExitStatus | None:
    """How this launcher's run ended, if the coordinator's record is in this directory."""
    try:
        record = SupervisorRecord.decode(open_store(run_dir).last().supervisor)
    except OSError:
        return None
    return record.exit_status if record and sender in record.senders.values() else None


def _answers(address: str) -> bool:
    try:
        socket.create_connection(split_address(address), timeout=2).close()
    except (OSError, ValueError):
        return False
    return True


def _goes_on(store: Store, options: Options) -> bool:
    """Whether other hosts may still be running the job that this host coordinated."""
    stored = store.last().supervisor if options.settings.hosts > 1 else None
    if not (record := SupervisorRecord.decode(stored)):
        return False
    same = (record.settings, record.command) == (options.settings, options.command)
    return same and not (record.exit_status or record.preempting or record.over)


def _unwritable(run_dir: Path, error: OSError) -> LaunchError:
    return refusal(f"write to the run directory {run_dir}", error, "give another --run-dir")
