"""The files in the run directory's ``workers/``. A failing disk costs them, and not the job."""

import errno
import time
from collections.abc import Callable

from paft.control.store.files import MISSING_FOR, RunFolder
from paft.launch.output.spool import Spool

FOLDER = "workers"


class Logs:
    def __init__(self, run_dir: RunFolder) -> None:
        self._run_dir = run_dir
        self._spool: Spool[tuple[str, str]] = Spool("paft-logs", self._write)
        self._gone = False  # and could not be made again

    def append(self, name: str, data: bytes) -> None:
        self._spool.put((name, "ab"), data)

    def replace(self, name: str, data: bytes) -> None:
        self._spool.put((name, "wb"), data)

    def close(self, patient: Callable[[], bool]) -> None:
        self._spool.close(patient)

    def _write(self, where: tuple[str, str], data: bytes) -> None:
        name, mode = where
        path = self._run_dir.path / FOLDER / name
        try:
            file = path.open(mode)
        except OSError as error:
            if error.errno == errno.ENOENT and not self._gone:
                time.sleep(MISSING_FOR)
            self._gone = True
            self._run_dir.make(FOLDER)
            file = path.open(mode)
        self._gone = False
        with file:
            file.write(data)
