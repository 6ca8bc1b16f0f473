"""What coordinators keep in the run directory: a rising epoch each, and a little state.

Each epoch has its own files, so a coordinator that was overtaken cannot spoil its successor's.
The directory may be on NFS, which answers from a cache unless a file that exists is opened.
"""

import errno
import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from paft.protocol.recovery import ProtocolRecord

FOLDER = "coordinator"
TOUCH_INTERVAL = 1.0  # seconds between a coordinator's touches of its claim
LIVE_SECONDS = 5.0
WATCH_SECONDS = 2.5 * TOUCH_INTERVAL
_RESERVE = 32 << 10  # bytes set aside for the next record, in case the disk fills up


class Record(msgspec.Struct, frozen=True):
    protocol: ProtocolRecord = ProtocolRecord()
    supervisor: bytes | None = None
    ended: bool = False


class Epoch:
    """An exclusive claim to coordinate a run, which holds until a higher one is made.

    Everything here raises ``OSError`` if the directory fails, and can then be tried again.
    """

    def __init__(self, run_dir: Path, address: str, after: int = 0) -> None:
        """``after`` is an epoch that members have seen, though its files may have been deleted."""
        self._folder, self._address = run_dir / FOLDER, address.encode()
        self._folder.mkdir(parents=True, exist_ok=True)
        for number in _numbers(self._folder, ".draft"):  # their room may be all that is left
            (self._folder / f"{number}.draft").unlink(missing_ok=True)
        self.number = max(after, _highest(self._folder)) + 1
        while not self._create():
            self.number += 1
        try:
            for number in _numbers(self._folder, ".epoch"):
                if number < self.number:
                    with suppress(PermissionError):  # another user's
                        os.truncate(self._folder / f"{number}.epoch", 0)
            # Read last: whatever the last holder stores from now on, it will never act on.
            last = _last_record(self._folder)
        except OSError:
            self._file(".epoch").unlink(missing_ok=True)
            raise
        self.inherited = Record() if last.ended else last
        self._reserve()

    @property
    def overtaken(self) -> bool:
        """A successor empties this claim. Only a claim that can be read is known to hold."""
        claim = os.open(f"{self._folder}/{self.number}.epoch", os.O_RDONLY)
        try:
            if os.read(claim, 1024) != self._address:
                return True
        finally:
            os.close(claim)
        # A successor may have died before it emptied it, or be of an earlier release.
        return os.access(f"{self._folder}/{self.number + 1}.epoch", os.F_OK)

    def store(self, record: Record) -> None:
        """Durable on return."""
        draft = self._file(".draft")
        with os.fdopen(os.open(draft, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
            # Over what was set aside: JSON may end in blanks.
            file.write(msgspec.json.encode(record).ljust(os.fstat(file.fileno()).st_size))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self._file(".json"))
        if not record.ended:
            self._reserve()
        _sync(self._folder)

    def touch(self) -> None:
        os.utime(self._file(".epoch"))

    def release(self) -> None:
        os.utime(self._file(".epoch"), (0, 0))

    def reclaim(self, record: Record) -> bool:
        """Put back what was deleted. False if another job has come to the directory since."""
        if self.number in _numbers(self._folder, ".epoch"):
            return True
        if _highest(self._folder):
            return False
        self.store(record)
        return self._create()

    def _file(self, suffix: str) -> Path:
        return self._folder / f"{self.number}{suffix}"

    def _create(self) -> bool:
        path = self._file(".epoch")
        try:
            claim = path.open("xb")
        except FileExistsError:
            return False
        try:
            with claim:
                claim.write(self._address)
        except OSError:
            path.unlink(missing_ok=True)
            raise
        return True

    def _reserve(self) -> None:
        with suppress(OSError):
            self._file(".draft").write_bytes(b" " * _RESERVE)


def reset(run_dir: Path) -> None:
    """Begin a new launch. Epochs keep rising, so that life numbers are not used again."""
    folder = run_dir / FOLDER
    with suppress(FileNotFoundError):
        for number in sorted(_numbers(folder, ".json")):  # the one that counts goes last
            (folder / f"{number}.json").unlink(missing_ok=True)
        _sync(folder)


def address(run_dir: Path) -> str | None:
    """Where the latest coordinator listens."""
    with suppress(OSError):
        return _latest_claim(run_dir).read_text()
    return None


def last_supervisor(run_dir: Path) -> bytes | None:
    """What the supervisor of the latest launch stored last."""
    with suppress(FileNotFoundError):
        return _last_record(run_dir / FOLDER).supervisor
    return None


def is_live(run_dir: Path) -> bool:
    """Whether a coordinator keeps touching its claim. This machine's clock has no say."""
    if not (touched := _touched(run_dir)):
        return False
    with suppress(OSError), tempfile.TemporaryFile(dir=run_dir / FOLDER) as probe:
        if abs(os.fstat(probe.fileno()).st_mtime - touched) < LIVE_SECONDS:
            return True
    # Some filesystems take each writer's word for the time, and a reader may be unable to write.
    deadline = time.monotonic() + WATCH_SECONDS
    while (latest := _touched(run_dir)) == touched and time.monotonic() < deadline:
        time.sleep(0.05)
    return latest not in (0, touched)


def _touched(run_dir: Path) -> float:
    """0 if there is no claim, or it was released."""
    with suppress(OSError), _latest_claim(run_dir).open("rb") as claim:
        return os.fstat(claim.fileno()).st_mtime
    return 0


def _latest_claim(run_dir: Path) -> Path:
    return run_dir / FOLDER / f"{_highest(run_dir / FOLDER)}.epoch"


def _last_record(folder: Path) -> Record:
    if not (number := max(_numbers(folder, ".json"), default=0)):
        return Record()
    return msgspec.json.decode((folder / f"{number}.json").read_bytes(), type=Record)


def _highest(folder: Path) -> int:
    return max(_numbers(folder, ".epoch"), default=0)


def _numbers(folder: Path, suffix: str) -> list[int]:
    # Not glob(), which takes a folder that it cannot read for an empty one.
    paths = folder.iterdir()
    return [int(path.stem) for path in paths if path.suffix == suffix and path.stem.isdecimal()]


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some filesystems cannot
            raise
    finally:
        os.close(descriptor)
