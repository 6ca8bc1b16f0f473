"""A folder on any fsspec filesystem, with the guarantees that fsspec itself does not give."""

import contextlib
import os
import posixpath
import re
import secrets
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import fsspec
from fsspec.implementations.local import LocalFileSystem

from .errors import CheckpointError, DamagedError, StorageError

T = TypeVar("T")
Url: TypeAlias = str | os.PathLike[str]

_PARTIAL = ".partial-"
_LASTING = (NotADirectoryError, IsADirectoryError, NotImplementedError, ImportError)


class Storage:
    """Paths are relative to the folder. Every failure is a `CheckpointError`."""

    def __init__(self, url: Url, options: Mapping[str, Any] | None = None) -> None:
        if not isinstance(url, str | os.PathLike) or not os.fspath(url).strip():
            raise CheckpointError(f"expected a folder or a URL for checkpoints, got {url!r}")
        self.url = os.fspath(url)
        self.options = dict(options or {})
        with self._reporting("open"):
            self.filesystem, self._root = fsspec.url_to_fs(self.url, **self.options)
        self.local = type(self.filesystem) is LocalFileSystem
        if self.local:
            self.url = self._root  # Absolute, in case the working directory changes.

    def __str__(self) -> str:
        return re.sub(r"://[^/]*@", "://", self.url)  # Passwords stay out of messages.

    def probe(self) -> None:
        """Fail, with the cause, unless files can be written and removed."""
        name = f"probe-{secrets.token_hex(6)}"
        self.write(name, [memoryview(b"paft")])
        self.remove(name)

    def within(self, seconds: float, action: Callable[[], T]) -> T:
        """Run `action`, but stop waiting for it after `seconds`: a filesystem may hang."""
        outcome: Future[T] = Future()

        def run() -> None:
            try:
                outcome.set_result(action())
            except Exception as error:
                outcome.set_exception(error)

        thread = threading.Thread(target=run, name="paft-storage", daemon=True)
        thread.start()
        thread.join(seconds)
        if not outcome.done():
            raise StorageError(f"{self} did not answer in {seconds:g} s")
        return outcome.result()

    def list(self, folder: str) -> dict[str, int]:
        """The names and sizes of what a folder holds now. Empty if it does not exist."""
        with self._reporting("list", folder):
            self.filesystem.invalidate_cache()
            try:
                if self.local:
                    return _list_local(self._path(folder))
                found = self.filesystem.ls(self._path(folder), detail=True)
            except FileNotFoundError:
                return {}
        return {posixpath.basename(item["name"].rstrip("/")): item["size"] or 0 for item in found}

    def size(self, path: str) -> int:
        with self._reporting("read", path):
            self.filesystem.invalidate_cache()  # s3fs takes what a cached listing lacks for absent.
            try:
                return int(self.filesystem.size(self._path(path)))
            except FileNotFoundError:
                raise DamagedError(f"{path} is missing") from None

    def read(self, path: str, start: int | None = None, end: int | None = None) -> bytes:
        with self._reporting("read", path):
            self.filesystem.invalidate_cache()
            try:
                data: bytes = self.filesystem.cat_file(self._path(path), start=start, end=end)
            except FileNotFoundError:
                raise DamagedError(f"{path} is missing") from None
        return data

    def read_into(self, path: str, start: int, room: memoryview) -> memoryview:
        """Read as many bytes as `room` has, using it if the filesystem can: new pages are slow."""
        if not self.local:
            return memoryview(self.read(path, start, start + len(room)))
        with self._reporting("read", path):
            try:
                with Path(self._path(path)).open("rb") as file:
                    file.seek(start)
                    return room[: file.readinto(room)]
            except FileNotFoundError:
                raise DamagedError(f"{path} is missing") from None

    def write(self, path: str, blocks: Iterable[memoryview]) -> None:
        """Write a new file durably. A failure may leave part of it behind."""
        with self._reporting("write", path):
            full = self._path(path)
            if self.local:
                _write_local(Path(full), blocks)
                _sync(Path(full).parent)
                return
            if not self.filesystem.async_impl:  # Object stores have no folders to make.
                self.filesystem.makedirs(posixpath.dirname(full), exist_ok=True)
            # One request on S3 up to 100 MiB, so that a kill strands no multipart upload.
            self.filesystem.pipe_file(full, b"".join(blocks))

    def publish(self, path: str, data: bytes) -> None:
        """Write a file durably, so that it appears whole or not at all."""
        if self.filesystem.async_impl:
            self.write(path, [memoryview(data)])
            return
        partial = f"{path}{_PARTIAL}{secrets.token_hex(4)}"
        with self._reporting("write", path):
            if self.local:
                _write_local(Path(self._path(partial)), [memoryview(data)])
                Path(self._path(partial)).replace(self._path(path))
                _sync(Path(self._path(path)).parent)
            else:
                self.write(partial, [memoryview(data)])
                self.filesystem.mv(self._path(partial), self._path(path))

    def remove(self, path: str) -> None:
        with self._reporting("remove", path), contextlib.suppress(FileNotFoundError):
            self.filesystem.rm_file(self._path(path))

    def remove_empty(self, folder: str) -> None:
        if not self.filesystem.async_impl:
            with contextlib.suppress(OSError):
                self.filesystem.rmdir(self._path(folder))

    def sync(self, folder: str) -> None:
        """Make removals from a folder durable."""
        if self.local:
            with self._reporting("sync", folder):
                _sync(Path(self._path(folder)))

    def _path(self, path: str) -> str:
        return posixpath.join(self._root, path)

    @contextlib.contextmanager
    def _reporting(self, action: str, path: str = "") -> Iterator[None]:
        try:
            yield
        except CheckpointError:
            raise
        except Exception as error:  # Each filesystem has exceptions of its own.
            where = f"{self}/{path}" if path else str(self)
            cause = f"{type(error).__name__}: {error}"
            misnamed = action == "open" and not isinstance(error, OSError)
            kind = CheckpointError if misnamed or isinstance(error, _LASTING) else StorageError
            raise kind(f"cannot {action} {where}: {cause}") from error


def intended(name: str) -> str:
    """The name that a file has, or would have had if `publish` had finished."""
    return name.partition(_PARTIAL)[0]


def _list_local(folder: str) -> dict[str, int]:
    found = {}
    for entry in os.scandir(folder):
        with contextlib.suppress(FileNotFoundError):  # It went while we were listing.
            found[entry.name] = entry.stat().st_size
    return found


def _write_local(path: Path, blocks: Iterable[memoryview]) -> None:
    _make_folder(path.parent)
    with path.open("wb") as file:
        file.writelines(blocks)
        file.flush()
        os.fsync(file.fileno())


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync(folder.parent)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
