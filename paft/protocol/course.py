"""What holds for the job as a whole: its settings, its leader, and how it ends."""

from paft.events import Cause
from paft.protocol import signals
from paft.protocol.messages import JobSettings, Plan
from paft.protocol.recovery import Ending, ProtocolRecord
from paft.protocol.roster import Effect, Roster, Send
from paft.protocol.rules.strikes import Strikes


class Course:
    """All of this outlives a coordinator, in the ledger."""

    def __init__(
        self, epoch: int, ledger: ProtocolRecord, roster: Roster, effects: list[Effect]
    ) -> None:
        self._epoch, self._roster, self._effects = epoch, roster, effects
        self._finishers: dict[int, int] = {}  # life: replica
        self.config = signals.Configure(replicas=0, expected=0)
        self.settings: JobSettings | None = ledger.settings
        self.leader, self.began, self.ending = ledger.leader, ledger.began, ledger.ending
        self.strikes = Strikes(ledger.strikes)
        self.generation = 0
        self.over = False
        self.farewells: dict[int, Plan] = {}
        if ledger.over:
            self.finish(dict(ledger.members))

    def ledger(self, members: dict[int, int]) -> ProtocolRecord:
        return ProtocolRecord(
            tuple((self._finishers if self.over else members).items()),
            self.leader,
            self.settings,
            self.ending,
            self.began,
            self.over,
            self.strikes.stored(),
        )

    def closes_at(self, step: int) -> bool:
        assert self.settings
        return step >= self.settings.steps or bool(self.ending and step >= self.ending.step)

    def end(self, ending: Ending) -> None:
        """Close the job at a step. A failure overrides other endings; else the earlier wins."""
        known = self.ending
        if known and known.outcome == "failed":
            return
        if not known or ending.outcome == "failed" or ending.step < known.step:
            self.ending = ending

    def strike(self, cause: Cause) -> None:
        if text := self.strikes.add(cause):
            step = (cause.step or 1) - 1
            if self.ending and step < self.ending.step:
                self.ending = None  # a rollback can never get back to that one
            self.end(Ending(step, "failed", text))

    def choose_leader(self, able: list[int]) -> None:
        """A leader stays. If none is able, a dead one stays too, and is started again."""
        leader = self._roster.peers.get(-1 if self.leader is None else self.leader)
        if able and self.leader not in able and not (leader and leader.status.left):
            self.leader = able[0]

    def fail(self, text: str) -> None:
        """End at once, with nothing stored."""
        if not self.over:
            self.end(Ending(0, "failed", text))
            self.finish(self._roster.replicas(self._roster.peers))

    def finish(self, members: dict[int, int]) -> None:
        assert self.ending
        self.over, self._finishers = True, members
        self.leader = self._roster.closer = self.leader if self.leader in members else None
        self._roster.round, self._roster.parked = None, set()
        self.bid_farewell(list(members))
        outcome, text = self.ending.outcome, self.ending.text
        self._effects.append(signals.Over(outcome, self.leader, tuple(members), text))

    def bid_farewell(self, lives: list[int]) -> None:
        assert self.ending
        for life in (life for life in lives if life not in self.farewells):
            self.generation += 1
            self.farewells[life] = Plan(
                self._epoch,
                self.generation,
                number=0,
                kind="finish",
                leads=life == self.leader,
                outcome=self.ending.outcome,
                text=self.ending.text,
            )
            self._effects.append(Send(life, self.farewells[life]))
