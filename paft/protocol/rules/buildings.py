"""How buildings are numbered, how a step is divided among them, and who heals from whom."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import pairwise

MAX_DONORS = 4

Heal = tuple[list[int], list[int]]  # donors, and their joiners


def parts(count: int, buildings: int) -> list[range]:
    """Each building's positions while nothing has failed. Changing this changes results."""
    edges = [count * building // buildings for building in range(buildings + 1)]
    return [range(start, stop) for start, stop in pairwise(edges)]


def numbered(names: Sequence[str], present: Collection[str], most: int) -> tuple[str, ...]:
    """The names by number, with those that are new. Past ``most``, one replaces an absent one."""
    table = list(names)
    for name in sorted(set(present) - set(names), key=lambda name: (len(name), name)):
        if not most or len(table) < most:
            table.append(name)
        elif vacant := [at for at, known in enumerate(table) if known not in present]:
            table[vacant[0]] = name
    return tuple(table)


def grouped(members: Iterable[int], homes: Mapping[int, int]) -> dict[int, list[int]]:
    """By building, in the order of their numbers."""
    groups: dict[int, list[int]] = {}
    for member in members:
        groups.setdefault(homes[member], []).append(member)
    return dict(sorted(groups.items()))


def heals(intact: Sequence[int], joiners: Iterable[int], homes: Mapping[int, int]) -> list[Heal]:
    """A joiner heals from its own building, or else from the first that has the state."""
    donors = grouped(intact, homes)
    sources = {j: homes[j] if homes[j] in donors else min(donors, default=0) for j in joiners}
    return [
        (donors.get(source, [])[-MAX_DONORS:], takers)
        for source, takers in grouped(sources, sources).items()
    ]
