"""A local folder that takes a process's writes at a fixed rate, as remote storage would.

Writer processes import this module, so it does not import torch.
"""

import threading
import time
from pathlib import Path
from typing import Any, ClassVar

import fsspec
from fsspec.implementations.local import LocalFileOpener, LocalFileSystem

BYTES_A_SECOND = 200e6


class _PacedFile(LocalFileOpener):  # type: ignore[misc]
    _lock = threading.Lock()
    _busy_until: ClassVar[float] = 0.0

    def write(self, data: Any) -> int:
        with self._lock:
            start = max(time.monotonic(), _PacedFile._busy_until)
            end = _PacedFile._busy_until = start + memoryview(data).nbytes / self.fs.rate
        written: int = super().write(data)
        time.sleep(max(0.0, end - time.monotonic()))
        return written


class PacedFileSystem(LocalFileSystem):  # type: ignore[misc]
    protocol = "paced"

    def __init__(self, bytes_a_second: float = BYTES_A_SECOND, **options: Any) -> None:
        super().__init__(**options)
        self.rate = bytes_a_second

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        return super()._strip_protocol(str(path).removeprefix("paced://"))

    def _open(self, path: str, mode: str = "rb", **options: Any) -> Any:
        return _PacedFile(self._strip_protocol(path), mode, fs=self)


def paced(folder: Path) -> str:
    fsspec.register_implementation("paced", PacedFileSystem)
    return f"paced://{folder}"
