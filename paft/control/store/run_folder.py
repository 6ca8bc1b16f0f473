"""A run directory that stays in reach when it is moved, and is made again when it is deleted."""

import errno
import os
from pathlib import Path

MISSING_FOR = 1.0  # seconds before anything is made again: `rm -r` may still be at work


class RunFolder:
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

    def close(self) -> None:
        os.close(self.descriptor)


def _open(name: Path) -> int:
    return os.open(name, os.O_PATH | os.O_DIRECTORY)
