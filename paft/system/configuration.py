"""Makes every life read the same configuration files on its way to the step loop.

The first text that a launcher's workers read is kept in its ``Sources``. A file that the script
writes, or sees change, is not configuration: it becomes *live*, and is read from disk from then on.
"""

# ``open`` takes paths whose links are not resolved, so pathlib does not fit.
# ruff: noqa: PTH100, PTH109

import builtins
import errno
import io
import multiprocessing
import os
import re
import stat
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial, update_wrapper
from pathlib import Path
from typing import Any

import xxhash

from paft.system.sources import Sources, is_users

LAUNCH_VARIABLE = "PAFT_LAUNCH"
# Beyond these, the files are data.
MOST_BYTES = 1 << 20
MOST_FILES = 1000
# A script that reads one file this often on its way to the loop is waiting for it to change.
POLLING_READS = 10

_SUFFIXES = (".yaml", ".yml", ".toml", ".gin", ".json")
# Programs keep their state in JSON, and may write it unseen, so its path must say what it is.
_SAYS_SO = re.compile(r"(?<![a-z])(conf|config|configuration|cfg|h?param|arg|setting)s?(?![a-z])")
_HIDDEN = re.compile(r"(^|/)\.[^./]")  # caches and credentials
_CHANGED_ARGUMENTS = {
    "remove": slice(1),
    "unlink": slice(1),
    "rename": slice(2),
    "replace": slice(2),
    "symlink": slice(1, 2),
}
_open, _stat = io.open, os.stat


class Configuration:
    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        self._folder, self._cwd = sources.place("folder"), os.getcwd()
        self._named: set[str] = set()  # the paths on the command line
        self._loops, self._in_loop = 0, False  # each loop has its own texts
        self._given: dict[str, bytes] = {}  # by path
        self._on_disk: dict[str, list[bytes | None]] = {}  # at each read since the last loop
        self._first: set[str] = set()  # the paths that this process read before any other
        self._told: set[str] = set()  # the paths that it has said were added or removed

    def install(self) -> None:
        self._named = {os.path.abspath(word.rpartition("=")[2]) for word in sys.argv[1:]}
        builtins.open = io.open = _StandIn(io.open, self._open)
        for name, which in _CHANGED_ARGUMENTS.items():
            plain = getattr(os, name)
            setattr(os, name, stand_in := _StandIn(plain, partial(self._change, plain, which)))
            os.supports_dir_fd.add(stand_in)
        os.stat = _StandIn(_stat, self._stat)
        for able in os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks:
            able.add(os.stat)

    def enter_loop(self) -> None:
        """List the project's files as used, so that hosts compare them. Others may differ."""
        if self._in_loop:
            return
        self._in_loop = True
        self._sources.put("reached", str(self._loops), b"")
        project = f"{self._folder}/", f"{self._cwd}/"
        for path in self._on_disk.keys() & self._given.keys():
            if (path.startswith(project) or path in self._named) and not self._is_live(path):
                job = f" (for job {self._loops + 1})" if self._loops else ""
                self._sources.use(os.path.relpath(path, self._folder) + job, self._given[path])

    def leave_loop(self) -> None:
        self._loops, self._in_loop, self._on_disk = self._loops + 1, False, {}

    def _open(self, file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
        if path := self._path_of(file):
            if set(mode) & set("wax+"):
                self._make_live(path)
            elif not self._is_on_its_way():
                # A copy, such as one beside a checkpoint, changes nothing that the script holds.
                if sys._getframe(2).f_globals.get("__name__") != "shutil":
                    self._note_poll(path)
            elif not options.get("opener") and (text := self._text_of(path)) is not None:
                options["opener"] = partial(_descriptor_with, text)
        return _open(file, mode, *args, **options)

    def _stat(self, path: Any, **options: Any) -> os.stat_result:
        """Hydra asks whether a file is there before it opens it, and it may be optional.

        Others get the truth: a script may clear a folder in which it misses its config.json.
        """
        may_be_kept = isinstance(path, str | os.PathLike) and os.fsdecode(path).endswith(_SUFFIXES)
        if may_be_kept and not options.get("dir_fd") and self._is_on_its_way() and _hydra_asks():
            presence = (name := self._path_of(path)) and self._presence_of(name)
            if presence is False:
                raise OSError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(path))
            text = self._sources.get("configuration", f"{self._loops}:{name}") if presence else None
            if text is not None:
                with _open(_descriptor_with(text), "rb") as file:
                    return os.fstat(file.fileno())
        return _stat(path, **options)

    def _presence_of(self, path: str) -> bool | None:
        """Whether the file was there for the first life, if the disk now says otherwise."""
        sources, key, now = self._sources, f"{self._loops}:{path}", _is_file(path)
        was = bool(sources.put("present", key, b"1" * now))
        if was == now or self._is_live(path):
            return None
        if not sources.has("reached", str(self._loops)):  # the script may have had it made
            self._make_live(path)
            return None
        if path not in self._told:
            self._told.add(path)
            change = "removed" if was else "added"
            print(f"paft: {path} has been {change}; this launch goes on as before", file=sys.stderr)
        return was

    def _change(self, plain: Callable[..., None], which: slice, *args: Any, **options: Any) -> None:
        """Removing or replacing a file, or a folder above it, is a write too."""
        names = [*args, *(options[key] for key in ("path", "src", "dst") if key in options)][which]
        if not any(options.get(key) for key in ("dir_fd", "src_dir_fd", "dst_dir_fd")):
            for name in names:
                folder = f"{os.path.abspath(os.fsdecode(name))}/"
                below = [path for path in list(self._given) if path.startswith(folder)]
                for path in filter(None, [self._path_of(name), *below]):
                    self._make_live(path)
        plain(*args, **options)

    def _path_of(self, file: object) -> str | None:
        """Return the absolute path of what may be a configuration file."""
        if not isinstance(file, str | os.PathLike) or not os.fsdecode(file).endswith(_SUFFIXES):
            return None
        path = os.path.abspath(os.fsdecode(file))
        if path in self._named or self._sources.has("configuration", f"0:{path}"):
            return path  # a spawned child has another command line
        name = os.path.relpath(path, self._folder)
        is_state = path.endswith(".json") and not _SAYS_SO.search(name.lower())
        return path if is_users(path) and not is_state and not _HIDDEN.search(name) else None

    def _is_on_its_way(self) -> bool:
        """A child that multiprocessing spawns has no parent yet while it imports the script."""
        is_main = threading.current_thread() is threading.main_thread()
        return not self._in_loop and is_main and not multiprocessing.parent_process()

    def _text_of(self, path: str) -> bytes | None:
        """Return the text that every life reads here, or None for what is on disk."""
        if (path not in self._on_disk and len(self._on_disk) >= MOST_FILES) or self._is_live(path):
            return None
        sources, key, now = self._sources, f"{self._loops}:{path}", _read(path)
        if (text := sources.get("configuration", key)) is None:
            if now is None:
                return None
            text = sources.put("configuration", key, now)
            self._first.add(path)
        reads = self._on_disk.setdefault(path, [])
        reads.append(text if now == text else now)
        # Once a life has reached the loop with this text, no other needs it to change.
        may_wait = path in self._first or not sources.has("reached", str(self._loops))
        if may_wait and now != text and (now != reads[0] or len(reads) >= POLLING_READS):
            self._make_live(path)
            return None
        if now != text and len(reads) == 1:
            print(f"paft: {path} has changed; this launch keeps its first text", file=sys.stderr)
        self._given[path] = text
        return text

    def _note_poll(self, path: str) -> None:
        """Once a running script has read a new text, a restarted one must read that too."""
        if (text := self._given.get(path)) is not None and _read(path) != text:
            self._make_live(path)

    def _make_live(self, path: str) -> None:
        was_kept = self._given.pop(path, None) is not None
        for name in {path, os.path.realpath(path)}:
            self._sources.put("live", name, b"")
            # No host has kept a new file.
            if (was_kept or _is_file(name)) and (mark := _mark_of(name)):
                with suppress(OSError):
                    mark.parent.mkdir(exist_ok=True)
                    mark.touch()

    def _is_live(self, path: str) -> bool:
        return any(
            self._sources.has("live", name) or _is_file(_mark_of(name) or "")
            for name in {path, os.path.realpath(path)}
        )


