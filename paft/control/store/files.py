"""The run directory as the coordinator's store.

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

from paft.control.store.interface import Record
from paft.timing import LEASE_LIVE, LEASE_RENEWAL

FOLDER = "coordinator"
WATCH_SECONDS = 2.5 * LEASE_RENEWAL
_RESERVE = 32 << 10  # bytes set aside for the next record, in case the disk fills up


class RunFolder:
    """A run directory that stays in reach when it is moved, and is made again when deleted."""

    def __init__(self, name: Path, descriptor: int | None = None) -> None:
        """Takes over ``descriptor``, which has the directory open already."""
        self.name = name
        self.descriptor = _open(name) if descriptor is None else descriptor
        self.path = Path(f"/proc/self/fd/{self.descriptor}")  # wherever it is now

    def make(self, child: str) -> None:
        """See that it has this folder. Raises ``OSError``."""
        try:
            (self.path / child).mkdir(exist_ok=True)
            return
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ESTALE):
                self.name.mkdir(parents=True, exist_ok=True)
            elif error.errno not in (errno.EIO, errno.ENOTCONN):  # it may have been mounted anew
                raise
        fresh = _open(self.name)
        os.dup2(fresh, self.descriptor, inheritable=False)
        os.close(fresh)
        (self.path / child).mkdir(exist_ok=True)


class DirectoryStore:
    def __init__(self, run_dir: Path | RunFolder) -> None:
        self._held = run_dir if isinstance(run_dir, RunFolder) else None
        self._folder = (run_dir.path if isinstance(run_dir, RunFolder) else run_dir) / FOLDER
        self.name = f"the run directory {self._held.name if self._held else run_dir}"

    def claim(self, address: str, after: int = 0) -> "DirectoryLease":
        return DirectoryLease(self._folder, address, after)

    def mend(self) -> None:
        if self._held:
            self._held.make(FOLDER)

    def address(self) -> str | None:
        with suppress(OSError):
            return self._latest_claim().read_text()
        return None

    def is_live(self) -> bool:
        if not (touched := self._touched()):
            return False
        with suppress(OSError), tempfile.TemporaryFile(dir=self._folder) as probe:
            if abs(os.fstat(probe.fileno()).st_mtime - touched) < LEASE_LIVE:
                return True
        # Some filesystems take each writer's word for the time, and a reader may not write.
        deadline = time.monotonic() + WATCH_SECONDS
        while (latest := self._touched()) == touched and time.monotonic() < deadline:
            time.sleep(0.05)
        return latest not in (0, touched)

    def last(self) -> Record:
        with suppress(FileNotFoundError):
            return _last_record(self._folder)
        return Record()

    def reset(self) -> None:
        with suppress(FileNotFoundError):
            for number in sorted(_numbers(self._folder, ".json")):  # the one that counts goes last
                (self._folder / f"{number}.json").unlink(missing_ok=True)
            _sync(self._folder)

    def _touched(self) -> float:
        """0 if there is no claim, or it was released."""
        with suppress(OSError), self._latest_claim().open("rb") as claim:
            return os.fstat(claim.fileno()).st_mtime
        return 0

    def _latest_claim(self) -> Path:
        return self._folder / f"{_highest(self._folder)}.epoch"


class DirectoryLease:
    def __init__(self, folder: Path, address: str, after: int) -> None:
        self._folder, self._address = folder, address.encode()
        self._folder.mkdir(parents=True, exist_ok=True)
        for number in _numbers(self._folder, ".draft"):  # their room may be all that is left
            (self._folder / f"{number}.draft").unlink(missing_ok=True)
        self.epoch = max(after, _highest(self._folder)) + 1
        while not self._create():
            self.epoch += 1
        try:
            for number in _numbers(self._folder, ".epoch"):
                if number < self.epoch:
                    with suppress(PermissionError):  # another user's
                        os.truncate(self._folder / f"{number}.epoch", 0)
            # Read last: whatever the last holder stores from now on, it will never act on.
            last = _last_record(self._folder)
        except OSError:
            self._file(".epoch").unlink(missing_ok=True)
            raise
        self.inherited = Record() if last.ended else last
        self._reserve()

    def holds(self) -> bool:
        """A successor empties this claim. Only a claim that can be read is known to hold."""
        claim = os.open(f"{self._folder}/{self.epoch}.epoch", os.O_RDONLY)
        try:
            if os.read(claim, 1024) != self._address:
                return False
        finally:
            os.close(claim)
        # A successor may have died before it emptied it, or be of an earlier release.
        return not os.access(f"{self._folder}/{self.epoch + 1}.epoch", os.F_OK)

    def store(self, record: Record) -> None:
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

    def renew(self) -> None:
        os.utime(self._file(".epoch"))

    def release(self) -> None:
        os.utime(self._file(".epoch"), (0, 0))

    def reclaim(self, record: Record) -> bool:
        if self.epoch in _numbers(self._folder, ".epoch"):
            return True
        if _highest(self._folder):
            return False
        self.store(record)
        return self._create()

    def _file(self, suffix: str) -> Path:
        return self._folder / f"{self.epoch}{suffix}"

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


def _open(name: Path) -> int:
    return os.open(name, os.O_PATH | os.O_DIRECTORY)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some filesystems cannot
            raise
    finally:
        os.close(descriptor)
