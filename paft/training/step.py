"""One step of the loop: its batches, its retries and its commit."""

import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, SupportsFloat

import msgspec

from paft.collectives.reduce.reduction import Reduced, ReduceGroup
from paft.protocol.messages import Plan
from paft.training import tally
from paft.training.accumulation import Accumulation
from paft.training.connection.coordinator import Turn
from paft.training.data import seeding
from paft.training.data.source import Feed
from paft.training.errors import JobError
from paft.training.participant import Participant
from paft.training.state.train_state import TrainState
from paft.training.state.writes import Pair, Run


class Step:
    """Iterate over it for this replica's batches. When that loop ends, the step is committed."""

    def __init__(
        self,
        turn: Turn,
        participant: Participant,
        work: Accumulation,
        feed: Feed,
        state: TrainState,
    ) -> None:
        assert turn.plan.state
        self._number = turn.plan.state.step + 1
        self._turn, self._participant, self._work = turn, participant, work
        self._feed, self._state = feed, state
        self._computed = turn.plan.count - len(turn.plan.missing)
        self._metrics: dict[str, float] | None = None
        self._versions = state.parameters, state.versions()
        self._disputed: Pair | None = None
        self._begun = False
        self._seconds = 0.0

    @property
    def number(self) -> int:
        """From 1."""
        return self._number

    @property
    def size(self) -> int:
        """The samples in the step over the whole job; microbatches, if ``data`` is an integer.

        It varies only with ``on_failure="shrink"``, and is final once the step is committed.
        """
        return self._computed * self._feed.unit

    @property
    def metrics(self) -> dict[str, float]:
        """The mean of each recorded value over the whole job."""
        if self._metrics is None:
            raise JobError("step.metrics is known only once the inner loop has ended")
        return self._metrics

    def record(self, **values: SupportsFloat) -> None:
        """Record numbers or one-element tensors for the current batch."""
        self._require_batch("record")
        for name, value in values.items():
            self._work.notes.record(name, value)

    def weight(self, weight: SupportsFloat, /) -> None:
        """Weight the current batch in the gradient and the metrics. Call it before backward."""
        self._require_batch("weight")
        if not 0 <= (value := float(weight)) < math.inf:
            raise ValueError(f"step.weight() takes a finite number from 0 up, not {value}")
        self._work.weigh(value)

    def __iter__(self) -> Iterator[Any]:
        if self._begun:
            raise JobError(f"the batches of step {self.number} can be iterated over only once")
        self._begun = True
        return self._run()

    @property
    def _committed(self) -> bool:
        return self._metrics is not None

    def _require_batch(self, method: str) -> None:
        if self._committed or not self._work.entry:
            raise JobError(f"call step.{method}() inside the inner loop, `for batch in step:`")

    def _run(self) -> Iterator[Any]:
        participant, work, state = self._participant, self._work, self._state
        state.require_unchanged(*self._versions)
        state.settle(thorough=False)
        state.require_trainable()
        participant.begin_batches(self._turn.plan)
        if state.lazy:
            state.secure()
            yield from self._rehearse(self._turn.plan, (0,))
            state.materialized()
        participant.take_digests(self._turn.plan)
        work.survey |= participant.restored
        work.begin_step(self._turn.plan.count)
        while True:
            plan = self._turn.plan
            round_ = ReduceGroup(self._turn.group, plan.shares)
            try:
                yield from self._compute(round_)
            finally:
                work.interrupt()
            reduced = self._reduce_and_vote(round_)
            self._turn = participant.membership.next_turn()
            if self._turn.plan.number == plan.number + 1:
                break
            if self._turn.plan.kind != "train":
                work.rewind()
                participant.abandon_step(self._turn)
            participant.retry(self._turn)
        assert reduced and self._turn.tally
        if self._turn.tally.disputed:
            yield from self._settle_disputes(plan)
        work.commit(reduced, self._turn.tally.weight)
        participant.commit(self._turn.plan)
        self._computed = plan.count - len(plan.missing)
        self._metrics = tally.means(self._turn.tally)
        seeding.seed_all(seeding.derive(self._feed.seed, "commit", self.number))
        participant.channel.failpoint(self.number, "optimizer")

    def _compute(self, round_: ReduceGroup) -> Iterator[Any]:
        """Yield what is left of the plan's share.

        A newer plan does not cut this short: it reaches the ranks of a replica at different
        moments, and they must all run the same batches.
        """
        plan, work, feed = self._turn.plan, self._work, self._feed
        membership, channel = self._participant.membership, self._participant.channel
        if not work.done.issubset(plan.share):
            work.begin_step(plan.count)
            self._seconds = 0.0
        remaining = [position for position in plan.share if position not in work.done]
        for done, position in enumerate(remaining):
            start = time.perf_counter()
            batch = self._load(plan, position, partial(feed.load, plan, remaining[done:]))
            last = position == remaining[-1] and not membership.superseded
            work.begin_batch(round_ if last else None)
            with channel.batch_failpoints(self.number):
                yield batch
            work.end_batch(position)
            self._seconds += time.perf_counter() - start
        channel.mark(self.number)
        membership.work()

    def _load(self, plan: Plan, position: int, load: Callable[[], Any]) -> Any:
        assert plan.state
        feed, microbatch = self._feed, plan.state.cursor.microbatch(position)
        samples = feed.samples(microbatch)
        self._participant.membership.work(microbatch, samples)
        self._participant.channel.mark(self.number, microbatch, samples)
        batch = load()
        where = feed.coordinates.data_rank, feed.coordinates.stage
        seeding.seed_all(seeding.derive(feed.seed, "microbatch", microbatch, *where))
        return batch

    def _rehearse(self, plan: Plan, run: Run) -> Iterator[Any]:
        assert plan.state
        with self._work.rehearsal():
            for position in run:
                load = partial(self._feed.load_apart, plan.state.cursor.microbatch(position))
                batch = self._load(plan, position, load)
                with self._work.rehearsed_batch():
                    yield batch
        self._participant.channel.mark(self.number)

    def _settle_disputes(self, plan: Plan) -> Iterator[Any]:
        """Find out how the batches' writes add up. A replica's ranks must run the same batches."""
        writes, pair = self._work.writes, self._disputed
        while pairs := set(filter(None, self._participant.ranks.gather(pair, Pair | None))):
            for each in sorted(pairs):
                for run in writes.experiment(each):
                    yield from self._rehearse(plan, run)
            pair = writes.dispute()

    def _reduce_and_vote(self, round_: ReduceGroup) -> Reduced | None:
        participant, plan, work = self._participant, self._turn.plan, self._work
        participant.channel.failpoint(self.number, "reduce")
        with participant.group_errors(plan):
            participant.membership.wait()
            reduced, sums = work.reduce(round_, plan.first, leads=plan.leads)
            participant.membership.work()
            if pair := work.writes.dispute():
                sums = msgspec.structs.replace(sums, disputed=True)
            self._disputed = pair
            participant.channel.failpoint(self.number, "vote")
            pace = self._seconds / len(work.done)
            participant.vote(self._turn, sums, work.writes.corrupt, pace=pace)
            participant.channel.failpoint(self.number, "commit")
            return reduced
        return None
