"""What the reducer asks of a way to sum."""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from paft.collectives.sums.tree import Node
from paft.collectives.transport.group import Group
from paft.collectives.transport.interface import Transport

Covers = Sequence[Sequence[Node]]
"""For each member, the largest subtrees that it adds up by itself, from left to right."""

BucketSum = Callable[[Sequence[Tensor], Transport], None]
"""Leaves the same bytes in every member's first buffer, and may overwrite the other buffers.

It keeps nothing between calls, because a bucket that changed after it was sent is summed again.
"""


class Summation(Protocol):
    apart: bool  # whether each building has a sum of its own, and its own flags and extras
    rounds: bool  # whether a value's neighbours in its buffer can change it

    def roots(self, count: int) -> list[Node]:
        """If exact: the trees that the positions are summed along, from left to right."""

    def bind(
        self, group: Group, covers: Covers | None, count: int, buildings: Sequence[int]
    ) -> BucketSum | None:
        """For one try at a step. A member has a buffer for each node of its cover, and at least
        one. With no `covers`, each has just one, and the order of the additions is free.

        None says that a lone member's total is the sum as it is, which saves copying it.
        """

    def release(self) -> None:
        """Free the memory that is kept from one step to the next."""
