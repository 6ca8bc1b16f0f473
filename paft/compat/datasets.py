"""What `datasets` does not publish about its datasets."""

from typing import Any


def is_plain_table(dataset: Any) -> bool:
    """A ``Dataset`` with no transform, whose rows are the same one by one as taken together."""
    if type(dataset).__module__ != "datasets.arrow_dataset":
        return False
    return dataset._format_type is None


def has_shuffle_buffer(dataset: object) -> bool:
    """Its state leaves the buffer out, which shows only once the first buffer is used up."""
    pending: list[Any] = [getattr(dataset, "_ex_iterable", None)]
    for part in pending:
        if type(part).__name__ == "BufferShuffledExamplesIterable" and part.buffer_size > 1:
            return True
        pending += [part.ex_iterable] if hasattr(part, "ex_iterable") else []
        pending += getattr(part, "ex_iterables", [])
    return False
