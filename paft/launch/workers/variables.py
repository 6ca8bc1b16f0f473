"""Tells a script that sets variables above its imports that the fork server has read them."""

import builtins
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_READ_UNSEEN = ("OMP_", "MKL_", "OPENBLAS_", "FSSPEC_")  # in C, or by listing all variables
_WARM = ("torch", "paft")


class Variables:
    def __init__(self) -> None:
        self._read: set[str] = set()

    @contextmanager
    def noting_reads(self) -> Iterator[None]:
        kind = type(os.environ)
        get = kind.__getitem__

        def noting(variables: Any, name: Any) -> Any:
            # A copy of all of them, as for a subprocess, reads none in particular.
            if sys._getframe(1).f_code.co_name in ("get", "__contains__", "<module>"):
                self._read.add(name)
            return get(variables, name)

        kind.__getitem__ = noting  # type: ignore[method-assign]
        try:
            yield
        finally:
            kind.__getitem__ = get  # type: ignore[method-assign]

    def watch(self) -> None:
        """In a worker, until the script imports torch."""
        before, plain = dict(os.environ), builtins.__import__

        def importing(name: str, *arguments: Any, **named: Any) -> Any:
            if name.partition(".")[0] in _WARM and builtins.__import__ is importing:
                builtins.__import__ = plain
                self._warn(before)
            return plain(name, *arguments, **named)

        builtins.__import__ = importing

    def _warn(self, before: dict[str, str]) -> None:
        changed = (name for name, value in os.environ.items() if before.get(name) != value)
        if late := [
            name for name in changed if name in self._read or name.startswith(_READ_UNSEEN)
        ]:
            print(
                f"paft: the script sets {', '.join(late)} too late: under `paft run`, torch and "
                "fsspec are imported before it starts. Set that in the launcher's environment",
                file=sys.stderr,
            )
