"""Take the newest state that is whole, and pass over damaged ones aloud."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from .errors import DamagedError, listing
from .format import Name

T = TypeVar("T")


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


def borrowed_text(names: list[str]) -> str:
    return f"these buffers differed between ranks, so rank 0's are used: {listing(names, most=5)}"
