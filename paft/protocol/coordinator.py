"""The coordinator's side of the protocol: statuses, signals and time go in, effects come out.

Call ``receive`` and ``observe`` for what has arrived, then ``advance``. Store ``ledger()``, and
check that the epoch still holds, before acting on the effects.
"""

from collections.abc import Callable

from paft.events import Cause
from paft.protocol import recovery, signals
from paft.protocol.course import Course
from paft.protocol.history import History
from paft.protocol.messages import Dismiss, Greeting, Status
from paft.protocol.peers import Peer
from paft.protocol.recovery import Ending, ProtocolRecord
from paft.protocol.roster import Effect, Roster, Send
from paft.protocol.rules import agreement

GREETING_INTERVAL = 1.0
WATCH_INTERVAL = 0.05


class Coordinator:
    def __init__(
        self, epoch: int, ledger: ProtocolRecord, now: float, name_branch: Callable[[], str]
    ) -> None:
        self._epoch, self._born = epoch, now
        self._effects: list[Effect] = []
        self._roster = Roster(epoch, self._effects)
        self._course = Course(epoch, ledger, self._roster, self._effects)
        self._history = History(epoch, self._course, self._roster, self._effects, name_branch)
        # The members of the last coordinator, until they have reported or the wait is over.
        self._awaited = {} if ledger.over else dict(ledger.members)
        self._watched = now

    @property
    def settled(self) -> bool:
        """The job is over, and all who are present have heard so."""
        farewells = self._course.farewells
        return self._course.over and all(
            life in farewells and peer.status.heard == farewells[life].id
            for life, peer in self._roster.peers.items()
        )

    def ledger(self) -> ProtocolRecord:
        roster = self._roster
        members = {life: r for life, r in self._awaited.items() if life not in roster.gone}
        if roster.round:
            members |= roster.replicas([*roster.round.shares, *roster.parked])
        return self._course.ledger(members)

    def receive(self, status: Status, now: float) -> None:
        roster, life = self._roster, status.life
        if life in roster.gone:
            self._effects.append(Send(life, Dismiss(self._epoch, "it is no longer a member")))
        elif status.epoch < self._epoch:
            # What it said before it promised to obey this epoch may be out of date.
            self._effects.append(Send(life, Greeting(self._epoch)))
        elif status.epoch == self._epoch and (peer := self._peer(status, now)):
            peer.update(status, now)
            self._history.take(life, status, now)
            plans = roster.round.plans if roster.round else {}
            plan = self._course.farewells.get(life) or plans.get(life)
            if plan and plan.id != status.heard:
                self._effects.append(Send(life, plan))
            elif now - peer.greeted >= GREETING_INTERVAL:
                peer.greeted = now
                self._effects.append(Send(life, Greeting(self._epoch)))

    def observe(self, signal: signals.ToProtocol, now: float) -> None:
        roster = self._roster
        match signal:
            case signals.Configure():
                self._course.config = signal
            case signals.Lost(life, replica, cause):
                roster.lose(life, replica, cause, now)
            case signals.Silent(life) if life not in roster.gone:
                roster.silent.setdefault(life, (signal, now))
            case signals.Audible(life):
                roster.silent.pop(life, None)
            case signals.Severed(pairs) if not self._awaited:
                roster.dismiss_severed(pairs, now)
            case signals.Retire(life, undo=True):
                roster.retiring.pop(life, None)
            case signals.Retire(life, reason) if life not in roster.gone:
                roster.retiring.setdefault(life, (reason, now))
            case signals.Preempt():
                self._history.preempted = True

    def fail(self, text: str) -> None:
        """End the job at once."""
        self._course.fail(text)

    def advance(self, now: float) -> list[Effect]:
        configured = self._course.config.replicas > 0
        if configured and self._awaited:
            self._recover(now)
        if configured and not self._awaited:
            self._roster.dismiss_silent(now)
            if now - self._watched >= WATCH_INTERVAL:
                self._watched = now
                self._history.watch(now)
            self._history.advance(now)
        effects = self._effects.copy()
        self._effects.clear()
        return effects

    def _peer(self, status: Status, now: float) -> Peer | None:
        """The sender's record, if it may be in the job and this status is its latest."""
        roster, course, life = self._roster, self._course, status.life
        if peer := roster.peers.get(life):
            return peer if status.sequence > peer.status.sequence else None
        if self._is_fenced(status):
            roster.dismiss(life, Cause("fenced", "it missed a commit"), now, status.replica)
            return None
        if not status.introduction:
            return None
        settings = status.introduction.settings
        course.settings = course.settings or settings
        if what := agreement.difference(course.settings, settings):
            if course.began:  # the job is as it was launched, so it goes on without this one
                roster.dismiss(life, Cause("error", f"it differs: {what}"), now, status.replica)
                return None
            course.end(Ending(0, "failed", f"replica {status.replica} differs: {what}"))
        roster.peers[life] = Peer(status, status.introduction.hosts, now, now, now)
        return roster.peers[life]

    def _is_fenced(self, status: Status) -> bool:
        known = status.life in self._awaited or status.life in self._course.farewells
        return status.heard is not None and not known

    def _recover(self, now: float) -> None:
        roster = self._roster
        statuses = {k: roster.peers[k].status for k in self._awaited if k in roster.peers}
        absent = [
            life for life in self._awaited if life not in statuses and life not in roster.gone
        ]
        resumed = recovery.resume(statuses, now)
        if resumed and not all(life in roster.silent for life in resumed.round.shares):
            patience = recovery.WAIT_FOR_ALL if set(absent) - set(roster.silent) else 0.0
        else:
            patience = recovery.WAIT_FOR_ANY
        if absent and now - self._born < patience:
            return
        for life in absent:
            cause = Cause("fenced", "it did not report to the new coordinator")
            roster.dismiss(life, cause, now, self._awaited[life])
        kept = {*resumed.round.shares, *resumed.parked} if resumed else set()
        for life, status in statuses.items():
            if life not in kept and status.heard is not None:
                cause = Cause("fenced", "it held no current state when the coordinator changed")
                roster.dismiss(life, cause, now)
        self._awaited = {}
        if resumed:
            self._history.resume(resumed, now)
