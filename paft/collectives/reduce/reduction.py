"""Summing a step's gradients over the replicas, out of place and overlapped with backward."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from paft.collectives import notes, packing
from paft.collectives.reduce import buckets
from paft.collectives.reduce.attempt import Attempt
from paft.collectives.reduce.buckets import ParameterGrad, make_buckets
from paft.collectives.reduce.local_sum import LocalSum, Term
from paft.collectives.reduce.ordered import OrderedAttempt
from paft.collectives.sums import tree
from paft.collectives.sums.interface import Summation
from paft.collectives.sums.stripes import StripedSum
from paft.collectives.transport import cuda
from paft.collectives.transport.group import Group
from paft.compat import collectives, heap
from paft.compat.tensors import clone_all, local


@dataclass(frozen=True)
class ReduceGroup:
    """One generation's try at one step. A new try is a new object, even if it is equal."""

    group: Group
    shares: tuple[tuple[int, ...], ...]  # if exact, every member's positions, by group index
    sites: tuple[int, ...] = ()  # each member's place, which only a Summation reads


@dataclass(frozen=True)
class Reduced:
    notes: list[bytes]  # every member's, by group index
    extras: list[Tensor]  # copies of the chosen member's
    apply: Callable[[float], None]
    """After the commit, once: set each `.grad` to the sum over a divisor, or None if unused."""
    crossed: int = 0  # bytes that this member sent to other sites


