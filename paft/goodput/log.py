"""Finding a run's event log, following it as it grows, and telling how the run stands."""

import signal
from collections.abc import Iterator
from pathlib import Path

from paft import events
from paft.fleet.messages import PREEMPTED
from paft.goodput.summary import RunState


class NoRunError(Exception):
    """The path holds no event log that can be read."""


def find_run(path: Path) -> Path:
    """The run directory that the path names: itself, or the one around a log."""
    run_dir = path.parent if path.name == events.LOG_NAME else path
    try:
        (run_dir / events.LOG_NAME).open("rb").close()
    except (FileNotFoundError, NotADirectoryError):
        inside = max(run_dir.glob(f"*/{events.LOG_NAME}"), default=None)
        problem = f"holds no {events.LOG_NAME}" if run_dir.exists() else "does not exist"
        remedy = f"try {inside.parent}" if inside else "give the --run-dir of a `paft run`"
        raise NoRunError(f"{run_dir} {problem}; {remedy}.") from None
    except OSError as error:
        raise NoRunError(f"cannot read {error.filename}: {error.strerror}.") from None
    return run_dir


class Tail:
    """Each ``read`` gives the events that were logged since the one before."""

    def __init__(self, run_dir: Path) -> None:
        self._path = run_dir / events.LOG_NAME
        self._offset = 0

    def read(self) -> Iterator[events.AnyEvent]:
        if not self._path.exists():
            return
        with self._path.open("rb") as log:
            log.seek(self._offset)
            for line in log:
                event = events.decode(line)
                if event is None and not line.endswith(b"\n"):
                    return  # it may still be being written
                self._offset += len(line)
                if event is not None:
                    yield event


def precedes_launch(event: events.Event) -> bool:
    """A launch's first coordinator logs before ``RunStarted``: no sign of the last one's life."""
    return isinstance(event, events.CoordinatorStarted) and not event.restarted


def run_state(live: bool, outcome: events.Outcome | None, exit_code: int | None) -> RunState:
    """From the newest launch's ``Finished`` and ``RunEnded``, where it has them."""
    if exit_code is None:
        return "live" if live else "crashed"
    if outcome == "preempted" or exit_code == PREEMPTED:
        return "preempted"
    if exit_code == 128 + signal.SIGINT:
        return "stopped"
    return "failed" if exit_code else "done"
