"""Rollbacks that the script, an operator or an audit asks for.

A request brings the job to a check, in which the members list the states that are kept. Then it
is decided, the members restore, and the new branch is stored before it takes a step. Until
then the coordinator's record has it, and for a new launch the members note in storage what is owed.
"""

from collections.abc import Iterable, Sequence

from paft.protocol import signals
from paft.protocol.coordinator.rounds import Round
from paft.protocol.coordinator.state import CoordinatorState, Send
from paft.protocol.history import Request, Rollback, State
from paft.protocol.messages import Recorded, Status
from paft.protocol.rules.cadence import CHECKED_STEPS
from paft.protocol.rules.shares import Shares
from paft.protocol.settings import JobSettings
from paft.protocol.votes import CheckVote

MOST_REPEATS = 2
_LISTED = 20  # steps, in an error


def from_operator(state: CoordinatorState, signal: signals.RollBack) -> None:
    if state.over:
        state.emit(signals.RollBackAnswer(signal.request, error="the job has ended"))
    else:
        state.ask(Request("operator", signal.request, signal.step, signal.skip))


def from_script(state: CoordinatorState, round_: Round, status: Status) -> None:
    """A member repeats its request until it restores."""
    if not (request := status.request):
        return
    failed = state.ending and state.ending.outcome == "failed"
    current = round_.state and request.name == round_.state.branch.name
    known = state.requests
    if current and not failed:
        state.ask(request)
    if state.requests != known:  # an event also has the record stored before the answer is sent
        state.note(f"replica {status.replica} asks to go back to step {request.step}")
    state.emit(Send(status.life, Recorded(state.epoch, request.name)))


def owed(
    settings: JobSettings, requests: Iterable[Request], reached: State | None
) -> tuple[Rollback, ...]:
    """What they will come to. An operator is answered only once the new branch is stored."""
    if not reached:
        return ()
    serial, found = reached.branch.serial + 1, []
    for request in (request for request in requests if not request.decided):
        if request.by == "audit":
            found.append(Rollback(serial, request.step, None))
        elif request.by == "script" and (settings.may_skip or not request.skip):
            skip = request.microbatches or request.skip * settings.microbatches
            found.append(Rollback(serial, on_the_grid(settings, request.step), skip))
    return tuple(found)


def decide(state: CoordinatorState, check: Round, now: float) -> bool:
    """On the first request. True if the job goes back, and else it goes on from the check."""
    request, settings, reached = state.requests[0], state.settings, check.state
    assert settings and reached
    votes = check.votes_of(CheckVote)
    lists = ([votes[life].kept for life in own] for own in state.groups.split(votes))
    kept = sorted(set.intersection(*(_kept(settings, each) for each in lists)))
    can_restart = any(vote.can_restart for vote in votes.values())
    step, skip = request.step, None
    if request.by == "audit":
        audited = (each.step for each in state.rollbacks if each.skip is None)
        if error := out_of_reach(settings, step, kept, reached.step, audited):
            state.answer(error)
            state.end(reached.step, "failed", error)
            return False
    else:
        step = on_the_grid(settings, min(step, reached.step) if request.by == "operator" else step)
        size = votes[min(votes)].room if settings.ramps else settings.microbatches
        skip = request.microbatches or request.skip * (size or 0)
        if error := _refusal(state, request, step, skip, kept, can_restart):
            state.answer(error)
            if request.by == "script":
                state.end(reached.step, "failed", f"job.roll_back(): {error}")
            return False
    state.decide(Rollback(reached.branch.serial + 1, step, skip))
    preempted = state.ending and state.ending.outcome == "preempted"
    left = any(state.peers[life].status.left for life in check.shares)
    # A script keeps its own variables if it can. Nobody is started again after a preemption.
    if (request.by == "script" or preempted) and kept and kept[0] <= step and not left:
        members: Shares = dict.fromkeys(check.shares, ())
        state.open(Round(check.number + 1, "restore", None, now, members, rollback=True))
    else:
        state.dismiss_all(now)
    return True


def out_of_reach(
    settings: JobSettings, step: int, kept: Sequence[int], reached: int, audited: Iterable[int]
) -> str:
    """Why an audit cannot take the job back to that step, after others to the ``audited`` ones.

    Starting anew is the next rung of the ladder only if that has been kept from the start. Its
    lowest rung is then at most two thirds of the furthest step that the job has reached.
    """
    furthest = max([reached, *(each + CHECKED_STEPS for each in audited)])
    if not kept or kept[0] <= step or 3 * kept[0] <= 2 * furthest or settings.forked:
        return ""
    if not settings.checkpoint_every or reached < 4 * settings.checkpoint_every:
        return ""
    return (
        f"an audit found wrong gradients, which may have spoiled any step after {step}, and "
        f"nothing before step {kept[0]} is kept. Give the job another checkpoint_dir: alone to "
        "start anew, or with resume_from= this one to accept these steps"
    )


def _kept(settings: JobSettings, lists: list[tuple[int, ...]]) -> set[int]:
    """Others may have looked at storage before its writer pruned it."""
    oldest = max((each[0] for each in lists if each and settings.checkpoint_every), default=0)
    return {step for each in lists for step in each if step >= oldest}


def on_the_grid(settings: JobSettings, step: int) -> int:
    """The last state that was due to be kept. Which ones really are depends on faults and time."""
    periods = filter(None, (settings.checkpoint_every, settings.snapshot_every))
    return max((step - step % every for every in periods), default=step)


def _refusal(
    state: CoordinatorState,
    request: Request,
    step: int,
    skip: int,
    kept: list[int],
    can_restart: bool,
) -> str:
    assert state.settings
    if request.skip and not state.settings.may_skip:
        return "a trainer counts on the batches of an epoch, so none can be skipped"
    if not can_restart and not (kept and kept[0] <= step):
        steps = ", ".join(map(str, kept[:_LISTED])) + (", ..." if len(kept) > _LISTED else "")
        known = f"the kept steps are {steps}" if kept else "nothing is kept yet"
        return f"no state at or before step {request.step} is kept; {known}"
    if sum((each.step, each.skip) == (step, skip) for each in state.rollbacks) >= MOST_REPEATS:
        return (
            f"the job has gone back to step {step} with skip={request.skip} {MOST_REPEATS} times, "
            "and would only repeat the same steps; skip more, or go further back"
        )
    return ""
