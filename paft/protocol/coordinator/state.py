"""All that the coordinator knows. Anyone may read it, and only its own methods change it."""

from collections.abc import Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from paft import events
from paft.events import Cause, Outcome
from paft.protocol import signals
from paft.protocol.coordinator.buildings import Buildings
from paft.protocol.coordinator.maps import MapTime
from paft.protocol.coordinator.recovery import Ending, ProtocolRecord
from paft.protocol.coordinator.rounds import Round
from paft.protocol.history import Request, Rollback
from paft.protocol.messages import Dismiss, Order, Status
from paft.protocol.plans import FinishPlan, Kind
from paft.protocol.rules.strikes import Strikes
from paft.protocol.settings import JobSettings
from paft.protocol.votes import GroupVote


@dataclass(frozen=True)
class Send:
    life: int
    order: Order


Effect = Send | signals.ToSupervisor | events.AnyEvent


@dataclass
class Peer:
    """A life that has reported."""

    status: Status
    hosts: tuple[str, ...]
    arrived: float
    heard: float
    moved: float
    commits: int = 0
    uploading: bool = False

    @property
    def replica(self) -> int:
        return self.status.replica

    def update(self, status: Status, now: float) -> None:
        if status.activity.progress != self.status.activity.progress:
            self.moved = now
        if isinstance(status.vote, GroupVote):
            self.uploading = status.vote.uploading
        self.status, self.heard = status, now

    def count_commit(self) -> int:
        self.commits += 1
        return self.commits


