"""The files of loggers and of ``ModelCheckpoint``, which pass from one leader to the next."""

import csv
import os
from typing import Any

from fsspec.core import url_to_fs

from paft.integrations.lightning import library

_UNSAVED = ("_last_global_step_saved", "_last_checkpoint_saved", "_defer_save_until_validation")


class Files:
    """Make it before the callbacks are set up."""

    def __init__(self, trainer: Any) -> None:
        package = library.of(trainer)
        self._loggers, self._kinds = trainer.loggers, package.loggers
        saver = package.callbacks.ModelCheckpoint
        self.savers = [each for each in trainer.callbacks if isinstance(each, saver)]
        self._follow_logger = [each.dirpath is None for each in self.savers]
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
                logger._experiment = None

    def state_dict(self) -> dict[str, Any]:
        return {
            "versions": [each.version for each in self._numbered()],
            "rows": self.rows,
            "savers": [
                {n: getattr(each, n) for n in ("dirpath", *_UNSAVED)} for each in self.savers
            ],
            "existing": self._existing,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._existing = set(state["existing"])
        self.rows = [*state["rows"], *self.rows[len(state["rows"]) :]][: len(self._loggers)]
        for logger, version in zip(self._numbered(), state["versions"], strict=False):
            logger._version = version
        for saver, follows, fields in zip(
            self.savers, self._follow_logger, state["savers"], strict=False
        ):
            vars(saver).update(fields, **{} if follows else {"dirpath": saver.dirpath})

    def _numbered(self) -> list[Any]:
        kinds = self._kinds.CSVLogger, self._kinds.TensorBoardLogger
        return [each for each in self._loggers if isinstance(each, kinds)]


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
