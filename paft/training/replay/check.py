"""Decides which microbatch a rank computes again, and what a difference means.

paft cannot see every closure, file and generator that a script depends on, but it can see their
effect on a gradient. A restarted process must therefore give the gradient that a peer gives, or
the one that was kept with the state which it restored.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import msgspec
from torch.optim import Optimizer

from paft.collectives.transport.group import GroupError
from paft.protocol.plans import GroupPlan, RestorePlan, TrainPlan
from paft.protocol.rules.replays import AFTER_ROLLBACK
from paft.protocol.votes import Found
from paft.training.errors import RefusedError, RolledBackError, UnrepeatableError, WrongUpdateError
from paft.training.features.points import Feature
from paft.training.inner_loop import Batch, InnerLoop
from paft.training.maps import Trace
from paft.training.replay import settings, summary
from paft.training.replay.settings import Settings
from paft.training.replay.summary import Summary, Unread
from paft.training.replay.updates import Updates, sample
from paft.training.setup import Setup
from paft.training.state.attributes import spell

NOISE_MARGIN = 30  # over the measured noise, for a difference to count
_CAUSES = (
    "The usual causes are an edited configuration or data file; a counter, schedule, generator or "
    "second model that changes during training and is not in `state`; and a faulty device"
)
_UPDATE_CAUSES = (
    "The usual cause is a counter, a list of past norms or a copy of the weights that the update "
    "depends on, and that is not in `state`"
)
_OTHER_RESULTS = (
    "job.map gives other results than it gave from this state before, as an outside engine does. "
    "So no replay can check this recovery, and the run's bits are not those of an undisturbed one"
)
_RESUMED = (
    "after the resume, {}. If you have changed the script or the hardware, that is to be "
    "expected. {}"
)


class _Result(msgspec.Struct, frozen=True):
    """What one rank found in a microbatch."""

    gradient: Summary
    settings: Settings


class Reference(msgspec.Struct, frozen=True):
    """Kept with a state: what a microbatch of the next step gave. It is stored as JSON."""

    serial: int  # of the branch on which it was computed
    position: int
    microbatch: int
    layout: str  # all else that decides what a microbatch is
    ranks: dict[int, _Result]  # a snapshot has its own rank's, and a checkpoint has all
    maps: dict[str, Trace] = {}


class _Note(msgspec.Struct, frozen=True, array_like=True):
    witness: int  # the member that this one must agree with
    result: _Result
    noise: float


class ReplayCheck(Feature):
    """All ranks of a replica run the same batches, so they decide alike what to replay."""

    def __init__(self, setup: Setup) -> None:
        self._state, self._source, self._job = setup.state, setup.source, setup.settings
        self._ranks, self._maps = setup.ranks, setup.maps
        self._updates, self._has_memory = Updates(setup), setup.env.snapshot_dir is not None
        self._noise = 0.0  # the relative difference between two computations in one process
        self._heard_noise = 0.0
        self._trained = False
        self._stored: Reference | None = None  # that the first step here is to be compared with
        self._strict = False  # a difference from that stops the job
        self._may_rescue = False  # its update is compared, in a job with no checkpoint_dir
        self._rounding = self._scale = 0.0  # of that comparison, for the update that follows it
        self._kept: dict[int, Mapping[str, Any]] = {}  # the newest reference, by its state's step
        self._gradients: dict[int, Unread | Summary] = {}  # by microbatch, from the step's state
        self._settings: Settings = {}
        self._repeats = self._repeated = self._has_reference = False
        setup.state.carried["replay"] = self

    def state_dict(self) -> dict[str, Any]:
        return {"noise": self._noise} if self._noise else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._noise = state["noise"]

    def after_restore(self, plan: RestorePlan, found: Found, meta: Mapping[str, Any]) -> Found:
        self._stored = self._updates.expected = self._maps.expected = None
        self._kept = {found.step: meta["replay"]} if meta.get("replay") else {}
        # A process that has trained goes back only when its script asks, and keeps its variables
        # on purpose.
        if not self._trained:
            self._expect(plan, found)
        return found

    def after_heal(self) -> None:
        self._stored = self._updates.expected = self._maps.expected = None

    def kept_with(self, plan: GroupPlan) -> Mapping[str, Any]:
        return {"replay": kept} if (kept := self._kept.get(plan.state.step)) else {}

    def _expect(self, plan: RestorePlan, found: Found) -> None:
        stored = msgspec.convert(self._kept.get(found.step), Reference | None, str_keys=True)
        where = stored and (stored.position, stored.microbatch)
        # One host's snapshots of two ranks may come from two replicas, with other microbatches.
        agreed = len(set(self._ranks.gather(where, tuple[int, int] | None))) == 1
        if not (agreed and stored and stored.layout == self._layout):
            return
        # The slot that an audit accused may have computed it. Audits check such a rollback.
        last = plan.rollbacks[-1] if plan.rollbacks else None
        if not (self._job.exact and last and last.skip is None and stored.serial < last.serial):
            self._stored, self._strict = stored, plan.rollback and stored.serial >= plan.launched
        if self._job.exact and self._on_any_rank("yes" if self._stored and self._strict else ""):
            self._maps.expected = stored.maps
        # An asked rollback may lead to other data.
        asked = (each.serial for each in (*plan.rollbacks, *found.rollbacks))
        if found.branch and max(asked, default=0) <= stored.serial:
            self._may_rescue = self._strict and not self._job.checkpoint_every
            place = plan.sites.folder, found.branch.name, found.step + 1
            self._updates.expect(*place, stored=found.source == "storage")

    # One step.

    def before_batches(self, loop: InnerLoop) -> None:
        self._gradients, self._settings = {}, {}
        self._repeated = self._has_reference = False

    def before_share(self, loop: InnerLoop) -> Iterator[Batch]:
        """Compute what is to be compared with a stored gradient, or with a peer's."""
        plan = loop.plan
        if stored := self._stored:
            self._stored = None
            yield from self._compare_with_stored(loop, stored)
        if plan.replay and plan.size > 1:
            position = plan.replay[1]
            if plan.share[:1] != (position,) or loop.work.done:  # or else it is measured anyway
                yield from self._require(loop, position)
        self._repeats = self._must_repeat(plan)
        if self._repeats:
            loop.expect_replay()

    @contextmanager
    def around_batch(self, loop: InnerLoop, batch: Batch) -> Iterator[None]:
        yield
        plan = loop.plan
        is_needed = plan.keep or self._repeats or (plan.replay and plan.size > 1)
        if is_needed and batch.counts and not loop.work.done:
            self._measure(loop, plan.state.start.microbatch(loop.position))

    def after_share(self, loop: InnerLoop) -> Iterator[Batch]:
        plan, microbatch_at = loop.plan, loop.plan.state.start.microbatch
        witness, position = plan.replay or (0, 0)
        if self._repeats and microbatch_at(position) in self._gradients:
            yield from self._repeat(loop, position, microbatch_at(position))
        if plan.keep and not self._has_reference:
            first = next(iter(plan.share), 0)
            yield from self._require(loop, first)  # a short step may have given it no batch
            self._kept = {plan.state.step: self._reference(plan, first, microbatch_at(first))}
            self._has_reference = True
        loop.notes["replay"] = b""
        if plan.replay and microbatch_at(position) in self._gradients:
            note = _Note(witness, self._result(microbatch_at(position)), self._heard_noise)
            loop.notes["replay"] = msgspec.msgpack.encode(note)

    def _require(self, loop: InnerLoop, position: int) -> Iterator[Batch]:
        if (microbatch := loop.plan.state.start.microbatch(position)) not in self._gradients:
            yield from self._replay(loop, position, microbatch)

    def _replay(self, loop: InnerLoop, position: int, microbatch: int) -> Iterator[Batch]:
        return loop.replay(position, lambda: self._measure(loop, microbatch), microbatch)

    def _measure(self, loop: InnerLoop, microbatch: int) -> None:
        """Of the batch that has just run."""
        counts = loop.work.has_weight
        gradients = [p.grad if counts else None for p in self._state.parameters]
        self._gradients[microbatch] = Unread(gradients, exact=self._job.exact)
        self._settings = self._settings or settings.of_optimizers(self._state.inventory.optimizers)
        if self._updates.expected:
            self._scale = float(sample(each for each in gradients if each is not None).norm())

    def _compare_with_stored(self, loop: InnerLoop, stored: Reference) -> Iterator[Batch]:
        """Before any batch that counts, which could use up the effect of what was not restored."""
        if self._maps.traces and stored.microbatch not in loop.microbatches:
            return  # the data is skipped, so the maps have not made what that microbatch needs
        if text := self._on_any_rank(_OTHER_RESULTS if self._maps.explain(stored.maps) else ""):
            self._updates.expected = None
            self._state.warn(text)
            return
        yield from self._replay(loop, stored.position, stored.microbatch)
        if self._on_any_rank(self._differs_from(stored)):
            yield from self._repeat(loop, stored.position, stored.microbatch)
        self._repeated, own = True, self._summary(stored.microbatch)
        if not self._job.exact:
            before = stored.ranks.get(self._ranks.rank)
            self._rounding = summary.rounding(before.gradient if before else own, own)
        if not (what := self._on_any_rank(self._differs_from(stored))):
            return
        text = f"microbatch {stored.microbatch} does not give what it gave before: {what}"
        if self._strict:
            raise RolledBackError(f"{AFTER_ROLLBACK}, {text}. {_CAUSES}")
        self._updates.expected = None
        self._state.warn(_RESUMED.format(text, _CAUSES))

    def _must_repeat(self, plan: TrainPlan) -> bool:
        """Whether this member shows, in a launch's first step, how well it repeats itself."""
        if self._repeated or not (plan.opening and plan.replay and plan.replay[0] == plan.index):
            return False
        if self._job.exact:
            return not self._job.audit_every  # an audit repeats it, and can blame a slot
        # The noise is of use only to a job that will compare gradients.
        return bool(plan.size > 1 or self._job.checkpoint_every or self._has_memory)

    def _repeat(self, loop: InnerLoop, position: int, microbatch: int) -> Iterator[Batch]:
        first, self._repeated = self._summary(microbatch), True
        yield from self._replay(loop, position, microbatch)
        size, parameter = summary.difference(first, self._summary(microbatch))
        self._gradients[microbatch] = first
        if not self._job.exact:
            self._heard_noise = max(self._heard_noise, min(size, 1.0))
        elif name := self._on_any_rank(self._name(parameter) if size else ""):
            raise UnrepeatableError(
                f"exact=True cannot hold: microbatch {microbatch} gave two different gradients of "
                f"{name} in one process. The usual causes are a kernel that is not deterministic, "
                "random numbers from the clock or from a generator that is not in `state`, a "
                "variable or an iterator that each batch advances, and a faulty device. Mend "
                "that, or leave exact=True out"
            )

    def _reference(self, plan: TrainPlan, position: int, microbatch: int) -> dict[str, Any]:
        """To keep with the state that this step began from. All ranks call it together."""
        own = self._result(microbatch)
        ranks = {self._ranks.rank: own}
        if plan.keep == "storage":
            ranks = dict(enumerate(self._ranks.gather(own, _Result)))
        where = plan.state.branch.serial, position, microbatch
        kept = Reference(*where, self._layout, ranks, self._maps.traces)
        return dict(msgspec.to_builtins(kept, str_keys=True))

    def before_vote(self, loop: InnerLoop) -> Mapping[str, Any]:
        """Every member judges all, so that none votes for a sum with a refused gradient in it,
        whoever the coordinator has heard from."""
        plan, notes = loop.plan, loop.work.notes("replay")
        heard = {at: msgspec.msgpack.decode(n, type=_Note) for at, n in enumerate(notes) if n}
        self._heard_noise = max([self._heard_noise, *(note.noise for note in heard.values())])
        differences = {
            member: self._differs(heard[note.witness].result, note.result)
            for member, note in heard.items()
        }
        if what := differences.get(plan.index):
            assert plan.replay
            microbatch = plan.state.start.microbatch(plan.replay[1])
            raise RefusedError(
                f"microbatch {microbatch} does not give what it gives on a peer: {what}. {_CAUSES}"
            )
        if any(differences.values()):
            raise GroupError("a peer's replayed gradient differs")
        if plan.replay:
            loop.rank.checked()
        return {}

    def after_commit(self, loop: InnerLoop) -> None:
        self._trained = True
        self._updates.begin(loop.plan, kept=self._has_reference)
        if self._heard_noise > self._noise:
            self._noise = self._heard_noise
            if self._noise * NOISE_MARGIN >= 1:
                self._state.warn(
                    f"one microbatch gave gradients that differ by {self._noise:.0%} in one "
                    "process, so a replay cannot tell whether a restarted replica lacks some "
                    "state. The script may draw from a generator that is not in `state`"
                )

    def before_update(self, optimizer: Optimizer) -> None:
        self._updates.note(optimizer)

    def after_step(self, loop: InnerLoop) -> None:
        what = self._updates.end(self._slack, self._rounding, self._scale)
        if self._may_rescue:  # which takes all ranks, though only one may see a difference
            what, self._may_rescue = self._on_any_rank(what), False
        if what:
            text = f"step {loop.number} does not end as it did before: {what}"
            if self._strict:
                raise WrongUpdateError(f"{AFTER_ROLLBACK}, {text}. {_UPDATE_CAUSES}")
            self._state.warn(_RESUMED.format(text, _UPDATE_CAUSES))

    def close(self) -> None:
        self._updates.close()

    @property
    def _layout(self) -> str:
        source, job = self._source, self._job
        ranks = self._ranks.size, source.coordinates.data_ranks
        return repr((source.unit, job.microbatches, *ranks, job.exact))

    @property
    def _slack(self) -> float:
        """For a rate, which may follow from the losses."""
        return 0.0 if self._job.exact else max(summary.SAME_KERNELS, self._noisy)

    @property
    def _noisy(self) -> float:
        return NOISE_MARGIN * max(self._noise, self._heard_noise)

    def _summary(self, microbatch: int) -> Summary:
        if isinstance(found := self._gradients[microbatch], Unread):
            found = self._gradients[microbatch] = found.read(self._state.device)
        return found

    def _result(self, microbatch: int) -> _Result:
        return _Result(self._summary(microbatch), self._settings)

    def _differs_from(self, stored: Reference) -> str:
        own = self._result(stored.microbatch)
        return self._differs(stored.ranks.get(self._ranks.rank, own), own)

    def _differs(self, right: _Result, other: _Result) -> str:
        size, parameter = summary.difference(right.gradient, other.gradient)
        if size > max(summary.rounding(right.gradient, other.gradient), self._noisy):
            by = f" most, and the whole by {size:.2g} of its norm" if size < math.inf else ""
            return f"the gradient of {self._name(parameter)} differs{by}"
        return settings.difference(right.settings, other.settings, self._slack)

    def _on_any_rank(self, text: str) -> str:
        return next(filter(None, self._ranks.gather(text, str)), "")

    def _name(self, place: int) -> str:
        key = self._state.inventory.keys.get(self._state.parameters[place])
        return spell(key) if key else f"parameter {place}"
