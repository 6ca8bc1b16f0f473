"""What the reducer asks of a way to sum."""

from collections.abc import Callable, Collection, Sequence
from typing import Protocol

from torch import Tensor

from paft.collectives.sums.tree import Node
from paft.collectives.transport.group import Group
from paft.collectives.transport.interface import Transport

BucketSum = Callable[[Sequence[Tensor], Transport], None]
"""Leaves the same bytes in every member's first buffer, and may overwrite the other buffers.

It keeps nothing between calls, because a bucket that changed after it was sent is summed again.
"""


class Summation(Protocol):
    def cover(self, root: Node, positions: Collection[int]) -> list[Node]:
        """If exact: the subtrees, from left to right, that a member adds up by itself.

        They are the largest that it may, so a node that is ever kept apart is always kept apart.
        """

    def bind(self, group: Group, covers: Sequence[Sequence[Node]] | None) -> BucketSum | None:
        """For one try at a step. A member has a buffer for each node of its cover, and at least
        one. With no `covers`, each has just one, and the order of the additions is free.

        None says that a lone member's total is the sum as it is, which saves copying it.
        """

    def release(self) -> None:
        """Free the memory that is kept from one step to the next."""
