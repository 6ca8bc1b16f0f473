"""When a life is over, when its replica starts again, and when the run gives up."""

from typing import Literal

from paft.events import Cause
from paft.fleet.messages import PREEMPTED, RESUMES, Exited, ExitStatus
from paft.fleet.quarantine import Quarantine
from paft.fleet.records import Life, LifeReports
from paft.fleet.state import ClusterState
from paft.protocol import signals
from paft.system.shortage import is_shortage
from paft.timing import (
    ECHO_WAIT,
    EXIT_PATIENCE,
    EXPECTED_FOR,
    FIRST_BACKOFF,
    LONGEST_BACKOFF,
    START_UP_PAUSE,
)

STRIKES = 6  # lives in a row that never contribute, before a replica is given up
DIFFERING_TRIES = 3  # the same for one whose gradient differs, as each try holds the others up
ENDING_TRIES = 3

_STRIKING = ("killed", "error", "frozen", "hang", "corrupt", "fenced")

# A cause means that the life is lost. One that has "left" exited after the job had failed.
Judgement = Cause | signals.Silent | signals.Audible | Literal["finished", "left"] | None


def judge(state: ClusterState, life: Life) -> Judgement:
    """Whether the life has ended, fallen silent or run out of time."""
    known, over, limit = state.reports[life.number], state.record.over, state.settings.start_timeout
    whole = len(known.exits) == len(life.slots)
    if over and 0 in known.exits:  # only rank 0 may take as long as it likes to end
        whole |= state.now - known.exited[0] > limit
    if known.exits and over and over.outcome != "done":
        return "left" if whole else None
    released = bool(over and life.number in over.members) or not known.arrived
    if failures := [exited for exited in known.exits.values() if exited.code or not released]:
        first = min(failures, key=_innocence)
        waited = state.now - known.exited[first.cause.rank or 0]
        return first.cause if _innocence(first) < 2 or waited >= ECHO_WAIT else None
    if whole:
        return "finished"
    if not life.arrived and state.now - known.since > limit:
        rank = min(set(range(len(life.slots))) - known.arrived)
        text = f"it did not reach the step loop in {limit:g} s (--start-timeout)"
        return Cause("hang", text, rank)
    if not (cause := silence(state, known)):
        return None if known.silenced is None else signals.Audible(life.number)
    if not life.contributed or over:
        return cause
    due = known.silenced is None or state.now - known.silenced > 1
    return signals.Silent(life.number, life.replica, life.locate(cause)) if due else None


def _innocence(exited: Exited) -> int:
    """Rank a death for the blame, lowest first: a signal, an error, then a lost connection."""
    if exited.echo or not exited.code:
        return 2
    return 0 if exited.code < 0 else 1


def silence(state: ClusterState, known: LifeReports) -> Cause | None:
    for number, ranks in known.hosts.items():
        if (host := state.hosts[number]).silent:
            text = f"{state.name(number)} is silent"
            return Cause("host", text, ranks[0], unnoticed=state.now - host.heard)
    return next(iter(known.frozen.values()), None)


