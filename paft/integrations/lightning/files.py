"""The files of loggers and of ``ModelCheckpoint``, which pass from one leader to the next."""

import csv
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from fsspec.core import url_to_fs

from paft.integrations.lightning import library
from paft.integrations.patches import replaced
from paft.system.configuration import LAUNCH_VARIABLE

_UNSAVED = ("_last_global_step_saved", "_last_checkpoint_saved", "_defer_save_until_validation")


class Files:
    """Make it before the callbacks are set up."""

    def __init__(self, trainer: Any) -> None:
        package = library.of(trainer)
        self._loggers, self._kinds = trainer.loggers, package.loggers
        saver = package.callbacks.ModelCheckpoint
        self.savers = [each for each in trainer.callbacks if isinstance(each, saver)]
        self._follow_logger = [self._is_in_logs(each.dirpath) for each in self.savers]
        self._launch = os.environ.get(LAUNCH_VARIABLE, "")
        self.rows = [0] * len(self._loggers)  # that each logger has been given
        # A step that is done again must overwrite its checkpoint, and not take another name.
        self._existing: set[str] = set()

    def look(self) -> None:
        for saver in self.savers:
            filesystem, folder = url_to_fs(os.fspath(saver.dirpath or ""))
            self._existing.update(filesystem.find(folder, withdirs=True))  # a sharded one's too

    def exists(self, path: str, _: object = None) -> bool:
        return url_to_fs(path)[1] in self._existing

    def note(self, path: Any, exists: bool) -> None:
        (self._existing.add if exists else self._existing.discard)(url_to_fs(os.fspath(path))[1])

    def take_over(self) -> None:
        """Go on with the job's logs, from the last row that counts."""
        for logger, rows in zip(self._loggers, self.rows, strict=True):
            if isinstance(logger, self._kinds.CSVLogger):
                logger._experiment = _Continued(logger.log_dir, rows)
            elif isinstance(logger, self._kinds.TensorBoardLogger):
                logger.finalize("success")
                if logger._experiment:  # the script may hold it, and it opens anew when it is used
                    logger._experiment.log_dir = logger.log_dir

    @contextmanager
    def set_up_again(self) -> Iterator[None]:
        """A graph is traced on one rank, and hyperparameters would erase TensorBoard's curve."""
        with ExitStack() as stack:
            for logger in self._loggers:
                stack.enter_context(replaced(logger, log_graph=_nothing))
                if isinstance(logger, self._kinds.TensorBoardLogger):
                    filesystem, path = url_to_fs(f"{logger.log_dir}/{logger.NAME_HPARAMS_FILE}")
                    if filesystem.isfile(path):
                        stack.enter_context(replaced(logger, log_hyperparams=_nothing))
            yield

    def state_dict(self) -> dict[str, Any]:
        return {
            "versions": [each.version for each in self._numbered()],
            "rows": self.rows,
            "savers": [
                {n: getattr(each, n) for n in ("dirpath", *_UNSAVED)} for each in self.savers
            ],
            "existing": self._existing,
            "launch": self._launch,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._existing = set(state["existing"])
        self.rows = [*state["rows"], *self.rows[len(state["rows"]) :]][: len(self._loggers)]
        for logger, version in zip(self._numbered(), state["versions"], strict=False):
            logger._version = version
        for saver, follows, fields in zip(
            self.savers, self._follow_logger, state["savers"], strict=False
        ):
            # Only for a new launch can a script have chosen another folder, and not by the clock.
            stays = follows or (self._launch and state.get("launch") == self._launch)
            vars(saver).update(fields, **{} if stays else {"dirpath": saver.dirpath})

    def _is_in_logs(self, folder: Any) -> bool:
        """Such a folder has the logger's version in its name, which each process counts anew."""
        logs = (each.log_dir for each in self._numbered())
        starts = tuple(f"{each}/" for log in logs for each in (log, os.path.realpath(log)))
        return folder is None or f"{folder}/".startswith(starts)

    def _numbered(self) -> list[Any]:
        kinds = self._kinds.CSVLogger, self._kinds.TensorBoardLogger
        return [each for each in self._loggers if isinstance(each, kinds)]


def _nothing(*_: object, **__: object) -> None:
    pass


class _Continued(library.FIRST.loggers.csv_logs.ExperimentWriter):  # type: ignore[misc]
    def __init__(self, log_dir: str, rows: int) -> None:
        super().__init__(log_dir)
        path, copy = self.metrics_file_path, f"{self.metrics_file_path}.new"
        if not self._fs.isfile(path):
            return
        with (
            self._fs.open(path, "r", newline="") as old,
            self._fs.open(copy, "w", newline="") as new,
        ):
            kept = list(csv.reader(old))[: 1 + rows]
            csv.writer(new).writerows(kept)
        self._fs.mv(copy, path)
        self.metrics_keys = kept[0] if kept else []

    def _check_log_dir_exists(self) -> None:
        """The base class deletes the rows."""