class CoordinatorState:
    def __init__(self, epoch: int, record: ProtocolRecord) -> None:
        self.epoch, self.config = epoch, signals.Configure(replicas=0, expected=0)
        self._effects: list[Effect] = []
        self.gone: set[int] = set()
        self.silent: dict[int, tuple[signals.Silent, float]] = {}
        self.retiring: dict[int, tuple[str, float]] = {}
        self.generation = 0
        self._begin(record)

    def _begin(self, record: ProtocolRecord) -> None:
        """What belongs to one of the script's jobs. The first part outlives a coordinator."""
        self.job, self.earlier = record.job, record.earlier
        self.settings: JobSettings | None = record.settings
        self.leader, self.began, self.ending = record.leader, record.began, record.ending
        self.strikes, self.over = Strikes(record.strikes), False
        self.requests, self.rollbacks = record.requests, record.rollbacks
        self.groups, self.launch = Buildings(record), record.launch
        self._finishers: dict[int, int] = {}  # life: replica
        # The members of the last coordinator, until they have reported or the wait is over.
        self.awaited = {} if record.over else dict(record.members)
        self.peers: dict[int, Peer] = {}
        self.round: Round | None = None
        self.maps = MapTime()
        self.stopped: set[int] = set()  # at the round's state, while others go on
        self.unstored = False  # a checkpoint was lost with its saver
        self.final_plans: dict[int, FinishPlan] = {}
        self._closer: int | None = None  # leads the script's ending
        self._losses: list[Cause] = []  # of members, not yet counted as strikes
        self._last_loss: Cause | None = None
        if record.over:
            self.finish(dict(record.members))

    def record(self) -> ProtocolRecord:
        members = {life: r for life, r in self.awaited.items() if life not in self.gone}
        members |= self.replicas(self.members())
        return ProtocolRecord(
            tuple((self._finishers if self.over else members).items()),
            self.leader,
            self.settings,
            self.ending,
            self.began,
            self.over,
            self.strikes.stored(),
            self.job,
            self.earlier,
            self.requests,
            self.rollbacks,
            self.groups.names,
            self.groups.parts,
            self.groups.released,
            launch=self.launch,
        )

    def in_order(self, lives: Iterable[int]) -> list[int]:
        return sorted(lives, key=lambda life: (self.peers[life].replica, life))

    def replicas(self, lives: Iterable[int]) -> dict[int, int]:
        return {life: self.peers[life].replica for life in lives}

    def members(self) -> list[int]:
        return [*self.round.shares, *self.stopped] if self.round else []

    def newcomers(self) -> list[int]:
        """Those that wait for their first plan."""
        busy = self.round.shares if self.round else {}
        waiting = (
            life
            for life, peer in self.peers.items()
            if peer.status.heard is None and life not in busy and life not in self.silent
        )
        return self.groups.seat(self.in_order(waiting))

    def intact(self) -> list[int]:
        if not self.round or self.round.kind == "restore":
            return [] if self._closer is None or self._closer in self.gone else [self._closer]
        return self.round.intact + sorted(self.stopped)

    def is_last(self, life: int) -> bool:
        """Whether the job would have to roll back without it."""
        intact = self.intact()
        if life in intact and self.groups.needs_all and self.round:
            intact = next(own for own in self.groups.split(intact) if life in own)
        return life in intact and all(each == life or each in self.silent for each in intact)

    def is_closing(self, step: int) -> bool:
        """Whether the job takes no step from this state."""
        assert self.settings
        return step >= min(self.settings.steps, self.ending.step if self.ending else step + 1)

    def is_opening(self, round_: Round) -> bool:
        """Whether it takes this launch's first step, or the first after a rollback past that."""
        is_first = round_.kind == "train" and round_.state is not None and not round_.state.is_new
        return is_first and round_.step <= self.launch[1] + 1

    def emit(self, *effects: Effect) -> None:
        self._effects += effects

    def take_effects(self) -> list[Effect]:
        effects, self._effects = self._effects, []
        return effects

    # Who is present.

    def observe(self, signal: signals.ToProtocol, now: float) -> None:
        match signal:
            case signals.Configure():
                self.config = signal
            case signals.Lost(life, replica, cause):
                self._lose(life, replica, cause, now)
            case signals.Silent(life) if life not in self.gone:
                self.silent.setdefault(life, (signal, now))
            case signals.Audible(life):
                self.silent.pop(life, None)
            case signals.Retire(life, undo=True):
                self.retiring.pop(life, None)
            case signals.Retire(life, reason) if life not in self.gone:
                self.retiring.setdefault(life, (reason, now))
            case signals.Resume() if self.ending and self.ending.outcome == "preempted":
                self.gone.update(self.peers, self._finishers)
                record = replace(self.record(), ending=None, over=False, released=False)
                self._begin(replace(record, members=()))
            case signals.Halt(text):
                self.end(0, "failed", text)

    def meet(self, status: Status, now: float) -> Peer:
        assert status.introduction
        self.settings = self.settings or status.introduction.settings
        self.groups.meet(status.life, status.introduction.site, self.settings)
        peer = self.peers[status.life] = Peer(status, status.introduction.hosts, now, now, now)
        return peer

    def stop_awaiting(self) -> None:
        self.awaited = {}

    def note(self, text: str) -> None:
        if text:
            self.emit(events.Note(text))

    def dismiss(self, life: int, cause: Cause, now: float, replica: int | None = None) -> None:
        made = self.peers[life].status.made if life in self.peers else None
        is_used = made and self.round and self.round.state and made.state == self.round.state.id
        if is_used and cause.kind in ("differs", "corrupt", "miscomputed"):
            self.maps.spoil(cause)
        self._lose(life, self.peers[life].replica if replica is None else replica, cause, now)
        order = Dismiss(self.epoch, cause.text, planned=cause.kind == "drain")
        self.emit(Send(life, order), signals.Dismissed(life, cause))

    def dismiss_all(self, now: float) -> None:
        """A rollback restarts every replica, so that there is one way to come to a state."""
        for life in self.members():
            self.dismiss(life, Cause("rollback", "the job rolls back"), now)

    def set_aside(self, life: int, now: float) -> None:
        """It has stopped at the round's state, and the others finish their step without it."""
        assert self.round
        self.round.remove(life, now)
        self.stopped.add(life)
        self.end_with_stopped()

    def end_with_stopped(self) -> None:
        """The others' step counts for nothing: those who stopped will bring them back."""
        assert self.round
        if self.stopped:
            self.end(self.round.step - 1)

    def in_loop(self, lives: Iterable[int]) -> list[int]:
        """Those whose scripts have not broken out, and so have left the state as it was."""
        return [life for life in lives if not self.peers[life].status.left]

    def choose_leader(self, able: list[int]) -> None:
        """A leader stays. If none is able, a dead one stays too, and is started again."""
        able = self.groups.split(able)[0] if able else able
        leader = self.peers.get(-1 if self.leader is None else self.leader)
        if able and self.leader not in able and not (leader and leader.status.left):
            writers = self.round.writers if self.round else ()
            self.leader = next((life for life in writers if life in able), able[0])

    def _lose(self, life: int, replica: int, cause: Cause, now: float) -> None:
        if life in self.gone:
            return
        round_ = self.round
        step = round_.step if round_ else cause.step or 0
        member = round_ is not None and life in round_.shares
        if (item := self.maps.lose(life, now)) is not None:
            cause = replace(cause, item=item)
        self.emit(events.ReplicaLost(replica, life, step, cause, member))
        if round_ and member:
            if life not in round_.joiners:
                self._losses.append(cause)
            self.unstored |= round_.savers.get(life) == "storage" or self.peers[life].uploading
            round_.remove(life, now)
        self.gone.add(life)
        self.stopped.discard(life)
        self.groups.forget(life)
        for table in self.peers, self.silent, self.retiring:
            table.pop(life, None)

    # Rounds.

    def open(self, round_: Round, stopped: Iterable[int] = ()) -> None:
        self.round, self.stopped, self.over = round_, set(stopped), False
        self.unstored &= "storage" not in round_.savers.values()

    def begin_branch(self, serial: int, step: int) -> None:
        if not self.began:
            self.launch = serial, step

    def committed(self) -> None:
        self.began, self._last_loss = True, None

    def store_again(self) -> None:
        self.unstored = True

    def next_generation(self) -> int:
        self.generation += 1
        return self.generation

    def abandon_step(self, now: float, then: Kind = "check") -> None:
        """Close the job at the state from which this round began."""
        assert self.round and self.round.state
        self.end(self.round.state.step)
        self.round.turn_into(then, sorted(self.stopped), now, lists=bool(self.requests))
        self.stopped = set()

    def give_up_round(self, now: float) -> None:
        """Nobody holds its state, so the job will restore one."""
        assert self.round
        self.dismiss_all(now)
        if self.round.state and self._last_loss:
            self._strike(self._last_loss)
            self._last_loss = None
        self.round = None

    # Rollbacks that are asked for.

    def ask(self, request: Request) -> None:
        if all((each.by, each.name) != (request.by, request.name) for each in self.requests):
            self.requests += (request,)

    def decide(self, rollback: Rollback) -> None:
        """On the first request."""
        request, *rest = self.requests
        self.requests = replace(request, step=rollback.step, decided=True), *rest
        self.rollbacks += (rollback,)
        if request.by == "script" and self.ending and self.ending.outcome == "done":
            self.ending = None  # its members stopped only for this

    def answer(self, error: str = "") -> None:
        request, self.requests = self.requests[0], self.requests[1:]
        if request.by == "operator":
            self.emit(signals.RollBackAnswer(request.name, request.step, error))

    def inherit(self, rollbacks: tuple[Rollback, ...]) -> None:
        """Those of a restored state, which an earlier launch may have decided."""
        self.rollbacks = max(self.rollbacks, rollbacks, key=len)

    # How the job ends.

    def begin_job(self, job: int) -> None:
        earlier = self.earlier
        if self.over and self.ending:
            earlier = earlier | {self.job: self.ending.step}
            self.emit(signals.NextJob())
        self._begin(ProtocolRecord(leader=self.leader, job=job, earlier=earlier))

    def count_losses(self) -> None:
        for cause in self._losses:
            if cause.microbatch is not None or cause.item is not None:
                self._strike(cause)
            elif cause.kind not in ("rollback", "miscomputed"):
                self._last_loss = cause  # all replicas meet it at once, so a rollback counts it
                if text := self.strikes.add_to_streak(cause):
                    self.end((cause.step or 1) - 1, "failed", text)
        self._losses.clear()

    def end(self, step: int, outcome: Outcome = "done", text: str = "") -> None:
        """Close the job at a step. A failure overrides other endings; else the earlier wins."""
        known = self.ending
        if not known or (known.outcome != "failed" and (outcome == "failed" or step < known.step)):
            self.ending = Ending(step, outcome, text)

    def add_to_ending(self, advice: str) -> None:
        """To its first line, after which a traceback may follow."""
        if advice and self.ending:
            line, newline, rest = self.ending.text.partition("\n")
            line = f"{line}; {advice}" if line else advice
            self.ending = replace(self.ending, text=line + newline + rest)

    def note_stop(self) -> None:
        if self.ending and self.ending.outcome == "preempted":
            self.ending = replace(self.ending, stops=True)

    def fail(self, text: str) -> None:
        """End at once, with nothing stored."""
        if not self.over:
            self.end(0, "failed", text)
            self.finish(self.replicas(self.peers))

    def finish(self, members: dict[int, int]) -> None:
        assert self.ending
        while self.requests:
            self.answer("the job has ended")
        self.groups.release()
        for life in self._finishers.keys() - members.keys():  # its launcher ends it without a word
            self.gone.add(life)
            self.peers.pop(life, None)
        self.over, self._finishers, self.round, self.stopped = True, members, None, set()
        self.leader = self._closer = self.leader if self.leader in members else None
        self.send_final_plans(members)
        outcome, text, stops = self.ending.outcome, self.ending.text, self.ending.stops
        self.emit(signals.Over(outcome, self.leader, tuple(members), text, stops))

    def send_final_plans(self, lives: Iterable[int]) -> None:
        assert self.ending
        for life in (life for life in lives if life not in self.final_plans):
            header = self.epoch, self.next_generation(), 0, self.job
            ending = self.ending.outcome, self.ending.text
            self.final_plans[life] = FinishPlan(*header, life == self.leader, *ending)
            self.emit(Send(life, self.final_plans[life]))

    def _strike(self, cause: Cause) -> None:
        if text := self.strikes.add(cause):
            step = (cause.step or 1) - 1
            if self.ending and step < self.ending.step:
                self.ending = None  # a rollback can never get back to that one
            self.end(step, "failed", text)
