"""One try at summing a step's gradients over one group, from the first hook to the last bucket."""

import math
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from torch import Tensor

from paft.collectives import notes
from paft.collectives.reduce.buckets import Bucket
from paft.collectives.reduce.local_sum import Chain, LocalSum, Term, evaluate, evaluate_each
from paft.collectives.sums.interface import Channel
from paft.collectives.transport import cuda
from paft.compat.tensors import Seal


class Attempt:
    """Every member sends every bucket, in `order`. How early it sends them is its own affair."""

    def __init__(
        self, channel: Channel, local: LocalSum, buckets: Sequence[Bucket], order: Sequence[int]
    ) -> None:
        self.channel, self.group, self.order = channel, channel.group, list(order)
        self.turns: list[int] = []  # by bucket, once it is finished: the latest of any member
        self._local, self._buckets = local, buckets
        self._bucket_of = {at: number for number, b in enumerate(buckets) for at in b.members}
        self._chains: list[Chain] = []
        self._running: Term | None = None
        self._lock = threading.Lock()  # autograd has a thread for each device
        self._seals: dict[int, Seal] = {}
        self._staged: set[int] = set()
        self._missing = [len(bucket.members) for bucket in buckets]
        self._streams: list[set[cuda.Stream]] = [set() for _ in buckets]
        self._turns: dict[int, int] = {}  # when each complete bucket became so
        self._last_turn = len(buckets)
        self._changed: set[int] = set()  # buckets that changed after they were complete
        self._sent: set[int] = set()
        self._dirty: set[int] = set()  # buckets that changed after they were sent
        self._watched = False
        self._room = math.inf  # the bytes that buffers may still take during the backward pass

    @property
    def under_way(self) -> bool:
        return bool(self._sent)

    def watch(self, position: int, running: Term, room: float) -> None:
        """Send buckets as the running microbatch completes them, while they fit in `room` bytes."""
        self._running, self._watched, self._room = running, True, room
        self._chains = self._local.chains((position, running))

    def on_gradient(self, at: int) -> None:
        # Whatever goes wrong here happens again in take() or reduce(), where it can be raised.
        with self._lock, suppress(Exception):
            if self._running is not None and self._local.gradients[at].final_in_hook:
                self._accept(at, self._running)

    def reweigh(self, weight: float) -> None:
        if self._running is not None and weight != self._running.weight:
            self._running.weight = weight
            self._spoil_all()

    def end_microbatch(self, values: Sequence[Tensor | None]) -> bool:
        """It has ended with these values: find what was staged too early. False if not watched."""
        if self._running is None:
            self._spoil_all()
            return False
        with self._lock:
            for at, seal in self._seals.items():
                if not seal.holds(self._local.gradients[at].parameter.grad, values[at]):
                    self._spoil(at)
            self._running, self._chains = None, []
            self._seals.clear()
        for number in self._turns:
            self._buckets[number].observe(changed=number in self._changed)
        return True

    def _spoil_all(self) -> None:
        for at in list(self._staged):
            self._spoil(at)

    def finish(
        self, note: bytes, extras: Tensor, extras_from: int
    ) -> tuple[notes.Gathered, list[int]]:
        """Complete the sum; return what was gathered, and which parameters any member used."""
        if self._running is not None:  # the microbatch that was announced never ended
            self.end_microbatch([None] * len(self._local.gradients))
        self._chains = self._local.chains()
        for number in self.order[len(self._sent) :]:
            self._stage_and_send(number)
        count, used = len(self._buckets), self._local.used
        flags = [*(n in self._dirty for n in range(count)), *map(self._turn, range(count)), *used]
        gather = partial(self.channel.gather, note, flags, extras, extras_from)
        gathered = self.group.submit(gather).wait()
        agreed: list[int] = gathered.flags.tolist()
        dirty, self.turns = agreed[:count], agreed[count : 2 * count]

        if any(dirty):
            self._staged.clear()
            for number in self.order:
                if dirty[number]:
                    self._stage_and_send(number)
            self.group.submit(self.channel.flush).wait()
        self.order.sort(key=self.turns.__getitem__)
        return gathered, agreed[2 * count :]

    def _make_room(self, bucket: Bucket) -> bool:
        count = max(len(self._chains), 1)
        if (needed := (count - len(bucket.buffers)) * bucket.nbytes) > max(self._room, 0):
            return False
        self._room -= needed
        bucket.provide(count)
        return True

    def _accept(self, at: int, running: Term) -> None:
        gradient, number = self._local.gradients[at], self._bucket_of[at]
        grad, first = gradient.parameter.grad, at not in self._seals
        if not first:
            self._spoil(at)
        if number in self._sent or grad is None or not gradient.is_ready(grad):
            return
        values = running.values[at] = gradient.values(grad)
        self._seals[at] = Seal(grad, values)
        if (bucket := self._buckets[number]).trusted and self._make_room(bucket):
            if values.is_cuda:  # FSDP2 runs hooks on a stream of its own
                cuda.go_after(self._streams[number], values.device)
            self._stage(at, bucket)
        if first:
            self._missing[number] -= 1
        if not self._missing[number]:
            self._on_complete(number)

    def _on_complete(self, number: int) -> None:
        self._turns.setdefault(number, len(self._turns))
        for first in self.order[len(self._sent) :]:
            if not self._is_staged(first):
                return
            self._send(first)

    def _is_staged(self, number: int) -> bool:
        return self._staged.issuperset(self._buckets[number].members)

    def _spoil(self, at: int) -> None:
        number = self._bucket_of[at]
        self._staged.discard(at)
        if number in self._turns:
            self._changed.add(number)
        if number in self._sent:
            self._dirty.add(number)

    def _stage(self, at: int, bucket: Bucket) -> None:
        for chain, views in zip(self._chains, bucket.views, strict=False):
            evaluate(chain, at, views[at], exact=self._local.exact)
        self._staged.add(at)

    def _stage_and_send(self, number: int) -> None:
        self.group.check()
        bucket = self._buckets[number]
        bucket.provide(max(len(self._chains), 1))
        due = [at for at in bucket.members if at not in self._staged]
        for chain, views in zip(self._chains, bucket.views, strict=False):
            evaluate_each(chain, due, views, exact=self._local.exact)
        self._staged.update(due)
        self._send(number)

    def _send(self, number: int) -> None:
        if self.channel.rounds:
            self._buckets[number].clear_gaps()
        buffers = list(self._buckets[number].buffers)
        self.group.submit(partial(self.channel.sum, buffers), self._streams[number])
        self._sent.add(number)

    def _turn(self, number: int) -> int:
        """Where this member would like the bucket in the next step's order."""
        if not self._watched:
            return 0
        last = self._last_turn
        return self._turns.get(number, last) if self._buckets[number].trusted else last