class _StandIn:
    """Replaces a built-in function. Like one, it binds to no instance and is pickled by name."""

    def __init__(self, plain: Callable[..., Any], call: Callable[..., Any]) -> None:
        update_wrapper(self, plain)
        self._call, self._name = call, plain.__name__
        self.__module__ = "io" if plain is _open else "os"

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self._call(*args, **options)

    def __reduce__(self) -> str:
        return self._name


def _mark_of(path: str) -> Path | None:
    """Return the file that tells other hosts, which may share ``path``, that it is live."""
    run_dir, launch = os.environ.get("PAFT_RUN_DIR"), os.environ.get(LAUNCH_VARIABLE)
    name = xxhash.xxh3_64_hexdigest(os.fsencode(f"{launch}:{path}"))
    return Path(run_dir, "live", name) if run_dir else None


def _hydra_asks() -> bool:
    """Itself or through the standard library, and not from the script's main function."""
    stack = traceback.walk_stack(sys._getframe())
    packages = (str(frame.f_globals.get("__name__")).partition(".")[0] for frame, _ in stack)
    others = (each for each in packages if each != "paft" and each not in sys.stdlib_module_names)
    return next(others, "") == "hydra"


def _is_file(path: str | Path) -> bool:
    """On disk."""
    with suppress(OSError, ValueError):
        return stat.S_ISREG(_stat(path).st_mode)
    return False


def _read(path: str) -> bytes | None:
    with suppress(OSError):
        if _is_file(path):  # and not a pipe, which can be read only once
            with _open(path, "rb") as file:
                text = file.read(MOST_BYTES + 1)
            return text if len(text) <= MOST_BYTES else None
    return None


def _descriptor_with(text: bytes, *_: object) -> int:
    with _open(os.memfd_create("paft-configuration"), "wb") as file:
        file.write(text)
        file.seek(0)
        return os.dup(file.fileno())
