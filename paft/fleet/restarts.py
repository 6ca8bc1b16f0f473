"""When a life is over, who is to blame, and when its replica starts again."""

from msgspec.structs import replace

from paft.events import Cause
from paft.fleet.messages import Exited, HostReport
from paft.fleet.quarantine import Quarantine
from paft.fleet.state import ClusterState, Life, LifeReports
from paft.protocol import signals
from paft.system.shortage import is_shortage

STRIKES = 6  # lives in a row that never contribute, before a replica is given up
FIRST_BACKOFF = 0.25  # seconds, after the second strike; it doubles
LONGEST_BACKOFF = 8.0
START_UP_PAUSE = 1.0
ENDING_TRIES = 3
ECHO_WAIT = 0.5  # seconds that a rank with a connection error waits for the one that caused it
EXPECTED_FOR = 3.0  # seconds for which a replica with no slots is still waited for
LAGGING = "it is slow"

_SLOTS_FAULT = ("killed", "frozen", "hang", "corrupt")
_STRIKING = ("killed", "error", "frozen", "hang", "corrupt", "fenced")


class Restarts:
    def __init__(self, state: ClusterState, quarantine: Quarantine) -> None:
        self._state = state
        self._quarantine = quarantine
        self._not_before: dict[int, float] = {}  # by replica
        self._down_since: dict[int, float] = {}
        self._suspects: dict[int, str] = {}  # the slot on which each last failed
        self._raised: set[int] = set()  # replicas that failed before the job began
        self._empty_since: float | None = None

    @property
    def expected(self) -> int:
        state = self._state
        soon = {r for r, since in self._down_since.items() if state.now - since < EXPECTED_FOR}
        return len({life.replica for life in state.lives.values()} | soon - state.record.closed)

    def hear(self, report: HostReport) -> None:
        state = self._state
        for number in state.hosts[report.host].lives:
            watch = state.watches[number]
            if not watch.rendezvous and number in report.rendezvous and len(watch.hosts) > 1:
                watch.rendezvous = report.rendezvous[number]
                watch.assignments.clear()
                state.changed = True
        for worker in report.running:
            if watch_ := state.watches.get(worker.life):
                if worker.arrived:
                    watch_.arrived.add(worker.rank)
                if worker.rank == 0:
                    watch_.leads = worker.leads
                if worker.frozen:
                    watch_.frozen[worker.rank] = worker.frozen
                else:
                    watch_.frozen.pop(worker.rank, None)
        for exited in report.exited:
            if (watch_ := state.watches.get(exited.life)) and exited.cause.rank is not None:
                watch_.exits.setdefault(exited.cause.rank, exited)
                watch_.exited.setdefault(exited.cause.rank, state.now)
                if exited.arrived:
                    watch_.arrived.add(exited.cause.rank)
        for life in state.lives_on(report.host):
            self.judge(life)

    def judge(self, life: Life) -> None:
        """See whether the life has ended, fallen silent or run out of time."""
        state, watch = self._state, self._state.watches[life.number]
        if not life.arrived and len(watch.arrived) == len(life.slots):
            life.arrived = state.changed = True
        if watch.exits and self._judge_exits(life, watch):
            return
        limit = state.settings.start_timeout
        if not life.arrived and state.now - watch.since > limit:
            rank = min(set(range(len(life.slots))) - watch.arrived)
            text = f"it did not reach the step loop in {limit:g} s (--start-timeout)"
            self.lose(life, Cause("hang", text, rank))
        elif cause := self._silence(watch):
            if not life.contributed or state.record.over:
                self.lose(life, cause)
            elif watch.silenced is None or state.now - watch.silenced > 1:
                watch.silenced = state.now
                state.emit(signals.Silent(life.number, life.replica, self._fill(life, cause)))
        elif watch.silenced is not None:
            watch.silenced = None
            state.emit(signals.Audible(life.number))

    def lose(self, life: Life, cause: Cause) -> None:
        self._state.emit(signals.Lost(life.number, life.replica, self._fill(life, cause)))
        self.bury(life, cause)

    def bury(self, life: Life, cause: Cause) -> None:
        state, record = self._state, self._state.record
        cause = self._fill(life, cause)
        if cause.kind == "hang":
            for host in state.watches[life.number].hosts:
                state.act(host, kind="stacks", life=life.number)
        state.remove(life)
        if cause.slot and (cause.kind in _SLOTS_FAULT or "CUDA error" in cause.text):
            self._quarantine.suspect(cause.slot, cause.text, count=not cause.injected)
            self._suspects[life.replica] = cause.slot
        elif life.retiring == LAGGING:
            for slot in life.slots:
                self._quarantine.suspect(slot, "its replica was slow", count=len(life.slots) == 1)
        if cause.injected or cause.kind not in _STRIKING:
            return
        if record.over and (
            record.over.leader == life.number or life.number not in record.over.members
        ):
            record.failure = cause
            record.ending_tries += 1
        elif not life.contributed:
            record.failure = cause
            self._strike(life.replica, cause)

    def retire(self, life: Life, reason: str) -> None:
        if life.retiring:
            return
        if life.contributed or life.arrived:
            life.retiring = reason
            self._state.emit(signals.Retire(life.number, reason))
        else:
            self.lose(life, Cause("drain", reason))

    def replenish(self) -> None:
        """Start the replicas that have no life, and end the run if none can ever run."""
        state, record = self._state, self._state.record
        if record.began:
            self._raised.clear()
        # The same failure may await the others, and then the run ends with no second try.
        held = self._raised if not all(life.arrived for life in state.lives.values()) else ()
        staying = {life.replica for life in state.staying()}
        alive = {life.replica for life in state.lives.values()}
        # One that is to leave is first replaced if the job cannot do without it.
        short = state.settings.min_replicas - len(staying)
        for replica in range(state.settings.layout.replicas):
            if replica in staying or replica in record.closed or replica in held:
                continue
            if replica not in alive:
                self._down_since.setdefault(replica, state.now)
            elif short <= 0:
                continue
            if self._may_start(replica) and state.start(replica):
                self._down_since.pop(replica, None)
                short -= 1
        self._give_up()

    def conclude(self, over: signals.Over) -> None:
        """The loop is over: wait for the scripts to end, and see that a leader's has run."""
        state, record = self._state, self._state.record
        if over.outcome != "done" or record.leader_done:
            return
        if record.ending_tries >= ENDING_TRIES:
            self._fail(f"the script failed {ENDING_TRIES} times after its step loop")
        elif over.leader not in state.lives and all(n in over.members for n in state.lives):
            alive = {life.replica for life in state.lives.values()}
            replicas = range(state.settings.layout.replicas)
            if not any(r not in alive and state.start(r) for r in replicas):
                self._give_up()

    def _may_start(self, replica: int) -> bool:
        state, layout = self._state, self._state.settings.layout
        slot = self._suspects.get(replica)
        # With no spares, any free slot is the home of another replica that is down.
        homebound = not layout.spares and not layout.reserve_racks
        if slot and homebound and self._quarantine.awaits_first_check(slot):
            return False
        return state.now >= self._not_before.get(replica, 0)

    def _judge_exits(self, life: Life, watch: LifeReports) -> bool:
        state, record = self._state, self._state.record
        over, whole = record.over, len(watch.exits) == len(life.slots)
        if over and 0 in watch.exits:  # only rank 0 may take as long as it likes to end
            whole |= state.now - watch.exited[0] > state.settings.start_timeout
        if over and over.outcome != "done":
            if whole:
                state.remove(life)
            return True
        released = bool(over and life.number in over.members) or not watch.arrived
        failures = [exited for exited in watch.exits.values() if exited.code or not released]
        if not failures:
            if whole:
                state.remove(life)
                record.closed.add(life.replica)
                if over and (over.leader == life.number or life.number not in over.members):
                    record.leader_done = True
            return whole
        first = min(failures, key=_innocence)
        waited = state.now - watch.exited[first.cause.rank or 0]
        if _innocence(first) < 2 or waited >= ECHO_WAIT:
            self.lose(life, first.cause)
        return True

    def _silence(self, watch: LifeReports) -> Cause | None:
        state = self._state
        for number, ranks in watch.hosts.items():
            if (host := state.hosts[number]).silent:
                text = f"{state.name(number)} is silent"
                return Cause("host", text, ranks[0][0], unnoticed=state.now - host.heard)
        return next(iter(watch.frozen.values()), None)

    def _fill(self, life: Life, cause: Cause) -> Cause:
        rank = 0 if len(life.slots) == 1 else cause.rank
        slot = cause.slot or (life.slots[rank] if rank is not None else None)
        return replace(cause, rank=rank, slot=slot, injected=cause.injected or life.injected)

    def _strike(self, replica: int, cause: Cause) -> None:
        state, record = self._state, self._state.record
        strikes = record.strikes[replica] = record.strikes.get(replica, 0) + 1
        if not record.began and cause.kind in ("error", "hang"):
            self._raised.add(replica)
            self._not_before[replica] = state.now + START_UP_PAUSE
        # A script that has trained here will do so again once the machine has room for it.
        passing = record.began and is_shortage(cause.text)
        hopeful = passing and (strikes - STRIKES) * LONGEST_BACKOFF < state.settings.start_timeout
        if self._raised >= record.started:
            self._fail("the script failed at start-up")
        elif strikes >= STRIKES and not hopeful:
            record.closed.add(replica)
            text = f"replica {replica} failed {strikes} times in a row and is given up"
            state.note(f"{text} ({cause.text[:300]})")
        elif strikes > 1:
            pause = min(FIRST_BACKOFF * 2 ** min(strikes - 2, STRIKES), LONGEST_BACKOFF)
            self._not_before[replica] = max(self._not_before.get(replica, 0), state.now + pause)

    def _give_up(self) -> None:
        state, record, settings = self._state, self._state.record, self._state.settings
        left = settings.layout.replicas - len(record.closed)
        given_up = any(record.strikes.get(replica, 0) >= STRIKES for replica in record.closed)
        if given_up and left < settings.min_replicas:
            self._fail("too few replicas are left")
        if state.lives:
            self._empty_since = None
            return
        if self._empty_since is None:
            self._empty_since = state.now
        if self._raised and len(self._raised | record.closed) == len(record.started):
            self._fail("the script failed at start-up")
        elif not left and not record.over:
            state.end(0)
        elif state.now - self._empty_since > settings.start_timeout:
            state.end(1, f"no replica had slots for {settings.start_timeout:g} s")
        elif not self._hopeful():
            state.end(1, "too few working slots are left for any replica")

    def _hopeful(self) -> bool:
        state = self._state
        return (
            self._quarantine.hopeful
            or sum(host.present for host in state.hosts.values()) < state.settings.hosts
            or any(time > state.now for time in self._not_before.values())
            or bool(state.fleet.snapshot().drained)
        )

    def _fail(self, text: str) -> None:
        cause = self._state.record.failure
        assert cause
        # A traceback ends with the exception's text, which need not be shown twice.
        said = cause.text in cause.traceback
        self._state.end(1, text if said else f"{text}: {cause.text}", cause.traceback)


def _innocence(exited: Exited) -> int:
    """The least innocent is blamed; among equals, the first to die."""
    if exited.echo or not exited.code:
        return 2
    return 0 if exited.code < 0 else 1
