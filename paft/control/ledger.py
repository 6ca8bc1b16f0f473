"""What coordinators keep in the run directory: a rising epoch each, and a little state.

Each epoch has its own files, so a coordinator that was overtaken cannot spoil its successor's.
"""

import os
import time
from pathlib import Path

import msgspec

from paft.protocol.recovery import Ledger

LIVE_SECONDS = 5.0  # a coordinator touches its claim every second


class Record(msgspec.Struct, frozen=True):
    protocol: Ledger = Ledger()
    supervisor: bytes | None = None
    ended: bool = False


class Epoch:
    """An exclusive claim to coordinate a run, which holds until a higher one is made."""

    def __init__(self, run_dir: Path, address: str) -> None:
        self._folder = _folder(run_dir)
        self._folder.mkdir(parents=True, exist_ok=True)
        self.number = _highest(run_dir)
        while True:
            self.number += 1
            self._claim = self._folder / f"{self.number}.epoch"
            try:
                with self._claim.open("x") as claim:
                    claim.write(address)
                break
            except FileExistsError:
                continue
        self._next = self._folder / f"{self.number + 1}.epoch"
        # Read after claiming: whatever the last holder stores from now on, it will never act on.
        last = _last_record(run_dir)
        self.inherited = Record() if last.ended else last

    @property
    def overtaken(self) -> bool:
        return self._next.exists()

    def store(self, record: Record) -> None:
        draft = self._claim.with_suffix(".draft")
        with draft.open("wb") as file:
            file.write(msgspec.json.encode(record))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self._claim.with_suffix(".json"))

    def touch(self) -> None:
        self._claim.touch()

    def release(self) -> None:
        os.utime(self._claim, (0, 0))


def reset(run_dir: Path) -> None:
    """Begin a new launch. Epochs keep rising, so that life numbers are not used again."""
    for path in _folder(run_dir).glob("*.json"):
        path.unlink()


def address(run_dir: Path) -> str | None:
    """Where the latest coordinator listens."""
    epoch = _highest(run_dir)
    return (_folder(run_dir) / f"{epoch}.epoch").read_text() if epoch else None


def memo(run_dir: Path) -> bytes | None:
    """What the supervisor of the latest launch stored last."""
    return _last_record(run_dir).supervisor


def is_live(run_dir: Path) -> bool:
    epoch = _highest(run_dir)
    claim = _folder(run_dir) / f"{epoch}.epoch"
    return bool(epoch) and time.time() - claim.stat().st_mtime < LIVE_SECONDS


def _folder(run_dir: Path) -> Path:
    return run_dir / "coordinator"


def _last_record(run_dir: Path) -> Record:
    path = max(_folder(run_dir).glob("*.json"), key=lambda path: int(path.stem), default=None)
    return msgspec.json.decode(path.read_bytes(), type=Record) if path else Record()


def _highest(run_dir: Path) -> int:
    return max((int(path.stem) for path in _folder(run_dir).glob("*.epoch")), default=0)
