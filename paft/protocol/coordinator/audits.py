"""Holds a step back until its suspect gradients, and a sample of the others, are repeated."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from paft.events import Cause
from paft.protocol.coordinator.rounds import Round
from paft.protocol.coordinator.state import CoordinatorState, Send
from paft.protocol.history import Request, State
from paft.protocol.rules import cadence, gradients
from paft.protocol.settings import JobSettings
from paft.protocol.votes import Gradient, TrainVote

WITNESSES, REPEATS = 3, 4  # once two computations have differed
SAMPLE_SHARE = 0.005  # of all microbatches, if that is more than one in each audit
UNDECIDED_TRIES = 3  # a restart may bring a third witness, or end the fault
_REMEMBERED = 4096  # digests


class _Trial(NamedTuple):
    """A rollback went far enough if the replay comes to the same state at this step."""

    step: int
    digest: int


class Audits:
    def __init__(self, state: CoordinatorState) -> None:
        self._state, self._range = state, gradients.Range()
        self._tolerance: float | None = None
        self._clean: dict[int, int] = {}  # by replica: the state at its last clean audit
        self._harmless: set[int] = set()  # accused replicas that have had no part in a step since
        self._digests: dict[int, int] = {}  # of the states that audits began from
        self._trial: _Trial | None = None
        self._undecided = 0  # verdicts in a row
        # By replica: the step at which it was caught alone, until it passes that.
        self._stumbled: dict[int, int] = {}
        self._quiet_until = 0  # the step before which no other unusual gradient is explained
        # These wait until storage knows of the rollback.
        self._sentences: dict[int, Cause] = {}  # by life
        self._remark = ""

    def is_due(self, start: State, *, last: bool, joiners: bool) -> bool:
        every, tried = self._settings.audit_every, self._trial and self._trial.step == start.step
        odd = last or joiners or tried or not start.is_new
        return bool(every and (odd or cadence.is_due(start.step, every)))

    def pass_(self, round_: Round, now: float) -> bool:
        """Whether the step may commit. If not, its members vote again, or it has found a fault."""
        if not (round_.cleared or self._examine(round_, now)):
            return False
        votes = round_.votes_of(TrainVote)
        self._range.record([gradient for vote in votes.values() for gradient in vote.gradients])
        self._stumbled = {who: step for who, step in self._stumbled.items() if step > round_.step}
        self._harmless -= set(self._state.replicas(votes).values())
        if round_.audit:
            self._passed(round_)
        return True

    @property
    def _settings(self) -> JobSettings:
        assert self._state.settings
        return self._state.settings

    def _examine(self, round_: Round, now: float) -> bool:
        """Judge the gradients. Several members hear that they are cleared before any applies them.

        A new coordinator cannot judge those of an absent member. If that one could have heard a
        commit which the others know nothing of, they would take the step again.
        """
        votes, state = round_.votes_of(TrainVote), self._state
        state.note(self._remark)
        self._remark = ""
        if sentenced := [life for life in self._sentences if life in state.peers]:
            for life in sentenced:
                state.dismiss(life, self._sentences.pop(life), now)
            return False
        is_usual = self._range.test([vote.gradients for vote in votes.values()])
        wanted: dict[int, list[int]] = {}  # positions, by life
        for group in state.groups.split(round_.shares):
            for at, original in self._suspects(round_, group, is_usual):
                results = _results(votes, group[at:] + group[:at], original)
                if owed := self._owed(results, is_usual):
                    for life in owed:
                        wanted.setdefault(life, []).append(original.position)
                elif not self._acquits(round_, results, is_usual):
                    # The next plans have the rollback noted in storage, before anyone hears of it.
                    round_.void(now)
                    return False
        if not wanted and len(votes) == 1:
            return True
        round_.replay(wanted, cleared=not wanted)
        state.emit(*(Send(life, plan) for life, plan in round_.plans.items()))
        return False

    def _suspects(
        self, round_: Round, group: list[int], is_usual: Callable[[Gradient], bool]
    ) -> Iterator[tuple[int, Gradient]]:
        """With the place of its member in the sync group."""
        votes = round_.votes_of(TrainVote)
        shares = [votes[life].gradients for life in group]
        odd = [(at, g) for at, share in enumerate(shares) for g in share if not is_usual(g)]
        # One that is really not finite decides the sum, whatever the others are.
        odd = [each for each in odd if not gradients.is_finite(each[1])][:1] or odd
        yield from odd
        taken = {gradient.position for _, gradient in odd}
        for at, share in enumerate(shares if round_.audit else ()):
            count = max(1, int(len(share) * self._settings.audit_every * SAMPLE_SHARE))
            turn = round_.step // self._settings.audit_every % max(len(share), 1)
            sample = (share[turn:] + share[:turn])[:count]
            yield from ((at, each) for each in sample if each.position not in taken)

    def _owed(
        self, results: Mapping[int, list[Gradient]], is_usual: Callable[[Gradient], bool]
    ) -> list[int]:
        """Who is to compute it once more, for each time."""
        first, *others = (gradient for own in results.values() for gradient in own)
        if not gradients.is_finite(first) and not all(results.values()):
            return [life for life, own in results.items() if not own]
        alone = len(results) == 1
        if not others:  # a slot may well make one error twice
            return list(results)[:2][-1:] * (REPEATS - 1 if alone and not is_usual(first) else 1)
        if all(gradients.agree(first, other, self._tolerance) for other in others):
            return []
        times = REPEATS * (WITNESSES if alone else 1)
        return [life for life, own in results.items() for _ in range(times - len(own))]

    def _acquits(
        self,
        round_: Round,
        results: Mapping[int, list[Gradient]],
        is_usual: Callable[[Gradient], bool],
    ) -> bool:
        state, results = self._state, {life: own for life, own in results.items() if own}
        exact, start = self._settings.exact, round_.state
        verdict = gradients.judge(results, self._tolerance, is_usual, exact=exact)
        assert start
        known, self._tolerance = self._tolerance, verdict.tolerance
        own = next(iter(results.values()))
        what = f"the gradient of microbatch {start.start.microbatch(own[0].position)}"
        where = "" if verdict.rank is None or len(own[0].ranks) == 1 else f" on rank {verdict.rank}"
        if verdict.culprit is not None and len(results) == 1:
            self._undo(results, start)
            text = f"{what} {verdict.text}, when it is repeated"
            self._blame_alone(
                verdict.culprit, Cause("miscomputed", text, verdict.rank), round_.step
            )
        elif verdict.culprit is not None:
            cause = Cause("miscomputed", f"{what} {verdict.text}", verdict.rank, step=round_.step)
            self._sentences, self._undecided = {verdict.culprit: cause}, 0
            self._undo([verdict.culprit], start)
        elif remedy := _too_noisy(verdict.tolerance, exact=exact):
            if self._clean:  # it was repeatable before, so slots may have begun to err
                self._undo(results, start)
            text = f"step {round_.step}: replicas cannot repeat {what}{where}, {remedy}"
            state.end(0, "failed", text)
        elif verdict.text:
            replicas = " and ".join(map(str, state.replicas(results).values()))
            self._undo(results, start)
            self._retry(f"step {round_.step}: between replicas {replicas}, {what} {verdict.text}")
        else:
            if verdict.tolerance is not None and known is None:
                state.note(_not_deterministic(verdict.tolerance, where))
            if len(results) == 1 and not is_usual(own[0]) and round_.step >= self._quiet_until:
                self._quiet_until = round_.step + gradients.RECENT
                state.note(f"step {round_.step}: {what} {_repeats_itself(own)}")
            return True
        return False

    def _blame_alone(self, life: int, cause: Cause, step: int) -> None:
        """No peer has shown that it can be repeated, so this must not use up slot after slot."""
        if (replica := self._state.peers[life].replica) not in self._stumbled:
            self._stumbled[replica], self._sentences = step, {life: replace(cause, step=step)}
            return
        where = "" if cause.rank is None else f" on rank {cause.rank}"
        text = (
            f"step {step}: replica {replica} disagrees with itself again{where}, after a restart: "
            f"{cause.text}. If it has the same slots, one is faulty: give the job --spares, or "
            "other devices. If not, a kernel or the script does not always repeat itself"
        )
        self._state.end(0, "failed", text)

    def _retry(self, what: str) -> None:
        """One of them computes wrongly, and nothing tells which."""
        self._undecided += 1
        if self._undecided < UNDECIDED_TRIES:
            cause = Cause("rollback", f"{what}, and no two agree")
            self._sentences = dict.fromkeys(self._state.members(), cause)
            return
        text = (
            f"{what}, and no two agreed on {UNDECIDED_TRIES} tries. One computes wrongly, and it "
            "takes three to tell which: launch the job with more replicas, or on other devices"
        )
        self._state.end(0, "failed", text)

    def _undo(self, lives: Iterable[int], start: State) -> None:
        """Their earlier gradients may have been wrong too, and an audit may have missed that."""
        replicas = set(self._state.replicas(lives).values()) - self._harmless
        if not replicas or not (start.is_new or start.branch.parent):
            return
        self._harmless |= replicas
        every = self._settings.audit_every
        due = max(start.step - 1, 0) // every * every
        clean = min(start.step, *(self._clean.pop(replica, due) for replica in replicas))
        self._go_back(start, clean, cadence.CHECKED_STEPS)

    def _go_back(self, start: State, clean: int, distance: int) -> None:
        comparable = self._settings.exact and self._tolerance is None and clean in self._digests
        self._trial = _Trial(clean, self._digests[clean]) if comparable else None
        name = f"{start.branch.name} {clean}"
        self._state.ask(Request("audit", name, max(0, clean - distance)))

    def _passed(self, round_: Round) -> None:
        start, state = round_.state, self._state
        assert start
        if state.requests:
            return  # this branch is about to be given up
        self._clean |= dict.fromkeys(state.replicas(round_.votes).values(), start.step)
        groups = state.groups.split(round_.shares)
        self._digests.pop(start.step, None)
        digest = hash(tuple(round_.votes[own[0]].digest or 0 for own in groups))
        self._digests[start.step] = digest
        if len(self._digests) > _REMEMBERED:
            del self._digests[next(iter(self._digests))]
        if (trial := self._trial) and trial.step <= start.step:
            self._trial, began = None, start.branch.parent_step
            if trial != (trial.step, digest) and trial.step == start.step and start.branch.parent:
                self._remark = (
                    f"the replay from step {began} gave another state at step {start.step}, so "
                    "the fault was older than its last clean audit, and the job went further back"
                )
                self._go_back(start, began, 2 * max(start.step - began, cadence.CHECKED_STEPS))


def _results(
    votes: Mapping[int, TrainVote], group: list[int], original: Gradient
) -> dict[int, list[Gradient]]:
    """By witness, of which the first is the one whose share it is.

    All are asked once for a gradient that is not finite, as a single one may be sound.
    """
    owner, *others = group[:WITNESSES] if gradients.is_finite(original) else group
    results = {
        life: [each for each in votes[life].replays if each.position == original.position]
        for life in (owner, *others)
    }
    results[owner].insert(0, original)
    if all(results.values()):
        others.sort(key=lambda life: not gradients.is_finite(results[life][0]))
        return {life: results[life] for life in (owner, *others[: WITNESSES - 1])}
    return results


def _too_noisy(tolerance: float | None, *, exact: bool) -> str:
    if tolerance is None or not (exact or tolerance >= gradients.BLIND):
        return ""
    need, option = ("to the bit", "exact=True") if exact else ("even roughly", "audit_every")
    return (
        f"not {need}, as {option} needs. A kernel is not deterministic, the script has random "
        f"numbers or a counter that paft does not see, or slots are faulty; mend that, or leave "
        f"{option} out"
    )


def _not_deterministic(tolerance: float, where: str) -> str:
    return (
        f"replicas cannot reproduce their own gradients{where}, so the kernels or the script are "
        f"not deterministic; audits compare within a relative tolerance, for now {tolerance:.1e}"
    )


def _repeats_itself(own: list[Gradient]) -> str:
    rank = gradients.stands_out_on(own[0])
    where = "" if rank is None else f", which comes from rank {rank},"
    return (
        f"has the unusual norm {gradients.norm(own[0]):.3g}{where} in all of {len(own)} "
        "computations. So the cause is the data or the model, unless a slot errs every time, "
        "which only a second replica could show"
    )
