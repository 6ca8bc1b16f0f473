"""The script, its modules and its configuration, as one launcher's processes first read them.

It is a log in anonymous memory, so it outlives a fork server and needs no disk. Processes only
append, and the first entry under a key counts, so they agree without a lock.
"""

import errno
import fcntl
import os
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec
import xxhash

from paft.text import encodable

Kind = Literal[
    "script",  # its "path", its "folder", and under -m its "module"
    "text",  # by path
    "code",  # the same, compiled
    "used",  # the digest of each text that has run, by a name that holds on every host
    "settled",  # once the files nearby have been read: the modules that were sought in vain
    "configuration",  # by the number of the loop that it is read for, and its path
    "present",  # likewise: whether the file was there when a life first asked
    "reached",  # the numbers of the loops that some life has begun
    "live",  # the paths of files that look like configuration, but change as the job runs
]


class _Entry(msgspec.Struct, array_like=True):
    kind: Kind
    key: str
    value: msgspec.Raw


_DECODER = msgspec.json.Decoder(_Entry)
_LIBRARIES = tuple(f"{folder}/" for folder in (Path(os.__file__).parent, Path(__file__).parents[1]))


def is_users(path: str) -> bool:
    path = f"{path}/"
    return not (
        path.startswith(_LIBRARIES) or "/site-packages/" in path or "/dist-packages/" in path
    )


class Sources:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._read = 0
        self._lines: dict[Kind, dict[str, tuple[int, int]]] = {}  # length and offset

    @classmethod
    def of(cls, script: Path, name: str) -> "Sources":
        """Begin the sources with the script, which is listed as used under ``name``."""
        text = script.read_bytes()
        sources = cls._begin(script.resolve().parent)
        sources.put("script", "path", os.fsencode(script.absolute()))
        sources.put("text", str(script.absolute()), text)
        sources.use(name, text)
        return sources

    @classmethod
    def of_module(cls, module: str) -> "Sources":
        """Begin with a module's name. Only a worker can find its file, by importing its package."""
        sources = cls._begin(Path.cwd())
        sources.put("script", "module", module.encode())
        return sources

    @classmethod
    def _begin(cls, folder: Path) -> "Sources":
        sources = cls(os.memfd_create("paft-sources"))
        fcntl.fcntl(sources.descriptor, fcntl.F_SETFL, os.O_APPEND)
        sources.put("script", "folder", os.fsencode(folder))
        return sources

    def place(self, key: Literal["path", "folder", "module"]) -> str:
        """Return where the script was at the launch."""
        return os.fsdecode(self.get("script", key) or b"")

    def get(self, kind: Kind, key: str) -> bytes | None:
        if not (line := self._catch_up(kind).get(encodable(key))):
            return None
        entry = _DECODER.decode(os.pread(self.descriptor, *line))
        return msgspec.json.decode(entry.value, type=bytes)

    def has(self, kind: Kind, key: str) -> bool:
        return encodable(key) in self._catch_up(kind)

    def has_folder(self, folder: str) -> bool:
        prefix = encodable(f"{folder}/")
        return any(path.startswith(prefix) for path in list(self._catch_up("text")))

    def put(self, kind: Kind, key: str, value: bytes) -> bytes:
        """Add a value, and return the one that counts: another process's, if that came first."""
        if not self.has(kind, key):
            # The first newline ends whatever a process was writing when it was killed.
            os.write(
                self.descriptor, b"\n%s\n" % msgspec.json.encode((kind, encodable(key), value))
            )
        if (first := self.get(kind, key)) is None:
            raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM), key)
        return first

    def use(self, name: str, text: bytes) -> None:
        self.put("used", name, xxhash.xxh3_64_hexdigest(text).encode())

    def count_used(self) -> int:
        return len(self._catch_up("used"))

    def used(self) -> dict[str, str]:
        names = list(self._catch_up("used"))
        return {name: (self.get("used", name) or b"").decode() for name in names}

    def close(self) -> None:
        os.close(self.descriptor)

    def _catch_up(self, kind: Kind) -> dict[str, tuple[int, int]]:
        offset = self._read
        if unread := os.fstat(self.descriptor).st_size - offset:
            for line in os.pread(self.descriptor, unread, offset).split(b"\n")[:-1]:
                with suppress(msgspec.DecodeError):
                    entry = _DECODER.decode(line)
                    lines = self._lines.setdefault(entry.kind, {})
                    lines.setdefault(entry.key, (len(line), offset))
                offset += len(line) + 1
            self._read = offset
        return self._lines.get(kind, {})
