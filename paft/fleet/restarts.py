"""When a life is over, who is to blame, and when its replica starts again."""

from msgspec.structs import replace

from paft.events import Cause
from paft.fleet.messages import Exited, HostReport
from paft.fleet.quarantine import Quarantine
from paft.fleet.state import ClusterState, Life, Watch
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
    def __init__(self, roster: ClusterState, quarantine: Quarantine) -> None:
        self._roster = roster
        self._quarantine = quarantine
        self._not_before: dict[int, float] = {}  # by replica
        self._down_since: dict[int, float] = {}
        self._suspects: dict[int, str] = {}  # the slot on which each last failed
        self._raised: set[int] = set()  # replicas that failed before the job began
        self._empty_since: float | None = None

    @property
    def expected(self) -> int:
        roster = self._roster
        soon = {r for r, since in self._down_since.items() if roster.now - since < EXPECTED_FOR}
        return len({life.replica for life in roster.lives.values()} | soon - roster.memo.closed)

    def hear(self, report: HostReport) -> None:
        roster = self._roster
        for number in roster.hosts[report.host].lives:
            watch = roster.watches[number]
            if not watch.meeting and number in report.meetings and len(watch.hosts) > 1:
                watch.meeting = report.meetings[number]
                watch.assignments.clear()
                roster.changed = True
        for worker in report.running:
            if watch_ := roster.watches.get(worker.life):
                if worker.arrived:
                    watch_.arrived.add(worker.rank)
                if worker.rank == 0:
                    watch_.leads = worker.leads
                if worker.frozen:
                    watch_.frozen[worker.rank] = worker.frozen
                else:
                    watch_.frozen.pop(worker.rank, None)
        for exited in report.exited:
            if (watch_ := roster.watches.get(exited.life)) and exited.cause.rank is not None:
                watch_.exits.setdefault(exited.cause.rank, exited)
                watch_.exited.setdefault(exited.cause.rank, roster.now)
                if exited.arrived:
                    watch_.arrived.add(exited.cause.rank)
        for life in roster.lives_on(report.host):
            self.judge(life)

    def judge(self, life: Life) -> None:
        """See whether the life has ended, fallen silent or run out of time."""
        roster, watch = self._roster, self._roster.watches[life.number]
        if not life.arrived and len(watch.arrived) == len(life.slots):
            life.arrived = roster.changed = True
        if watch.exits and self._judge_exits(life, watch):
            return
        limit = roster.settings.start_timeout
        if not life.arrived and roster.now - watch.since > limit:
            rank = min(set(range(len(life.slots))) - watch.arrived)
            text = f"it did not reach the step loop in {limit:g} s (--start-timeout)"
            self.lose(life, Cause("hang", text, rank))
        elif cause := self._silence(watch):
            if not life.contributed or roster.memo.over:
                self.lose(life, cause)
            elif watch.silenced is None or roster.now - watch.silenced > 1:
                watch.silenced = roster.now
                roster.emit(signals.Silent(life.number, life.replica, self._fill(life, cause)))
        elif watch.silenced is not None:
            watch.silenced = None
            roster.emit(signals.Audible(life.number))

    def lose(self, life: Life, cause: Cause) -> None:
        self._roster.emit(signals.Lost(life.number, life.replica, self._fill(life, cause)))
        self.bury(life, cause)

    def bury(self, life: Life, cause: Cause) -> None:
        roster, memo = self._roster, self._roster.memo
        cause = self._fill(life, cause)
        if cause.kind == "hang":
            for host in roster.watches[life.number].hosts:
                roster.act(host, kind="stacks", life=life.number)
        roster.remove(life)
        if cause.slot and (cause.kind in _SLOTS_FAULT or "CUDA error" in cause.text):
            self._quarantine.suspect(cause.slot, cause.text, count=not cause.injected)
            self._suspects[life.replica] = cause.slot
        elif life.retiring == LAGGING:
            for slot in life.slots:
                self._quarantine.suspect(slot, "its replica was slow", count=len(life.slots) == 1)
        if cause.injected or cause.kind not in _STRIKING:
            return
        if memo.over and (memo.over.leader == life.number or life.number not in memo.over.members):
            memo.failure = cause
            memo.ending_tries += 1
        elif not life.contributed:
            memo.failure = cause
            self._strike(life.replica, cause)

    def retire(self, life: Life, reason: str) -> None:
        if life.retiring:
            return
        if life.contributed or life.arrived:
            life.retiring = reason
            self._roster.emit(signals.Retire(life.number, reason))
        else:
            self.lose(life, Cause("drain", reason))

    def replenish(self) -> None:
        """Start the replicas that have no life, and end the run if none can ever run."""
        roster, memo = self._roster, self._roster.memo
        if memo.began:
            self._raised.clear()
        # The same failure may await the others, and then the run ends with no second try.
        held = self._raised if not all(life.arrived for life in roster.lives.values()) else ()
        staying = {life.replica for life in roster.staying()}
        alive = {life.replica for life in roster.lives.values()}
        # One that is to leave is first replaced if the job cannot do without it.
        short = roster.settings.min_replicas - len(staying)
        for replica in range(roster.settings.layout.replicas):
            if replica in staying or replica in memo.closed or replica in held:
                continue
            if replica not in alive:
                self._down_since.setdefault(replica, roster.now)
            elif short <= 0:
                continue
            if self._may_start(replica) and roster.start(replica):
                self._down_since.pop(replica, None)
                short -= 1
        self._give_up()

    def conclude(self, over: signals.Over) -> None:
        """The loop is over: wait for the scripts to end, and see that a leader's has run."""
        roster, memo = self._roster, self._roster.memo
        if over.outcome != "done" or memo.leader_done:
            return
        if memo.ending_tries >= ENDING_TRIES:
            self._fail(f"the script failed {ENDING_TRIES} times after its step loop")
        elif over.leader not in roster.lives and all(n in over.members for n in roster.lives):
            alive = {life.replica for life in roster.lives.values()}
            replicas = range(roster.settings.layout.replicas)
            if not any(r not in alive and roster.start(r) for r in replicas):
                self._give_up()

    def _may_start(self, replica: int) -> bool:
        roster, layout = self._roster, self._roster.settings.layout
        slot = self._suspects.get(replica)
        # With no spares, any free slot is the home of another replica that is down.
        homebound = not layout.spares and not layout.reserve_racks
        if slot and homebound and self._quarantine.awaits_first_check(slot):
            return False
        return roster.now >= self._not_before.get(replica, 0)

    def _judge_exits(self, life: Life, watch: Watch) -> bool:
        roster, memo = self._roster, self._roster.memo
        over, whole = memo.over, len(watch.exits) == len(life.slots)
        if over and 0 in watch.exits:  # only rank 0 may take as long as it likes to end
            whole |= roster.now - watch.exited[0] > roster.settings.start_timeout
        if over and over.outcome != "done":
            if whole:
                roster.remove(life)
            return True
        released = bool(over and life.number in over.members) or not watch.arrived
        failures = [exited for exited in watch.exits.values() if exited.code or not released]
        if not failures:
            if whole:
                roster.remove(life)
                memo.closed.add(life.replica)
                if over and (over.leader == life.number or life.number not in over.members):
                    memo.leader_done = True
            return whole
        first = min(failures, key=_innocence)
        waited = roster.now - watch.exited[first.cause.rank or 0]
        if _innocence(first) < 2 or waited >= ECHO_WAIT:
            self.lose(life, first.cause)
        return True

    def _silence(self, watch: Watch) -> Cause | None:
        roster = self._roster
        for number, seats in watch.hosts.items():
            if (host := roster.hosts[number]).silent:
                text = f"{roster.name(number)} is silent"
                return Cause("host", text, seats[0][0], unnoticed=roster.now - host.heard)
        return next(iter(watch.frozen.values()), None)

    def _fill(self, life: Life, cause: Cause) -> Cause:
        rank = 0 if len(life.slots) == 1 else cause.rank
        slot = cause.slot or (life.slots[rank] if rank is not None else None)
        return replace(cause, rank=rank, slot=slot, injected=cause.injected or life.injected)

    def _strike(self, replica: int, cause: Cause) -> None:
        roster, memo = self._roster, self._roster.memo
        strikes = memo.strikes[replica] = memo.strikes.get(replica, 0) + 1
        if not memo.began and cause.kind in ("error", "hang"):
            self._raised.add(replica)
            self._not_before[replica] = roster.now + START_UP_PAUSE
        # A script that has trained here will do so again once the machine has room for it.
        passing = memo.began and is_shortage(cause.text)
        hopeful = passing and (strikes - STRIKES) * LONGEST_BACKOFF < roster.settings.start_timeout
        if self._raised >= memo.started:
            self._fail("the script failed at start-up")
        elif strikes >= STRIKES and not hopeful:
            memo.closed.add(replica)
            text = f"replica {replica} failed {strikes} times in a row and is given up"
            roster.note(f"{text} ({cause.text[:300]})")
        elif strikes > 1:
            pause = min(FIRST_BACKOFF * 2 ** min(strikes - 2, STRIKES), LONGEST_BACKOFF)
            self._not_before[replica] = max(self._not_before.get(replica, 0), roster.now + pause)

    def _give_up(self) -> None:
        roster, memo, settings = self._roster, self._roster.memo, self._roster.settings
        left = settings.layout.replicas - len(memo.closed)
        given_up = any(memo.strikes.get(replica, 0) >= STRIKES for replica in memo.closed)
        if given_up and left < settings.min_replicas:
            self._fail("too few replicas are left")
        if roster.lives:
            self._empty_since = None
            return
        if self._empty_since is None:
            self._empty_since = roster.now
        if self._raised and len(self._raised | memo.closed) == len(memo.started):
            self._fail("the script failed at start-up")
        elif not left and not memo.over:
            roster.end(0)
        elif roster.now - self._empty_since > settings.start_timeout:
            roster.end(1, f"no replica had slots for {settings.start_timeout:g} s")
        elif not self._hopeful():
            roster.end(1, "too few working slots are left for any replica")

    def _hopeful(self) -> bool:
        roster = self._roster
        return (
            self._quarantine.hopeful
            or sum(host.present for host in roster.hosts.values()) < roster.settings.hosts
            or any(time > roster.now for time in self._not_before.values())
            or bool(roster.fleet.snapshot().drained)
        )

    def _fail(self, text: str) -> None:
        cause = self._roster.memo.failure
        assert cause
        # A traceback ends with the exception's text, which need not be shown twice.
        said = cause.text in cause.traceback
        self._roster.end(1, text if said else f"{text}: {cause.text}", cause.traceback)


def _innocence(exited: Exited) -> int:
    """The least innocent is blamed; among equals, the first to die."""
    if exited.echo or not exited.code:
        return 2
    return 0 if exited.code < 0 else 1
