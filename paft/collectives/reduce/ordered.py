"""A try at the sum that shares its GPU with a sharded replica's own NCCL communicators.

Those and paft's can deadlock unless there is one order of all their operations that every rank
keeps. Sending a bucket when it is complete gives none: shards are uneven, memory differs, and an
expert may have no gradient on one rank of one replica.

So the replica's own collectives in the last backward pass are a clock. The members of a group agree
in each step before which of them a bucket leaves in the next, and it then leaves whether it is
complete or not. Sorting by that clock gives the one order, whatever other groups have agreed.
"""

from collections.abc import Sequence

from paft.collectives.reduce.attempt import Attempt
from paft.collectives.reduce.buckets import Bucket
from paft.collectives.reduce.local_sum import LocalSum
from paft.collectives.sums.interface import Channel
from paft.collectives.transport import cuda
from paft.compat.collectives import Collective

_AFTER_THE_PASS = 1 << 30


class OrderedAttempt(Attempt):
    def __init__(
        self,
        channel: Channel,
        local: LocalSum,
        buckets: Sequence[Bucket],
        order: Sequence[int],
        turns: Sequence[int],
    ) -> None:
        """``turns`` are those of the group's last step. In its first, no bucket leaves early."""
        super().__init__(channel, local, buckets, order)
        self._last_turn = _AFTER_THE_PASS
        self._due = [turn or _AFTER_THE_PASS for turn in turns or [0] * len(buckets)]
        self._next = 1  # the number of the replica's next collective

    def on_collective(self, collective: Collective) -> None:
        """The replica is about to launch it. Those of other threads come at no fixed place."""
        if not collective.in_backward or cuda.is_capturing(self.group.device):
            return
        with self._lock:
            try:
                for number in self.order[len(self._sent) :] if self._running else ():
                    if self._due[number] > self._next:
                        break
                    self._send_as_it_is(number)
            except Exception:  # raising would corrupt FSDP2's state, and sending later the order
                self.group.abort()
            self._next += 1

    def _send_as_it_is(self, number: int) -> None:
        if not self._is_staged(number):
            self._buckets[number].provide(max(len(self._chains), 1))
            self._turns[number] = _AFTER_THE_PASS
            self._changed.add(number)
            self._dirty.add(number)
        self._send(number)

    def _on_complete(self, number: int) -> None:
        self._turns.setdefault(number, self._next if self._is_staged(number) else _AFTER_THE_PASS)
