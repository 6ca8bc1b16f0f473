"""Take the newest state that is whole, and pass over damaged ones aloud."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from ..errors import DamagedError, MissingError, listing
from ..store import catalog
from ..store.format import Manifest, Name
from ..store.storage import Storage

T = TypeVar("T")

MOST_TRIES = 10

Candidate = tuple[Name, str, Callable[[], T]]
"""A state's name, its place, and how to read it."""


def first_whole(
    order: Sequence[Candidate[T]], anew: Callable[[], Sequence[Candidate[T]]]
) -> tuple[Name, T, list[tuple[int, str]]]:
    """Read the first candidate that is whole. Also gives a step and a warning for each before it.

    A live run may prune them during the read, and then it has stored a newer one. So they are
    listed `anew` before anything is called damaged.
    """
    tries = 1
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
        before, order, tries = order, anew(), tries + 1
        if [each[:2] for each in order] == [each[:2] for each in before] or tries > MOST_TRIES:
            texts = [_about(*problem) for problem in problems]
            heading = "every checkpoint is damaged; to start anew, move them away:\n  "
            raise DamagedError((heading if len(texts) > 1 else "") + listing(texts, "\n  "))
    # Storage has just shown that it works, so what is still not found is really gone.
    for index, (candidate, failure) in enumerate(problems):
        with contextlib.suppress(DamagedError):
            if isinstance(failure, MissingError):
                found, problems = (candidate, candidate[2]()), problems[:index]
                break
    (name, place, _), result = found
    instead = f"; using step {name.step} from {place} instead"
    return name, result, [(each[0].step, _about(each, why) + instead) for each, why in problems]


def newest_whole(
    storage: Storage,
    step: int | None,
    read: Callable[[Manifest], tuple[T, list[str]]],
    warn: Callable[[str], None],
) -> tuple[int, T]:
    """The newest whole checkpoint, or that of `step`. `read` gives it and its borrowed buffers."""

    def candidates() -> list[Candidate[tuple[T, list[str]]]]:
        order = catalog.candidates(storage, catalog.names(storage), step)
        return [(name, str(storage), partial(read_named, name)) for name in order]

    def read_named(name: Name) -> tuple[T, list[str]]:
        return read(catalog.read_manifest(storage, name))

    name, (value, borrowed), passed = first_whole(candidates(), candidates)
    for _, text in passed:
        warn(text)
    if borrowed:
        warn(borrowed_text(borrowed))
    return name.step, value


def _about(candidate: Candidate[T], error: DamagedError) -> str:
    name, place, _ = candidate
    return f"the checkpoint of step {name.step} in {place} ({name}) is damaged: {error}"


def borrowed_text(names: list[str]) -> str:
    return f"these buffers differed between ranks, so rank 0's are used: {listing(names, most=5)}"
