"""What a group asks of its backend, and of the board on which its members find each other."""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

Message = tuple[int, Tensor]
"""A peer's index and a contiguous tensor, on any device."""

Meet = Callable[[str, bytes], list[bytes]]
"""Publish a value under a name and wait for every member's, until the group is aborted."""


class GroupError(Exception):
    """The group was aborted or a peer failed. Either way the group is finished."""


class Board(Protocol):
    """Keys that the members of one generation share."""

    def put(self, key: str, value: bytes) -> None:
        """Publish a value to every member."""

    def get(self, key: str) -> bytes:
        """Block until the key is put; raise GroupError once the generation is over."""


class Link(Protocol):
    """One member's connections. Only `interrupt` is called off the group's thread."""

    def connect(self) -> None:
        """Block until every member is connected."""

    def exchange(
        self, peers: Sequence[int], sends: Sequence[Message] = (), receives: Sequence[Message] = ()
    ) -> None:
        """Swap messages with `peers`, each of which makes the matching call.

        Messages between two members are matched in order. Received CPU tensors are complete on
        return, and CUDA ones in the order of the current stream. A sent tensor must not change
        until the next exchange with that peer returns.
        """

    def interrupt(self) -> None:
        """Make the running call, and every later one, fail."""

    def release(self) -> None:
        """After a failure: let go of every tensor, never to touch it again."""

    def close(self) -> None:
        """Free threads and sockets."""
