"""Makes a worker import the user's modules from its launcher's ``Sources``, and not from disk.

So does a process that multiprocessing starts for it without a fork, such as a loader's worker.
"""

# The import system's paths are strings whose links are not resolved, so pathlib does not fit.
# ruff: noqa: PTH100, PTH110, PTH112, PTH120

import io
import itertools
import linecache
import marshal
import multiprocessing
import os
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import machinery
from importlib.util import decode_source, find_spec, spec_from_file_location
from multiprocessing import spawn
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from paft.system.configuration import Configuration
from paft.system.sources import Sources, is_users

# The script's folder may hold anything, so reading ahead is bounded.
AHEAD_SECONDS = 2.0
AHEAD_BYTES = 16 << 20
AHEAD_ENTRIES = 2000  # of one folder

_LOADERS = (
    (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
    (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
    (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
)
_from_disk = machinery.SourceFileLoader.get_code

active: "Imports | None" = None  # in the fork server, and so in every worker


class Imports:
    def __init__(self, sources: Sources) -> None:
        self.sources = sources
        self.unsettled = True  # text has run since ``settle``
        self._folder = sources.place("folder")
        self._loaded: set[tuple[str, str]] = set()  # module, path
        self._missed: set[str] = set()  # paths, without a suffix
        self._configuration = Configuration(sources)

    def install(self) -> None:
        global active
        active = self
        # On the class, since importlib.util and editable installs make loaders of their own.
        loader: Any = machinery.SourceFileLoader
        loader.get_code = lambda loader, fullname: self._get_code(loader, fullname)
        sys.path_hooks.insert(0, self._finder_for)
        for folder in filter(is_users, list(sys.path_importer_cache)):
            del sys.path_importer_cache[folder]
        sys.path.insert(0, self._folder)
        self._configuration.install()
        _hand_down(self.sources)

    def script(self) -> CodeType:
        path = self.sources.place("path")
        text = self.sources.get("text", path) or b""
        code = compile(text, path, "exec", dont_inherit=True)
        _show(path, text)
        return code

    def main_module(self) -> machinery.ModuleSpec:
        """Find what ``python -m`` would run. That imports the packages above it."""
        name = self.sources.place("module")
        if (spec := find_spec(name)) and spec.submodule_search_locations is not None:
            spec = find_spec(name := f"{name}.__main__")
        if not spec or not hasattr(spec.loader, "get_code"):
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        self.sources.put("script", "path", os.fsencode(spec.origin or ""))
        return spec

    def settle(self) -> None:
        """The script is in its step loop. Keep what it may import later, before that is edited."""
        self.unsettled = False
        self._configuration.enter_loop()
        if not self.sources.has("settled", ""):
            self._read_ahead()
            self.sources.put("settled", "", os.fsencode("\0".join(self._missed)))

    def leave_loop(self) -> None:
        """The script may go on to read the configuration of another job."""
        self.unsettled = True
        self._configuration.leave_loop()

    def find(self, finder: machinery.FileFinder, name: str) -> machinery.ModuleSpec | None:
        sources, stem = self.sources, os.path.abspath(f"{finder.path}/{name.rpartition('.')[2]}")
        spec = machinery.FileFinder.find_spec(finder, name)
        if spec and isinstance(spec.loader, machinery.ExtensionFileLoader):
            return spec
        for path in f"{stem}/__init__.py", f"{stem}.py":
            if sources.has("text", path):
                return spec if spec and spec.origin == path else spec_from_file_location(name, path)
        if spec and spec.loader:
            # A new file must not shadow a library, or turn up for an import that was optional.
            missed = os.fsdecode(sources.get("settled", "") or b"").split("\0")
            return None if stem in missed else spec
        if not spec and sources.has_folder(stem):
            spec = machinery.ModuleSpec(name, None)
            spec.submodule_search_locations = [stem]
        self._missed.add(stem)
        return spec

    def _finder_for(self, folder: str) -> machinery.FileFinder:
        path = os.path.abspath(folder)
        if not is_users(path) or not (os.path.isdir(path) or self.sources.has_folder(path)):
            raise ImportError("not a folder of the user's")
        return _Finder(folder, *_LOADERS)

    def _get_code(self, loader: machinery.SourceFileLoader, name: str) -> CodeType | None:
        path, sources = os.path.abspath(loader.get_filename(name)), self.sources
        # A script that loads a module again wants it as it is now.
        if not is_users(path) or ((name, path) in self._loaded and os.path.exists(path)):
            linecache.cache.pop(path, None)
            return _from_disk(loader, name)
        if (text := sources.get("text", path)) is None:
            text = sources.put("text", path, loader.get_data(path))
        # Never a .pyc file, which may be that of another text of the same size and second.
        make = partial(loader.source_to_code, text, loader.path)
        if type(loader) is not machinery.SourceFileLoader:  # it may rewrite what it compiles
            code = make()
        else:
            code = marshal.loads(
                sources.get("code", path) or sources.put("code", path, marshal.dumps(make()))
            )
        _show(code.co_filename, text)
        sources.use(os.path.relpath(path, self._folder), text)
        self._loaded.add((name, path))
        self.unsettled = True
        return code

    def _read_ahead(self) -> None:
        """Keep the text of modules that are not imported yet: packages first, then folders."""
        deadline, room = time.monotonic() + AHEAD_SECONDS, AHEAD_BYTES
        packages = [os.path.dirname(p) for _, p in self._loaded if p.endswith("/__init__.py")]
        roots = [*sorted(packages), *(entry for entry in sys.path if isinstance(entry, str))]
        likely, others, seen = deque(roots), deque[str](), set()
        while (queue := likely or others) and not self.sources.has("settled", ""):
            with suppress(OSError):
                if (folder := os.path.abspath(queue.popleft())) in seen or not is_users(folder):
                    continue
                seen.add(folder)
                for entry in _importable(folder):
                    if time.monotonic() > deadline:
                        return
                    if entry.is_dir():
                        is_package = os.path.exists(f"{entry.path}/__init__.py")
                        (likely if is_package else others).append(entry.path)
                    elif entry.name.endswith(".py") and not self.sources.has("text", entry.path):
                        room -= self._keep(entry, room)

    def _keep(self, entry: os.DirEntry[str], room: int) -> int:
        with suppress(OSError):
            if entry.is_file() and entry.stat().st_size <= room:
                return len(self.sources.put("text", entry.path, Path(entry).read_bytes()))
        return 0


class _Finder(machinery.FileFinder):
    def find_spec(
        self, fullname: str, target: ModuleType | None = None
    ) -> machinery.ModuleSpec | None:
        assert active
        return active.find(self, fullname)


def _hand_down(sources: Sources) -> None:
    describe = spawn.get_preparation_data

    def with_sources(name: str) -> dict[str, Any]:
        same_python = os.fsdecode(spawn.get_executable()) == sys.executable
        return describe(name) | ({"paft": _Handover(sources)} if same_python else {})

    spawn.get_preparation_data = with_sources
    multiprocessing.set_forkserver_preload([])  # its server would read the script from disk


class _Handover:
    """A new child unpickles this, and so gets the sources, before it imports the user's code."""

    def __init__(self, sources: Sources) -> None:
        self._path = f"/proc/{os.getpid()}/fd/{sources.descriptor}"

    def __reduce__(self) -> tuple[Callable[[str], None], tuple[str]]:
        return _take_over, (self._path,)


def _take_over(path: str) -> None:
    sources = Sources(os.open(path, os.O_RDWR | os.O_APPEND))
    Imports(sources).install()
    script, from_disk = sources.place("path"), io.open_code

    def open_code(path: str) -> Any:  # with which runpy reads the script
        if path == os.path.normpath(script):
            return io.BytesIO(sources.get("text", script) or b"")
        return from_disk(path)

    io.open_code = open_code


def _importable(folder: str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        some = itertools.islice(entries, AHEAD_ENTRIES)
        return [entry for entry in some if entry.name.removesuffix(".py").isidentifier()]


def _show(path: str, text: bytes) -> None:
    """Give tracebacks and ``inspect`` this text. linecache keeps an entry that has no time."""
    lines = io.StringIO(decode_source(text).removesuffix("\n") + "\n").readlines()
    linecache.cache[path] = len(text), None, lines, path