class Restarts:
    """Starts replicas again. It keeps only timers, which a new coordinator starts afresh."""

    def __init__(self, state: ClusterState, quarantine: Quarantine) -> None:
        self._state, self._quarantine = state, quarantine
        self._not_before: dict[int, float] = {}  # by replica
        self._down_since: dict[int, float] = {}
        self._raised: set[int] = set()  # replicas that failed before the job began
        self._empty_since: float | None = None
        self._halted = False

    @property
    def expected(self) -> int:
        state = self._state
        soon = {r for r, since in self._down_since.items() if state.now - since < EXPECTED_FOR}
        return len({life.replica for life in state.lives.values()} | soon - state.record.closed)

    def blame(self, life: Life, cause: Cause) -> ExitStatus | None:
        """Count the death against its replica, if it was the replica's fault."""
        if cause.kind == "differs":
            self._strike_differing(life, cause)
        elif not cause.injected and cause.kind in _STRIKING:
            if self._state.record.runs_ending(life):
                self._state.amend(failure=cause, ending_tries=self._state.record.ending_tries + 1)
            elif not life.contributed:
                return self._strike(life.replica, cause)
        return None

    def replenish(self) -> ExitStatus | None:
        """Start the replicas that have no life. Returns how the run ends if none can ever run."""
        state = self._state
        if state.record.began:
            self._raised.clear()
        # The same failure may await the others, and then the run ends with no second try.
        held = self._raised if not all(life.arrived for life in state.lives.values()) else ()
        staying = {life.replica for life in state.staying()}
        alive = {life.replica for life in state.lives.values()}
        # One that is to leave is first replaced if the job cannot do without it.
        short = state.settings.least_replicas - len(staying)
        # One that has long had no slots comes last, or it would take those of one that restarts.
        replicas = range(state.settings.layout.replicas)
        for replica in sorted(replicas, key=lambda r: -self._down_since.get(r, state.now)):
            if replica in staying or replica in state.record.closed or replica in held:
                continue
            if replica not in alive:
                self._down_since.setdefault(replica, state.now)
            elif short <= 0:
                continue
            due = state.now >= self._not_before.get(replica, 0)
            if due and not self._quarantine.holds_back(replica) and state.start(replica):
                self._down_since.pop(replica, None)
                short -= 1
        return self._give_up()

    def conclude(self, over: signals.Over, waited: float) -> ExitStatus | None:
        """The loop is over: wait for the scripts to end, and see that a leader's has run."""
        state, lives = self._state, self._state.lives
        if over.outcome == "failed":
            text, _, detail = over.text.partition("\n")
            return ExitStatus(1, text, detail) if not lives or waited > EXIT_PATIENCE else None
        if over.outcome == "preempted":
            text = f"preempted; {over.text or RESUMES}"
            return None if lives else ExitStatus(PREEMPTED, text)
        if state.record.leader_done:
            if not lives:
                return ExitStatus(0)
            names = ", ".join(str(life.replica) for life in lives.values())
            text = f"the leader has finished; ended replicas {names}, which had not"
            return ExitStatus(0, text) if waited > state.settings.start_timeout else None
        if state.record.ending_tries >= ENDING_TRIES:
            return self._failure(f"the script failed {ENDING_TRIES} times after its step loop")
        if over.leader not in lives and all(number in over.members for number in lives):
            alive = {life.replica for life in lives.values()}
            replicas = range(state.settings.layout.replicas)
            if not any(r not in alive and state.start(r) for r in replicas):
                return self._give_up()
        return None

    def _strike(self, replica: int, cause: Cause) -> ExitStatus | None:
        state, began = self._state, self._state.record.began
        strikes = self._count_strike(replica, cause)
        if not began and cause.kind in ("error", "hang"):
            self._raised.add(replica)
            self._not_before[replica] = state.now + START_UP_PAUSE
        if self._raised >= state.record.started:
            return self._failure("the script failed at start-up")
        # A script that has trained here will do so again once the machine has room for it.
        passing = began and is_shortage(cause.text)
        hopeful = passing and (strikes - STRIKES) * LONGEST_BACKOFF < state.settings.start_timeout
        if strikes >= STRIKES and not hopeful:
            self._close(replica, cause)
        elif strikes > 1:
            pause = min(FIRST_BACKOFF * 2 ** min(strikes - 2, STRIKES), LONGEST_BACKOFF)
            self._not_before[replica] = max(self._not_before.get(replica, 0), state.now + pause)
        return None

    def _strike_differing(self, life: Life, cause: Cause) -> None:
        """Try the replica on other slots, then once more after a pause, and then give it up."""
        if life.contributed:  # no later contribution takes this strike back
            strays = self._state.record.strays.get(life.replica, 0)
            self._state.put("strays", life.replica, strays + 1)
        strikes = self._count_strike(life.replica, cause)
        if strikes >= DIFFERING_TRIES:
            self._close(life.replica, cause)
        elif strikes > 1:
            self._not_before[life.replica] = self._state.now + LONGEST_BACKOFF

    def _count_strike(self, replica: int, cause: Cause) -> int:
        self._state.amend(failure=cause)
        self._state.put("strikes", replica, self._state.record.strikes.get(replica, 0) + 1)
        return self._state.record.strikes[replica]

    def _close(self, replica: int, cause: Cause) -> None:
        self._state.amend(closed=self._state.record.closed | {replica})
        strikes = self._state.record.strikes[replica]
        text = f"replica {replica} failed {strikes} times in a row and is given up"
        self._state.note(f"{text} ({cause.text[:300]})")

    def _give_up(self) -> ExitStatus | None:
        state, record, settings = self._state, self._state.record, self._state.settings
        left = settings.layout.replicas - len(record.closed)
        given_up = any(record.strikes.get(each, 0) >= DIFFERING_TRIES for each in record.closed)
        if given_up and left < settings.least_replicas:
            needs = f"the job needs {settings.least_replicas} (--min-replicas)"
            status = self._failure(f"too few replicas are left, as {needs}")
            if record.over or not any(life.contributed for life in state.lives.values()):
                return status
            if not self._halted:  # the survivors store their state first
                self._halted = True
                state.emit(signals.Halt(f"{status.text}\n{status.detail}"))
        if state.lives:
            self._empty_since = None
            return None
        if self._empty_since is None:
            self._empty_since = state.now
        if self._raised and len(self._raised | record.closed) == len(record.started):
            return self._failure("the script failed at start-up")
        if not left and not record.over:
            return ExitStatus(0)
        if state.now - self._empty_since > settings.start_timeout:
            return ExitStatus(1, f"no replica had slots for {settings.start_timeout:g} s")
        hopeful = (
            self._quarantine.hopeful
            or sum(host.present for host in state.hosts.values()) < settings.hosts
            or any(time > state.now for time in self._not_before.values())
            or state.fleet.snapshot().drained
        )
        return None if hopeful else ExitStatus(1, "too few working slots are left for any replica")

    def _failure(self, text: str) -> ExitStatus:
        cause = self._state.record.failure
        assert cause
        # A traceback ends with the exception's text, which need not be shown twice.
        said = cause.text in cause.traceback
        return ExitStatus(1, text if said else f"{text}: {cause.text}", cause.traceback)
