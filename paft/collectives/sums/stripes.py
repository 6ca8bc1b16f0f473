"""Summing a bucket over the members: each sums one stripe and sends the result to the others."""

from collections.abc import Sequence

import torch
from torch import Tensor

from paft.collectives import packing
from paft.collectives.sums import tree
from paft.collectives.transport.cuda import NcclTransport
from paft.collectives.transport.group import Group
from paft.collectives.transport.interface import Transport

# Longer buckets go in several slices, which bounds the scratch memory and keeps it in cache.
STRIPE_BYTES = {"cpu": 4 << 20, "cuda": 32 << 20}


class Scratch:
    """Memory for incoming stripes, reused by one group's thread after another."""

    def __init__(self) -> None:
        self._memory: dict[torch.device, Tensor] = {}

    def rows(self, count: int, like: Tensor) -> Sequence[Tensor]:
        size, memory = count * like.nbytes, self._memory.get(like.device)
        if memory is None or len(memory) < size:
            memory = self._memory[like.device] = packing.empty(size, like.device)
        return memory[:size].view(like.dtype).view(count, len(like)).unbind()


class StripedSum:
    """Leaves the sum in the first buffer, with the same bytes on every member.

    `covers` lists the tree nodes that each member's buffers hold. With None, each member has one
    buffer and the order of the additions is free.
    """

    def __init__(
        self, group: Group, covers: Sequence[Sequence[tree.Node]] | None, scratch: Scratch
    ) -> None:
        self._group, self._scratch, self._exact = group, scratch, covers is not None
        self._covers = covers or [[(member, member + 1)] for member in range(group.size)]
        self._root = (0, max(stop for cover in self._covers for _, stop in cover))

    def __call__(self, buffers: Sequence[Tensor], transport: Transport) -> None:
        first = buffers[0]
        if isinstance(transport, NcclTransport) and first.is_cuda and not self._exact:
            transport.all_reduce(first)
            return
        step = self._group.size * STRIPE_BYTES[first.device.type] // first.itemsize
        for start in range(0, len(first), step):
            self._sum_slice([buffer[start : start + step] for buffer in buffers], transport)

    def _sum_slice(self, buffers: Sequence[Tensor], transport: Transport) -> None:
        me, peers = self._group.index, self._group.peers
        stripes = [buffer.tensor_split(self._group.size) for buffer in buffers]
        result, own = stripes[0], stripes[: len(self._covers[me])]
        theirs = [(peer, node) for peer in peers for node in self._covers[peer]]
        rows = self._scratch.rows(len(theirs), result[me])
        transport.exchange(
            peers,
            [(peer, each[peer]) for peer in peers for each in own],
            [(peer, row) for (peer, _), row in zip(theirs, rows, strict=True)],
        )

        known = {node: row for (_, node), row in zip(theirs, rows, strict=True)}
        known.update((node, each[me]) for node, each in zip(self._covers[me], own, strict=True))

        def add(left: Tensor, right: Tensor, node: tree.Node) -> Tensor:
            last = node == self._root or right is result[me]
            return torch.add(left, right, out=result[me] if last else left)

        total = tree.total(self._root, known, add)
        if total is not result[me]:
            result[me].copy_(total)
        # A peer's answer overwrites what was sent to it, but only after it has received that.
        transport.exchange(
            peers, [(peer, result[me]) for peer in peers], [(peer, result[peer]) for peer in peers]
        )
