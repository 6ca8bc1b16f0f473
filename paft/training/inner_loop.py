"""One step's batches on one rank: its share, its retries and its commit."""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import replace

from paft.collectives.reduce.reduction import Reduced, ReduceGroup
from paft.collectives.transport import cuda
from paft.protocol.history import State
from paft.protocol.plans import TrainPlan
from paft.protocol.rank import Result, Voted
from paft.protocol.votes import TrainVote
from paft.training import metrics
from paft.training.data.source import forecast
from paft.training.metrics import Sums
from paft.training.state.writes import Pair, Run

if TYPE_CHECKING:
    from paft.training.runtime import Runtime

NAMED_SAMPLES = 1024  # of a microbatch, in every heartbeat and in the record of a death


class Batch(NamedTuple):
    value: Any  # which may be None
    counts: bool  # towards the step's gradient and metrics


class InnerLoop:
    def __init__(self, runtime: "Runtime") -> None:
        self._runtime, self._features, setup = runtime, runtime.features, runtime.setup
        self._source, self._state, self._ranks = setup.source, setup.state, setup.ranks
        self.rank, self.work = runtime.rank, setup.work
        self.plan = self._planned()  # the one under which the step is computed
        self.number, self._cursor = self.plan.step, self.plan.state.start
        self.committed = False
        self._sums: Callable[[], Sums] = dict  # of the recorded values, from the commit on
        self.notes: dict[str, bytes] = {}  # by name, for every member to hear with the sum
        self.position = 0  # of the batch that is running
        self.seconds = 0.0  # that the batches which are done have taken
        self._versions = self._state.parameters, self._state.versions()
        self._reduced: Reduced | None = None
        self._disputed: Pair | None = None
        self._overlaps = True
        self._epochs: tuple[int, int] | None = None  # the source forgets earlier ones
        self._batches: Generator[Batch] | None = None
        self.work.outside.begin_step()

    @property
    def begun(self) -> bool:
        return self._batches is not None

    @cached_property
    def metrics(self) -> dict[str, float]:
        """Ask once the step is committed."""
        return metrics.means(self._sums())

    @property
    def decided(self) -> bool:
        """The coordinator has committed it, though some trial batches may yet be run."""
        return self.rank.plan.commits(self.plan) or self.committed

    @property
    def size(self) -> int:
        return self._source.size(self.plan.computed)

    @property
    def microbatches(self) -> list[int]:
        return list(map(self._cursor.microbatch, range(self.plan.count)))

    @property
    def epochs(self) -> tuple[int, int]:
        """Of this step, and of the next."""
        epoch_at = self._source.epoch
        return self._epochs or (epoch_at(self._cursor), epoch_at(self._next.start))

    def begin(self) -> None:
        self._batches = self._run()

    def next_batch(self) -> Batch | None:
        """End the batch before, and begin another. None once the step is committed."""
        assert self._batches
        return next(self._batches, None)

    def interrupt(self) -> None:
        """No more batches will be asked for."""
        assert self._batches
        self._batches.close()
        if not self.committed:
            self._runtime.boundary.interrupted(self.plan)

    # For features.

    def replay(
        self, position: int, measure: Callable[[], None], microbatch: int | None = None
    ) -> Iterator[Batch]:
        """Yield a batch that does not count, and call ``measure`` while its gradient is there.

        A rollback may skip the ``microbatch`` that stood at the position before.
        """
        with self.work.replay():  # first, or it would take a lent generator for a write
            yield from self._offer(Batch(self._load(position, microbatch=microbatch), False))
            measure()
        self._runtime.launcher.mark(self.number)

    def expect_replay(self) -> None:
        """No batch may follow one whose gradients go out during its backward pass."""
        self._overlaps = False

    def _run(self) -> Generator[Batch]:
        runtime, work, state, rank = self._runtime, self.work, self._state, self.rank
        state.require_unchanged(*self._versions)
        state.settle(thorough=False)
        state.require_trainable()
        work.outside.set_aside()
        runtime.boundary.begin_batches(self.plan)
        if state.lazy:
            state.wait_for_readers()
            yield from self._try_out((0,))
            state.materialized()
        runtime.boundary.take_digests(self.plan)
        for feature in self._features:
            feature.before_batches(self)
        work.begin_step(self.plan)
        result: Result = None
        while True:
            self.plan = self._planned()
            try:
                with runtime.checking():
                    result = yield from (self._again(result) if self.plan.attempt else self._try())
            finally:
                work.interrupt()
            rank.take(result)
            runtime.speak()
            if isinstance(result, Voted):
                runtime.reached("commit", self.number)
            if runtime.run(rank.outcome()):
                break
        yield from self._commit()

    def _try(self) -> Generator[Batch, None, Result]:
        """Members keep what they have computed, so a second try does only what is new."""
        plan, self._reduced, self._overlaps = self.plan, None, True
        peers = ReduceGroup(self._runtime.coordinator.group, plan.shares, plan.sites.members)
        for feature in self._features:
            yield from feature.before_share(self)
        yield from self._compute(peers)
        for feature in self._features:
            yield from feature.after_share(self)
        self._runtime.reached("reduce", self.number)
        return self._runtime.attempt(lambda: self._vote(peers))

    def _compute(self, peers: ReduceGroup) -> Iterator[Batch]:
        """Yield what is left of the plan's share.

        A newer plan does not cut this short: it reaches the ranks of a replica at different
        moments, and they must all run the same batches.
        """
        plan, work = self.plan, self.work
        if not work.done.issubset(plan.share):
            work.begin_step(plan)
            self.seconds = 0.0
        remaining = [position for position in plan.share if position not in work.done]
        for done, position in enumerate(remaining, 1):
            start = time.perf_counter()
            rest = map(self._cursor.microbatch, remaining[done:])
            later = forecast(self._next.start, plan.count, plan.share)
            batch = Batch(self._load(position, chain(rest, later)), True)
            sends = done == len(remaining) and self._overlaps and not self.rank.superseded
            work.begin_batch(peers if sends else None)
            yield from self._offer(batch)
            work.end_batch(position)
            self.seconds += time.perf_counter() - start
        self._runtime.launcher.mark(self.number)
        self.rank.work()
        start = time.perf_counter()  # until this rank says that it waits, a hang is its own
        if not work.is_alone(plan):
            cuda.wait_for_own_work(self._state.device)
            work.records.entries()
        self.seconds += time.perf_counter() - start

    def _vote(self, peers: ReduceGroup) -> Voted:
        plan, work = self.plan, self.work
        self.notes["data"] = self._source.note(plan)
        room = self._source.most(self.number, self._next.start)
        reading = self._runtime.boundary.reading_weights(plan)
        self.rank.wait()
        self._reduced, sums = work.reduce(peers, plan, self.notes, reading)
        self.rank.work()
        fields = {"room": room, "crossed": self._reduced.crossed}
        for feature in self._features:
            fields |= feature.before_vote(self)
        self._disputed = work.writes.dispute()
        if self._disputed:
            sums = replace(sums, disputed=True)
        self._runtime.reached("vote", self.number)
        pace = self.seconds / max(len(work.done), 1)
        vote = self._runtime.boundary.vote(plan, work.writes.corrupt, pace=pace, **fields)
        return Voted(vote, sums)

    def _again(self, voted: Result) -> Generator[Batch, None, Result]:
        assert isinstance(voted, Voted) and isinstance(voted.vote, TrainVote)
        vote = replace(voted.vote, plan=self.plan.id)
        for feature in self._features:
            vote = yield from feature.vote_again(self, vote)
        return Voted(vote, voted.sums)

    def _commit(self) -> Iterator[Batch]:
        work, sums = self.work, self.rank.sums
        assert self._reduced and sums
        if sums.disputed:
            yield from self._settle_disputes()
        work.commit(self._reduced, sums.weight)
        work.outside.add_back()
        if self._source.room(self._cursor) is not None:  # only data with epochs has an end
            self._epochs = self.epochs
        self._source.commit(self._next.cursor, work.notes("data"))
        self._runtime.boundary.committed()
        records, alone = work.records, work.is_alone(self.plan)
        self._sums = lambda: (metrics.add_up(records.entries()) if alone else sums).metrics
        self.committed, self._reduced = True, None
        for feature in self._features:
            feature.after_commit(self)
        self._runtime.speak()
        work.draws.commit(self.number)
        self._runtime.reached("optimizer", self.number)

    def _settle_disputes(self) -> Iterator[Batch]:
        """Find out how the batches' writes add up. A replica's ranks must run the same batches."""
        writes, pair = self.work.writes, self._disputed
        while pairs := set(filter(None, self._ranks.gather(pair, Pair | None))):
            for each in sorted(pairs):
                for run in writes.experiment(each):
                    yield from self._try_out(run)
            pair = writes.dispute()

    def _try_out(self, run: Run) -> Iterator[Batch]:
        """Yield these batches only to see what they write."""
        with self.work.trial():
            for position in run:
                with self.work.trial_batch():
                    yield Batch(self._load(position), False)
        self._runtime.launcher.mark(self.number)

    def _offer(self, batch: Batch) -> Iterator[Batch]:
        with ExitStack() as stack:
            for feature in self._features:
                stack.enter_context(feature.around_batch(self, batch))
            yield batch

    def _load(
        self, position: int, ahead: Iterator[int] | None = None, microbatch: int | None = None
    ) -> Any:
        self.position = position
        microbatch = self._cursor.microbatch(position) if microbatch is None else microbatch
        samples = self._source.samples(microbatch)[:NAMED_SAMPLES]
        self._runtime.coordinator.check()
        self.rank.work(microbatch, samples)
        self._runtime.launcher.mark(self.number, microbatch, samples)
        value = self._source.load(microbatch, ahead or iter(()))
        self.work.draws.begin_batch(microbatch)
        return value

    @property
    def _next(self) -> State:
        return self.plan.state.after(self.plan.count, self.plan.missing)

    def _planned(self) -> TrainPlan:
        assert isinstance(self.rank.plan, TrainPlan)
        return self.rank.plan
