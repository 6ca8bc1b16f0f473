"""The coordinator's use of the run directory, which may be full, slow, moved or deleted.

The job waits for its record and its claim, and never for room in its log.
"""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeVar

import msgspec

from paft import events
from paft.control.store import files
from paft.control.store.files import Epoch, Record
from paft.control.store.run_folder import MISSING_FOR, RunFolder
from paft.control.store.stand_in import AFTER, StandIn

T = TypeVar("T")

PAUSE = 0.1  # seconds between tries


class OvertakenError(Exception):
    """Another coordinator has claimed the run directory."""


class RunFiles:
    def __init__(self, folder: RunFolder, address: str, stand_in: StandIn) -> None:
        self._folder, self._address, self._stand_in = folder, address, stand_in
        self._slow = f"the run directory {folder.name} does not answer"
        self._log = events.EventLog(folder.path)
        self._epoch: Epoch | None = None
        self._touched = 0.0
        self._behind = False  # the log is
        self.stored = Record()
        self.notes: list[events.Note] = []  # for the caller to take

    def claim(self, after: int) -> int:
        """Take the next epoch, and what the last one stored."""
        self._epoch = None
        self._epoch = self._patiently(lambda: Epoch(self._folder.path, self._address, after))
        self.stored = self._epoch.inherited
        return self._epoch.number

    def last_commit(self) -> int | None:
        """The log's newest commit, unless a branch has begun since."""
        with self._stand_in.covering(self._slow), suppress(OSError):
            for event in events.read_back(self._folder.path, 1 << 20):
                if isinstance(event, events.Committed | events.Began):
                    return event.step if isinstance(event, events.Committed) else None
        return None

    def keep(self, record: Record, logged: Iterable[events.Event]) -> None:
        """Returns once the record is durable and the claim was seen to hold after that."""
        self._patiently(lambda: self._store(record))
        with self._stand_in.covering(self._slow):
            for event in logged:
                self._log.write(event)
            self._tend()
        if self._log.trouble and not self._behind:
            self._note(f"cannot write the event log ({self._log.trouble}); events wait in memory")
        self._behind = bool(self._log.trouble)

    def end(self) -> None:
        """The next coordinator here starts a new launch."""
        self.keep(msgspec.structs.replace(self.stored, ended=True), ())
        assert self._epoch
        self._log.mend()
        with suppress(OSError):
            self._epoch.release()

    def close(self) -> None:
        self._log.close()

    def _store(self, record: Record) -> None:
        assert self._epoch
        if record != self.stored and not self._epoch.overtaken:
            self._epoch.store(record)
            self.stored = record
        if self._epoch.overtaken:
            raise OvertakenError

    def _tend(self) -> None:
        if self._epoch and time.monotonic() - self._touched >= files.TOUCH_INTERVAL:
            self._touched = time.monotonic()
            with suppress(OSError):
                self._epoch.touch()
                self._log.mend()

    def _patiently(self, action: Callable[[], T]) -> T:
        start, trouble = time.monotonic(), ""
        with self._stand_in.covering(self._slow):
            while True:
                try:
                    if trouble and time.monotonic() - start >= MISSING_FOR:
                        self._mend()
                    result = action()
                    break
                except OSError as error:
                    trouble = f"cannot use the run directory {self._folder.name} ({error.strerror})"
                self._stand_in.reason = trouble
                self._tend()
                time.sleep(PAUSE)
        if (waited := time.monotonic() - start) > AFTER:
            self._note(f"the job waited {waited:.0f} s: {trouble or self._slow}")
        return result

    def _mend(self) -> None:
        self._folder.make(files.FOLDER)
        if self._epoch and not self._epoch.reclaim(self.stored):
            raise OvertakenError

    def _note(self, text: str) -> None:
        self.notes.append(events.Note(text))
