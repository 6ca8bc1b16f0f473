"""A thread that runs tasks in order."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from .errors import CheckpointError

T = TypeVar("T")


class TaskThread:
    """It starts when first needed, and its tasks are finished before the interpreter exits."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._executor = ThreadPoolExecutor(1, name)
        self.started = False

    def start(self) -> None:
        """An executor keeps a task whose thread did not start, and would run it much later."""
        if not self.started:
            try:
                self._executor.submit(lambda: None)
            except (RuntimeError, MemoryError) as error:
                raise CheckpointError(
                    f"the thread {self._name} did not start ({error!r}); free some memory, or "
                    "raise the limit on processes"
                ) from None
            self.started = True

    def submit(self, task: Callable[[], T]) -> "Future[T]":
        self.start()
        return self._executor.submit(task)

    def close(self) -> None:
        self._executor.shutdown()
