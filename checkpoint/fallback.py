"""Take the newest state that is whole, and pass over damaged ones aloud."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from . import catalog
from .errors import DamagedError, listing
from .format import Name
from .storage import Storage

T = TypeVar("T")

MOST_TRIES = 10


def first_whole(
    candidates: Sequence[tuple[Name, str, Callable[[], T]]], warn: Callable[[int, str], None]
) -> tuple[int, T]:
    """Try each candidate (its name, its place and how to read it). Gives the index that read."""
    problems: list[tuple[int, str]] = []
    for index, (name, place, read) in enumerate(candidates):
        try:
            result = read()
        except DamagedError as error:
            about = f"the checkpoint of step {name.step} in {place} ({name})"
            problems.append((name.step, f"{about} is damaged: {error}"))
            continue
        for step, problem in problems:
            warn(step, f"{problem}; using step {name.step} from {place} instead")
        return index, result
    if len(problems) == 1:
        raise DamagedError(problems[0][1])
    details = listing([problem for _, problem in problems], "\n  ")
    raise DamagedError(f"every checkpoint is damaged; to start anew, move them away:\n  {details}")


def newest_whole(
    storage: Storage, listed: Callable[[], list[Name]], step: int | None, read: Callable[[Name], T]
) -> tuple[Name, T]:
    """Read the newest whole checkpoint of one directory, or that of `step`."""
    names, tries = listed(), 1
    while True:
        order = catalog.candidates(storage, names, step)
        try:
            index, result = first_whole(
                [(name, str(storage), partial(read, name)) for name in order],
                lambda _, text: warnings.warn(text, stacklevel=5),
            )
        except DamagedError:
            # A live run may have pruned them while we read, and then it has stored a newer one.
            before, names, tries = names, listed(), tries + 1
            if names == before or tries > MOST_TRIES:
                raise
        else:
            return order[index], result


def borrowed_text(names: list[str]) -> str:
    return f"these buffers differed between ranks, so rank 0's are used: {listing(names, most=5)}"
