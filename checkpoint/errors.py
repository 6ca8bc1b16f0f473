"""What can go wrong with a checkpoint."""

from collections.abc import Sequence


class CheckpointError(Exception):
    """A checkpoint could not be saved or restored. Every error of this package derives from it."""


class StorageError(CheckpointError):
    """Storage is away, does not answer or contradicts itself. Waiting may mend it."""


class DamagedError(CheckpointError):
    """Stored bytes are missing or are not what was written."""


class OvertakenError(CheckpointError):
    """A later run has claimed the directory, so this one must stop writing to it."""


class BehindError(CheckpointError):
    """Another rank has gone on to `step`, so this save can never be complete."""

    def __init__(self, text: str, step: int) -> None:
        super().__init__(text)
        self.step = step


def listing(items: Sequence[object], separator: str = ", ", most: int = 20) -> str:
    """Join the first few items for a message, and count the rest."""
    shown = [str(item) for item in items[:most]]
    if len(items) > most:
        shown.append(f"and {len(items) - most} more")
    return separator.join(shown)
