"""Whether ranks launched their operations in an order that NCCL cannot deadlock on."""

from graphlib import TopologicalSorter
from itertools import pairwise


def one_order(ranks):
    """That of all ranks' launches. Raises CycleError if there is none."""
    sorter = TopologicalSorter()
    for launches in ranks:
        for earlier, later in pairwise(launches):
            sorter.add(later, earlier)
    return list(sorter.static_order())
