"""The sums of a job whose replicas are in buildings, with slow links between them."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from paft.collectives import packing
from paft.collectives.sums import compression as codecs
from paft.collectives.sums import routes, tree
from paft.collectives.sums.compression import BLOCK, Compression
from paft.collectives.sums.interface import BucketSum, Covers
from paft.collectives.sums.relay import Relay
from paft.collectives.sums.stripes import StripedSum
from paft.collectives.transport.group import Group
from paft.collectives.transport.interface import Transport
from paft.protocol.rules.buildings import parts


class TwoLevelSum:
    """A `Summation` that adds inside each building first, so that each value crosses once.

    Without compression an exact sum has the bits of `StripedSum`'s. With it, they depend also on
    `buildings`, the job's fixed number of them, and never on which are present.
    """

    apart = False

    def __init__(self, compression: Compression | None = None, buildings: int = 1) -> None:
        codecs.check(compression)
        self._compression = compression if buildings > 1 else None
        self._buildings, self._flat = buildings, StripedSum()
        self.rounds = self._compression is not None

    def roots(self, count: int) -> list[tree.Node]:
        return _roots(count, self._buildings if self.rounds else 1)

    def bind(
        self, group: Group, covers: Covers | None, count: int, buildings: Sequence[int]
    ) -> BucketSum | None:
        members = routes.by_building(buildings or [0] * group.size)
        if len(members) == 1 and not (self.rounds and covers):
            return self._flat.bind(group, covers)
        if covers is None:
            return _in_any_order(group.index, members, self._compression).sum_bucket
        nodes, roots = dict(enumerate(covers)), self.roots(count)
        return Relay(group.index, members, nodes, roots, self._compression).sum_bucket

    def release(self) -> None:
        self._flat.release()


class InsideBuildings:
    """A `Summation` that gives each member the total of its own building's members.

    If exact, it follows a fixed tree over the building's part of the step's positions, of which
    there are `buildings`. A part may be left out, but not split between buildings.
    """

    apart, rounds = True, False

    def __init__(self, buildings: int) -> None:
        self._buildings = buildings

    def roots(self, count: int) -> list[tree.Node]:
        return _roots(count, self._buildings)

    def bind(
        self, group: Group, covers: Covers | None, count: int, buildings: Sequence[int]
    ) -> BucketSum | None:
        if group.size == 1 and (covers is None or len(covers[0]) <= 1):
            return None
        buildings = buildings or [0] * group.size
        home = buildings[group.index]
        members = {home: routes.by_building(buildings)[home]}
        if covers is None:
            return _in_any_order(group.index, members, None).sum_bucket
        held = {p for member in members[home] for node in covers[member] for p in range(*node)}
        roots = tree.covers(whole := self.roots(count), held)
        if not set(roots) <= set(whole):
            raise ValueError(f"building {home} has {sorted(held)}, not whole parts of {whole}")
        if not roots:
            return lambda buffers, transport: None  # and no parameter counts as used
        return Relay(group.index, members, dict(enumerate(covers)), roots, None).sum_bucket

    def release(self) -> None:
        """It keeps nothing."""


def sum_across(
    group: Group,
    buildings: Sequence[int],
    compression: Compression | None,
    tensors: Sequence[Tensor],
) -> tuple[list[Tensor], int]:
    """Sum tensors that are alike within each building, over the buildings in their order.

    Every member calls it, and gets the same bits in new tensors, a DTensor's being its local part,
    and the bytes that it sent to other buildings. A lone building's are not rounded.
    """
    codecs.check(compression)
    group.check()
    tensors = [packing.local(tensor).detach() for tensor in tensors]
    members = routes.by_building(buildings or [0] * group.size)
    if len(members) == 1:
        return [tensor.clone() for tensor in tensors], 0
    buffers, sums = _flatten(tensors)
    nodes = {building: (at, at + 1) for at, building in enumerate(members)}
    covers = {member: [nodes[building]] for member, building in enumerate(buildings)}
    relay = Relay(group.index, members, covers, list(nodes.values()), compression)
    meter = routes.Meter(buildings, group.index)

    def job(transport: Transport) -> None:
        for buffer in buffers:
            relay.sum_totals(buffer, meter.around(transport))
        # What was sent must not change before it has arrived.
        transport.exchange(group.peers)

    try:
        group.submit(job).wait()
    except BaseException:
        group.abandon()
        raise
    return sums, meter.crossed


def _flatten(tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """A real buffer for each device and dtype, and copies of the tensors that are views of them."""
    sizes: dict[tuple[torch.device, torch.dtype], int] = {}
    starts = []
    for tensor in tensors:
        starts.append(start := sizes.get(kind := (tensor.device, tensor.dtype), 0))
        sizes[kind] = start + tensor.numel() + -tensor.numel() % BLOCK  # none shares a scale
    flat = {kind: torch.zeros(size, device=kind[0], dtype=kind[1]) for kind, size in sizes.items()}
    copies = [
        flat[t.device, t.dtype][start : start + t.numel()].view(t.shape).copy_(t)
        for t, start in zip(tensors, starts, strict=True)
    ]
    return [torch.view_as_real(b).view(-1) if b.is_complex() else b for b in flat.values()], copies


def _roots(count: int, buildings: int) -> list[tree.Node]:
    return [(part.start, part.stop) for part in parts(count, buildings) if part]


def _in_any_order(me: int, members: routes.Members, compression: Compression | None) -> Relay:
    """As if each member had one position, and each building's were a part."""
    order = [member for each in members.values() for member in each]
    covers = {member: [(at, at + 1)] for at, member in enumerate(order)}
    roots = list(pairwise(accumulate(map(len, members.values()), initial=0)))
    return Relay(me, members, covers, roots, compression)
