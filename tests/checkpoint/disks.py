"""Storage that the tests can slow down, take away or damage."""

import errno
import threading
from typing import ClassVar

from fsspec.implementations.memory import MemoryFileSystem

from paft.checkpoint.store import catalog
from paft.checkpoint.store.storage import Storage
from paft.checkpoint.tools import overview


class Disk:
    """The controls of a `Faulty` filesystem."""

    url = "faulty://run"

    def __init__(self):
        self.open = threading.Event()
        self.open.set()
        self.away = False
        self.refused = None
        self.bytes_read = 0
        self.capacity = None
        # Called with the name and path of each request and a way to make it, and gives the answer.
        self.answer = lambda call, path, real: real()


class Faulty(MemoryFileSystem):
    protocol = "faulty"
    store: ClassVar[dict] = {}
    pseudo_dirs: ClassVar[list] = [""]
    disk = Disk()

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("faulty://"))

    def _reach(self):
        if self.disk.away:
            raise ConnectionError("the storage is away")

    def ls(self, *args, **options):
        self._reach()
        return super().ls(*args, **options)

    def cat_file(self, *args, **options):
        self._reach()
        data = super().cat_file(*args, **options)
        self.disk.bytes_read += len(data)
        return data

    def pipe_file(self, path, value, **options):
        assert self.disk.open.wait(120)
        self._reach()
        if self.disk.refused and self.disk.refused in path:
            raise PermissionError(path)
        room = (self.disk.capacity or 1 << 60) - sum(f.size for f in list(self.store.values()))
        super().pipe_file(path, value[:room], **options)
        if len(value) > room:
            raise OSError(errno.ENOSPC, "No space left on device")


_inside = threading.local()


def _intercepted(call, method):
    def request(self, path, *args, **options):
        if getattr(_inside, "request", False):
            return method(self, path, *args, **options)
        _inside.request = True
        try:
            return self.disk.answer(call, path, lambda: method(self, path, *args, **options))
        finally:
            _inside.request = False

    return request


for _call in ("ls", "size", "cat_file", "pipe_file", "makedirs", "mv", "rm_file", "rmdir"):
    setattr(Faulty, _call, _intercepted(_call, getattr(Faulty, _call)))


def steps_in(url, options=None):
    return [name.step for name in catalog.names(Storage(url, options))]


def summary(url, step=None, options=None):
    storage = Storage(url, options)
    return overview.listed(storage, catalog.find(storage, step))


def flip_a_bit(path, at=None):
    with path.open("r+b") as file:
        at = path.stat().st_size // 2 if at is None else at
        file.seek(at)
        byte = file.read(1)[0]
        file.seek(at)
        file.write(bytes([byte ^ 4]))
