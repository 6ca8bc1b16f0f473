"""Gives a worker's sources to the processes that multiprocessing starts for it without a fork.

Such a process, a loader's worker for one, imports the script and its modules again.
"""

import io
import multiprocessing
import os
import sys
from collections.abc import Callable
from multiprocessing import spawn
from typing import Any

from paft.system.imports import Imports
from paft.system.sources import Sources


def hand_down(sources: Sources) -> None:
    describe = spawn.get_preparation_data

    def with_sources(name: str) -> dict[str, Any]:
        same_python = os.fsdecode(spawn.get_executable()) == sys.executable
        return describe(name) | ({"paft": _Handover(sources)} if same_python else {})

    spawn.get_preparation_data = with_sources
    multiprocessing.set_forkserver_preload([])  # its server would read the script from disk


class _Handover:
    """The child reads its description before it imports anything of the user's."""

    def __init__(self, sources: Sources) -> None:
        self._path = f"/proc/{os.getpid()}/fd/{sources.descriptor}"

    def __reduce__(self) -> tuple[Callable[[str], None], tuple[str]]:
        return _take_over, (self._path,)


def _take_over(path: str) -> None:
    sources = Sources(os.open(path, os.O_RDWR | os.O_APPEND))
    Imports(sources).install()
    hand_down(sources)
    script, from_disk = sources.place("path"), io.open_code

    def open_code(path: str) -> Any:  # with which runpy reads the script
        if path == os.path.normpath(script):
            return io.BytesIO(sources.get("text", script) or b"")
        return from_disk(path)

    io.open_code = open_code
