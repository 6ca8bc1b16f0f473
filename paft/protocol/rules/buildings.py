"""How a step is divided among buildings."""

from itertools import pairwise


def parts(count: int, buildings: int) -> list[range]:
    """Each building's positions while nothing has failed. Changing this changes results."""
    edges = [count * building // buildings for building in range(buildings + 1)]
    return [range(start, stop) for start, stop in pairwise(edges)]
