"""What can go wrong with a checkpoint."""

import contextlib
from collections.abc import Iterator, Sequence


class CheckpointError(Exception):
    """A checkpoint could not be saved or restored. Every error of this package derives from it."""


class StorageError(CheckpointError):
    """Storage is away, does not answer or contradicts itself. Waiting may mend it."""


class VanishedError(StorageError):
    """The directory held this run's checkpoints, and now holds nothing."""


class DamagedError(CheckpointError):
    """Stored bytes are missing or are not what was written."""


class MissingError(DamagedError):
    """A file is not there, while the rest of the directory is."""


class OvertakenError(CheckpointError):
    """The directory is not this run's any more, or never was, so the run must stop."""


class BehindError(CheckpointError):
    """Another rank has gone on to `step`, so this save can never be complete."""

    def __init__(self, text: str, step: int) -> None:
        super().__init__(text)
        self.step = step


def cause_of(error: BaseException) -> str:
    """The text of an error, with its type if it is not one of this package's."""
    return str(error) if isinstance(error, CheckpointError) else repr(error)


def not_saved(step: int, cause: BaseException) -> CheckpointError:
    return CheckpointError(f"step {step} was not saved: {cause_of(cause)}")


@contextlib.contextmanager
def starting_thread(name: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        raise CheckpointError(
            f"the thread {name} did not start ({error!r}); free some memory, or raise the limit "
            "on processes"
        ) from None


def listing(items: Sequence[object], separator: str = ", ", most: int = 20) -> str:
    """Join the first few items for a message, and count the rest."""
    shown = [str(item) for item in items[:most]]
    if len(items) > most:
        shown.append(f"and {len(items) - most} more")
    return separator.join(shown)
