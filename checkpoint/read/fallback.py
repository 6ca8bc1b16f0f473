"""Take the newest state that is whole, and pass over damaged ones aloud."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from ..errors import DamagedError, MissingError, listing
from ..store import catalog
from ..store.format import Name
from ..store.storage import Storage

T = TypeVar("T")

MOST_TRIES = 10


Candidate = tuple[Name, str, Callable[[], T]]
"""A state's name, its place, and how to read it."""


def first_whole(
    candidates: Callable[[], Sequence[Candidate[T]]], warn: Callable[[int, str], None]
) -> tuple[Name, T]:
    """Read the first candidate that is whole.

    A live run may prune them during the read, and then it has stored a newer one. So `candidates`
    is asked again before anything is called damaged.
    """
    order, tries = candidates(), 1
    while True:
        problems: list[tuple[Candidate[T], DamagedError]] = []
        found = None
        for candidate in order:
            try:
                found = candidate, candidate[2]()
                break
            except DamagedError as error:
                problems.append((candidate, error))
        if found is not None:
            break
        before, order, tries = order, candidates(), tries + 1
        if [each[:2] for each in order] == [each[:2] for each in before] or tries > MOST_TRIES:
            raise _all_damaged([_about(*problem) for problem in problems])
    # Storage has just shown that it works, so what is still not found is really gone.
    for index, (candidate, failure) in enumerate(problems):
        with contextlib.suppress(DamagedError):
            if isinstance(failure, MissingError):
                found, problems = (candidate, candidate[2]()), problems[:index]
                break
    (name, place, _), result = found
    for problem in problems:
        warn(problem[0][0].step, f"{_about(*problem)}; using step {name.step} from {place} instead")
    return name, result


def newest_whole(
    storage: Storage,
    listed: Callable[[], list[Name]],
    step: int | None,
    read: Callable[[Name], T],
    warn: Callable[[str], None] = lambda text: warnings.warn(text, stacklevel=6),
) -> tuple[Name, T]:
    """Read the newest whole checkpoint of one directory, or that of `step`."""

    def candidates() -> list[Candidate[T]]:
        order = catalog.candidates(storage, listed(), step)
        return [(name, str(storage), partial(read, name)) for name in order]

    return first_whole(candidates, lambda _, text: warn(text))


def _about(candidate: Candidate[T], error: DamagedError) -> str:
    name, place, _ = candidate
    return f"the checkpoint of step {name.step} in {place} ({name}) is damaged: {error}"


def _all_damaged(problems: list[str]) -> DamagedError:
    if len(problems) == 1:
        return DamagedError(problems[0])
    details = listing(problems, "\n  ")
    return DamagedError(f"every checkpoint is damaged; to start anew, move them away:\n  {details}")


def borrowed_text(names: list[str]) -> str:
    return f"these buffers differed between ranks, so rank 0's are used: {listing(names, most=5)}"
