"""What `datasets` does not publish about its streaming datasets."""

from typing import Any


def has_shuffle_buffer(dataset: object) -> bool:
    """Its state leaves the buffer out, which shows only once the first buffer is used up."""
    pending: list[Any] = [getattr(dataset, "_ex_iterable", None)]
    for part in pending:
        if type(part).__name__ == "BufferShuffledExamplesIterable" and part.buffer_size > 1:
            return True
        pending += [part.ex_iterable] if hasattr(part, "ex_iterable") else []
        pending += getattr(part, "ex_iterables", [])
    return False
