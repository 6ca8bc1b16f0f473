"""Summing a bucket over the members: each sums one stripe and sends the result to the others."""

from collections.abc import Sequence

import torch
from torch import Tensor

from paft.collectives import packing
from paft.collectives.sums import tree
from paft.collectives.sums.interface import BucketSum, Covers
from paft.collectives.transport.cuda import NcclTransport
from paft.collectives.transport.group import Group
from paft.collectives.transport.interface import Transport

# Longer buckets go in several slices, which bounds the scratch memory and keeps it in cache.
STRIPE_BYTES = {"cpu": 4 << 20, "cuda": 32 << 20}

_Scratch = dict[torch.device, Tensor]


class StripedSum:
    """The sum of members that are all in one building. It rounds only where it adds."""

    def __init__(self) -> None:
        # For incoming stripes, reused by one group's thread after another.
        self._scratch: _Scratch = {}

    def bind(self, group: Group, covers: Covers | None) -> BucketSum | None:
        nodes = covers or [[(member, member + 1)] for member in range(group.size)]
        if group.size == 1 and len(nodes[0]) <= 1:
            return None
        scratch = self._scratch  # which a job that outlives `release` keeps to itself

        def sum_bucket(buffers: Sequence[Tensor], transport: Transport) -> None:
            first = buffers[0]
            if isinstance(transport, NcclTransport) and first.is_cuda and covers is None:
                transport.all_reduce(first)
                return
            step = group.size * STRIPE_BYTES[first.device.type] // first.itemsize
            for start in range(0, len(first), step):
                slices = [buffer[start : start + step] for buffer in buffers]
                _sum_slice(group, nodes, slices, transport, scratch)

        return sum_bucket

    def release(self) -> None:
        self._scratch = {}


def _rows(scratch: _Scratch, count: int, like: Tensor) -> Sequence[Tensor]:
    size, memory = count * like.nbytes, scratch.get(like.device)
    if memory is None or len(memory) < size:
        memory = scratch[like.device] = packing.empty(size, like.device)
    return memory[:size].view(like.dtype).view(count, len(like)).unbind()


def _sum_slice(
    group: Group,
    covers: Covers,
    buffers: Sequence[Tensor],
    transport: Transport,
    scratch: _Scratch,
) -> None:
    me, peers = group.index, group.peers
    stripes = [buffer.tensor_split(group.size) for buffer in buffers]
    result, own = stripes[0], stripes[: len(covers[me])]
    theirs = [(peer, node) for peer in peers for node in covers[peer]]
    rows = _rows(scratch, len(theirs), result[me])
    transport.exchange(
        peers,
        [(peer, each[peer]) for peer in peers for each in own],
        [(peer, row) for (peer, _), row in zip(theirs, rows, strict=True)],
    )

    root = 0, max(stop for cover in covers for _, stop in cover)
    known = {node: row for (_, node), row in zip(theirs, rows, strict=True)}
    known.update((node, each[me]) for node, each in zip(covers[me], own, strict=True))

    def add(left: Tensor, right: Tensor, node: tree.Node) -> Tensor:
        last = node == root or right is result[me]
        return torch.add(left, right, out=result[me] if last else left)

    total = tree.total(root, known, add)
    if total is not result[me]:
        result[me].copy_(total)
    # A peer's answer overwrites what was sent to it, but only after it has received that.
    transport.exchange(
        peers, [(peer, result[me]) for peer in peers], [(peer, result[peer]) for peer in peers]
    )