class Reducer:
    """Owns the parameters' gradients from `begin_step` until `Reduced.apply`.

    The first microbatch's gradients become the running total, and later ones are added to it in
    place. The sum goes into separate buckets, so the total survives a failed reduction.
    """

    def __init__(
        self,
        parameters: Sequence[Tensor],
        *,
        exact: bool,
        sharded: bool,
        summation: Summation | None = None,
    ) -> None:
        self._exact, self._summation = exact, summation or StripedSum()
        self._gradients = [ParameterGrad(parameter, sharded=sharded) for parameter in parameters]
        self._buckets = make_buckets(self._gradients)
        self._nbytes = sum(gradient.nbytes for gradient in self._gradients)
        self._overlaps = self._nbytes >= buckets.HOOKED_BYTES * len(self._gradients)
        heap.retain(sum(g.nbytes for g in self._gradients if g.device.type == "cpu"))
        self._local = LocalSum(self._gradients, self._summation, exact=exact)
        self._weight = 1.0
        self._has_room = True  # for all buckets, beside the totals and the last microbatch
        self._reduce_group: ReduceGroup | None = None
        self._attempt: Attempt | None = None
        # The members agree on the order of the buckets, so it holds only for as long as the group.
        self._group: Group | None = None
        self._order: list[int] = []
        self._turns: list[int] = []
        self._compared = False  # the members' layouts, in this group
        self._listening = ExitStack()
        self._hooks = [
            gradient.parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, at))
            for at, gradient in enumerate(self._gradients)
            if gradient.final_in_hook and self._overlaps
        ]

    def begin_step(self, microbatches: int) -> None:
        """Forget all local work and clear every `.grad`."""
        self._drop_attempt()
        self._local.reset(microbatches)
        for bucket in self._buckets:
            if bucket.device.type not in buckets.KEPT_ON:
                bucket.provide(0)
        self._end_microbatch()

    def overlap(self, reduce_group: ReduceGroup) -> None:
        """The next microbatch is this member's last: send buckets as backward completes them."""
        group = reduce_group.group
        if group.size == 1 or not self._overlaps or reduce_group is self._reduce_group:
            return
        attempt, position = self._start(reduce_group), 0
        assert attempt  # only a lone member may have nothing to sum
        self._local.settle()
        if self._exact:
            remaining = set(reduce_group.shares[group.index]) - self._local.positions
            if len(remaining) != 1:
                return
            position = remaining.pop()
        room = self._room_for_buckets(group)
        self._has_room = room >= self._nbytes
        attempt.watch(position, Term([None] * len(self._gradients), self._weight), room)
        if isinstance(attempt, OrderedAttempt):
            self._listening.enter_context(collectives.listening(attempt.on_collective))

    def set_weight(self, weight: float) -> None:
        """Weigh the running microbatch."""
        self._weight = float(weight)
        if self._attempt is not None:
            self._attempt.reweigh(self._weight)

    def take(self, position: int) -> bool:
        """Move the gradients of the microbatch that ended into the local sum. False if none."""
        outside = position not in range(*self._local.root)
        if self._exact and (outside or position in self._local.positions):
            raise ValueError(f"position {position} is outside the step, or was taken before")
        term = Term([gradient.read() for gradient in self._gradients], self._weight)
        found = any(values is not None for values in term.values)
        overlapped = self._attempt is not None and self._attempt.end_microbatch(term.values)
        self._end_microbatch()
        self._local.add(position, term, defer=overlapped and self._has_room)
        return found

    def reduce(
        self, reduce_group: ReduceGroup, note: bytes, extras: Sequence[Tensor], extras_from: int
    ) -> Reduced:
        """Block until this member holds the global sum. The local work is left intact.

        `extras_from` is a member of this member's sync group.
        """
        group, taken = reduce_group.group, self._local.positions
        group.check()
        if self._exact and taken != set(share := reduce_group.shares[group.index]):
            raise ValueError(f"took {sorted(taken)}, not {share}")
        extras = [local(extra) for extra in extras]
        attempt = self._attempt if reduce_group is self._reduce_group else self._start(reduce_group)
        if attempt is None:
            return Reduced([note], clone_all(extras), self._apply_own)

        self._compare_layouts(group)
        if group.index == extras_from:
            packed = packing.pack(extras, group.device)
        else:
            packed = packing.empty(packing.packed_size(extras), group.device)
        gathered, used = attempt.finish(note, packed, extras_from)
        self._order, self._turns = attempt.order, attempt.turns
        self._reduce_group = self._attempt = None
        views = packing.unpack(gathered.extras, extras)
        copies = [view.to(extra.device) for view, extra in zip(views, extras, strict=True)]
        apply = partial(self._apply_shared, used)
        return Reduced(gathered.notes, copies, apply, attempt.channel.crossed)

    def close(self) -> None:
        """Remove the hooks and free the buffers. Each `.grad` stays as it is."""
        self._drop_attempt()
        for hook in self._hooks:
            hook.remove()
        self._free_buffers()
        self._group = None
        self._local.reset()

    def _room_for_buckets(self, group: Group) -> float:
        """The bytes of buckets that may leave during the last backward pass.

        They come on top of the earlier microbatches' totals and the last one's gradients. On a GPU
        they get only what the activations leave below the peak, so that they never raise it.
        """
        room = cuda.room_below_peak(group.device) if self._local.has_totals else None
        return math.inf if room is None else room - self._nbytes

    def _on_gradient(self, at: int, _: Tensor) -> None:
        if (attempt := self._attempt) is not None:
            attempt.on_gradient(at)

    def _end_microbatch(self) -> None:
        self._listening.close()
        self._weight = 1.0
        for gradient in self._gradients:
            gradient.parameter.grad = None

    def _start(self, reduce_group: ReduceGroup) -> Attempt | None:
        self._drop_attempt()
        group, shares = reduce_group.group, reduce_group.shares
        summation, count, covers = self._summation, self._local.root[1], None
        if self._exact:
            held = sorted(p for share in shares for p in share)
            if held != (list(range(count)) if summation.one_sync_group else sorted(set(held))):
                raise ValueError(f"{shares} do not hold each of {count} positions once")
            covers = [tree.covers(self._local.roots, share) for share in shares]
        if (channel := summation.bind(group, covers, count, reduce_group.sites)) is None:
            return None
        if group is not self._group:
            self._group, self._order = group, list(range(len(self._buckets)))
            self._turns, self._compared = [], False
        parts = channel, self._local, self._buckets, self._order
        if group.in_order:  # its first job holds the caller until all members have come
            self._attempt = OrderedAttempt(*parts, self._turns)
        else:
            self._compare_layouts(group)
            self._attempt = Attempt(*parts)
        self._reduce_group = reduce_group
        return self._attempt

    def _compare_layouts(self, group: Group) -> None:
        """Before a group's first bucket."""
        if not self._compared:
            self._compared = True
            layout = packing.checksum([(g.dtype, g.shape, g.strides) for g in self._gradients])
            group.submit(partial(notes.compare_layouts, group, layout))

    def _drop_attempt(self) -> None:
        self._listening.close()
        attempt, self._reduce_group, self._attempt = self._attempt, None, None
        # Its peers expect the remaining buckets, and its thread may be using the buffers.
        if attempt is not None and attempt.under_way and not attempt.group.abandon():
            self._free_buffers()

    def _free_buffers(self) -> None:
        for bucket in self._buckets:
            bucket.provide(0)

    def _apply_shared(self, used: Sequence[int], divisor: float) -> None:
        self._local.reset()
        for bucket in self._buckets:
            _divide(bucket.buffers[0], divisor)
            for at, view in bucket.views[0].items():
                if used[at]:
                    self._gradients[at].assign(view)

    def _apply_own(self, divisor: float) -> None:
        totals = self._local.whole()
        for gradient, total, used in zip(self._gradients, totals, self._local.used, strict=True):
            if used:
                values = gradient.empty().fill_(-0.0) if total is None else total
                gradient.assign(_divide(values, divisor))
        self._local.reset()


def _divide(values: Tensor, divisor: float) -> Tensor:
    return values if divisor == 1 else values.div_(divisor)
