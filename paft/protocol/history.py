"""The sequence of rounds: restore, train, check, save, finish, and each one's commit."""

from collections.abc import Callable

from paft import events
from paft.events import Cause
from paft.protocol import agreement, signals
from paft.protocol.messages import Branch, Plan, Settings, State, Status
from paft.protocol.peers import Watch
from paft.protocol.planning import Planner
from paft.protocol.recovery import Ending, Ledger, Resumed
from paft.protocol.roster import Effect, Roster, Send
from paft.protocol.rounds import Round
from paft.protocol.stalls import Stalls
from paft.protocol.strikes import Strikes

GATHER_AT_LAUNCH = 30.0  # seconds to wait for replicas that are starting, once one is ready
GATHER_AT_ROLLBACK = 2.0
LAST_HEAL = 2.0  # seconds for a joiner to show that it had everything when its last donor died
SHORT_HANDED = 3600.0  # seconds to wait for --min-replicas


class History:
    def __init__(
        self,
        epoch: int,
        ledger: Ledger,
        roster: Roster,
        effects: list[Effect],
        name_branch: Callable[[], str],
    ) -> None:
        self._epoch, self._roster, self._effects = epoch, roster, effects
        self._name_branch = name_branch
        self._watch = Watch()
        self._stalls = Stalls(roster, self._watch, effects)
        self._planner = Planner(epoch, roster)
        self._strikes = Strikes(ledger.strikes)
        self._config: signals.Configure | None = None
        self._ending, self._leader = ledger.ending, ledger.leader
        self._unverified: set[int] = set()
        self._reached: State | None = None
        self._last_loss: Cause | None = None
        self._short_since: float | None = None
        self._orphaned_since: float | None = None
        self._finishers: dict[int, int] = {}  # life: replica
        self.settings: Settings | None = ledger.settings
        self.began = ledger.began
        self.preempted = False
        self.over = False
        self.farewells: dict[int, Plan] = {}
        if ledger.over:
            self._finish(dict(ledger.members))

    @property
    def configured(self) -> bool:
        return self._config is not None

    def configure(self, config: signals.Configure) -> None:
        self._config, self._watch.chosen = config, config.hang_timeout

    def ledger(self, awaited: dict[int, int]) -> Ledger:
        roster = self._roster
        lives = [*roster.round.shares, *roster.parked] if roster.round else []
        members = awaited | {life: roster.peers[life].replica for life in lives}
        return Ledger(
            tuple((self._finishers if self.over else members).items()),
            self._leader,
            self.settings,
            self._ending,
            self.began,
            self.over,
            self._strikes.stored(),
        )

    def plan_of(self, life: int) -> Plan | None:
        round_ = self._roster.round
        return self.farewells.get(life) or (round_.plans.get(life) if round_ else None)

    def end(self, ending: Ending) -> None:
        """Close the job at a step. A failure overrides other endings; else the earlier wins."""
        known = self._ending
        if known and known.outcome == "failed":
            return
        if not known or ending.outcome == "failed" or ending.step < known.step:
            self._ending = ending

    def take(self, life: int, status: Status, now: float) -> None:
        roster, round_ = self._roster, self._roster.round
        if not round_ or life not in round_.shares:
            return
        plan = round_.plans.get(life)
        if status.fatal:
            self.fail(status.fatal)
            return
        holds = round_.state is not None and status.holds == round_.state.id
        if holds and life in round_.joiners:
            self._healed(life, round_, now)
        if holds and round_.kind == "train" and (status.quit or status.split):
            self.end(Ending(round_.step - status.split))
            if status.split:
                roster.dismiss(life, Cause("drain", "only some of its ranks left the loop"), now)
            else:
                round_.remove(life, now)
                roster.parked.add(life)
        elif plan and status.vote and status.vote.plan == plan.id:
            round_.votes[life] = status.vote
        elif plan and status.trouble and status.heard == plan.id:
            self._stalls.troubled(status.trouble, now)

    def resume(self, resumed: Resumed, now: float) -> None:
        roster, round_ = self._roster, resumed.round
        roster.round, roster.parked = round_, resumed.parked
        self._reached, self._unverified = round_.state, set(round_.shares)
        if resumed.parked:
            self.end(Ending(round_.step))
        if round_.voted:
            self._commit(round_, now)
        else:
            round_.void(now)

    def watch(self, now: float) -> None:
        if self._roster.round:
            self._roster.dismiss_hung(self._watch, now)
            self._stalls.check(now)

    def advance(self, now: float) -> None:
        if not self._config:
            return
        roster = self._roster
        self._count_losses()
        if self.preempted and not self.over and (not roster.round or roster.round.kind != "save"):
            self.end(Ending(roster.round.step if roster.round else 0, "preempted"))
        if roster.round:
            self._mend(roster.round, now)
        if roster.round is None:
            self._start(now)
        if (round_ := roster.round) and not self._is_short(round_, now) and round_.voted:
            self._commit(round_, now)
        if (round_ := roster.round) and round_.intact and not round_.plans:
            assert self.settings
            self._planner.issue(round_, self.settings, self._leader)
            self._effects += [Send(life, plan) for life, plan in round_.plans.items()]
            self._stalls.issued(now)

    def _count_losses(self) -> None:
        for cause in self._roster.losses:
            if cause.microbatch is not None:
                self._strike(cause)
            elif cause.kind != "rollback":
                self._last_loss = cause  # all replicas meet it at once, so a rollback counts it
        self._roster.losses.clear()

    def _strike(self, cause: Cause) -> None:
        if text := self._strikes.add(cause):
            self.end(Ending((cause.step or 1) - 1, "failed", text))

    def _mend(self, round_: Round, now: float) -> None:
        """Go on with whoever holds the state, or give it up."""
        roster, ending = self._roster, self._ending
        if round_.kind == "restore":
            roster.round = round_ if round_.shares else None
        elif round_.intact or roster.parked:
            self._orphaned_since = None
            abandoned = bool(ending and ending.outcome == "failed" and ending.step < round_.step)
            if round_.kind == "train" and (abandoned or not round_.intact):
                assert round_.state
                self.end(Ending(round_.state.step))
                self._planner.abandon(round_, now)
        else:
            self._orphaned_since = self._orphaned_since or now
            hopeful = any(not roster.peers[life].status.trouble for life in round_.shares)
            if not hopeful or now - self._orphaned_since >= LAST_HEAL:
                self._roll_back(round_, now)

    def _roll_back(self, round_: Round, now: float) -> None:
        roster = self._roster
        for life in [*round_.shares, *roster.parked]:
            roster.dismiss(life, Cause("rollback", "the job rolls back"), now)
        roster.round = self._orphaned_since = None
        self._count_losses()
        if self._last_loss:
            self._strike(self._last_loss)
            self._last_loss = None

    def _start(self, now: float) -> None:
        """Begin a branch, from the newest state that the waiting replicas can restore."""
        roster, config, settings, ending = self._roster, self._config, self.settings, self._ending
        assert config
        ready = roster.newcomers()
        if self.over:
            assert ending
            if ending.outcome != "done":
                self._bid_farewell({life: roster.peers[life].replica for life in ready})
            if ending.outcome != "done" or self._leader not in (None, *roster.gone):
                return
        elif ending and ending.outcome != "done" and not self._can_store():
            self._finish({life: roster.peers[life].replica for life in ready})
            return
        if not settings or not (ready := [life for life in ready if life not in self.farewells]):
            return
        if config.replicas > settings.microbatches:
            self.fail(
                f"{config.replicas} replicas cannot share {settings.microbatches} microbatches a "
                "step: use fewer replicas, a larger batch_size or a smaller microbatch_size"
            )
            return
        waited = now - min(roster.peers[life].arrived for life in ready)
        patience = GATHER_AT_ROLLBACK if self.began else GATHER_AT_LAUNCH
        if self.over or len(ready) >= config.expected or waited >= patience:
            self.over = False
            shares = dict.fromkeys(ready[: settings.microbatches], ())
            roster.round = Round(0, "restore", None, now, dict(shares), rollback=self.began)

    def _can_store(self) -> bool:
        return self.began and bool(self.settings and self.settings.checkpoint_every)

    def _is_short(self, round_: Round, now: float) -> bool:
        """Below --min-replicas the step is computed, but held until joiners have come."""
        assert self._config
        needed = self._config.min_replicas
        if round_.kind == "train" and round_.intact and len(round_.shares) < needed:
            self._planner.reinforce(round_, now)
        if round_.kind != "train" or len(round_.shares) >= needed or self._ending:
            self._short_since = None
            return False
        if self._short_since is None:
            self._short_since = now
            self._effects.append(events.Waiting(round_.step, len(round_.shares), needed))
        elif now - self._short_since >= SHORT_HANDED:
            text = f"waited {SHORT_HANDED:.0f} s for {needed} replicas, with {len(round_.shares)}"
            self.end(Ending(round_.step - 1, "failed", text))
        return True

    def _healed(self, life: int, round_: Round, now: float) -> None:
        assert round_.state
        peer = self._roster.peers[life]
        round_.joiners.discard(life)
        round_.healed.add(life)
        self._effects.append(
            events.Healed(peer.replica, life, round_.state.step, round_.donors, now - peer.admitted)
        )

    def _commit(self, round_: Round, now: float) -> None:
        if round_.kind == "restore":
            self._begin(round_, now)
            return
        roster, state = self._roster, round_.state
        assert state and self._config
        verdict = agreement.judge(round_.votes, self._unverified)
        if verdict.odd:
            cause = Cause("corrupt", "its state differs from its peers'", step=round_.step)
            for life in roster.in_order(set(verdict.odd)):
                roster.dismiss(life, cause, now)
            if verdict.spread:
                self._roll_back(round_, now)
            return
        self._stalls.committed()
        self._last_loss = None
        members = list(round_.shares)
        if round_.kind == "save":
            self.end(Ending(state.step))
            self._effects.append(events.Finished(state.step, self._outcome.outcome))
            self._choose_leader([k for k in members if not roster.peers[k].status.left])
            self._finish({life: roster.peers[life].replica for life in members})
            return
        self._unverified = set() if verdict.agreed else set(members)
        if round_.kind == "train":
            if verdict.agreed and round_.keepers:
                self._strikes.forget_before(state.step)
            cursor = state.cursor.after(round_.count, round_.missing)
            state = self._reached = State(state.branch, round_.step, cursor)
            self._account(round_, now)
            if any(vote.stop for vote in round_.votes.values()):
                self.end(Ending(state.step))
            roster.round = Round(round_.number, "train", round_.state, now, {})
            members = roster.retire(members, self._config.min_replicas, now)
            self._choose_leader([k for k in members if k not in roster.retiring] or members)
        self._open(round_, state, members, set(), now).agreed = verdict.agreed

    def _begin(self, round_: Round, now: float) -> None:
        found, same = agreement.newest(round_.votes)
        serial = max(found.latest_serial, self._reached.branch.serial if self._reached else 0) + 1
        parent = found.branch.name if found.branch else None
        state = State(
            Branch(self._name_branch(), serial, parent, found.step), found.step, found.cursor
        )
        lost = max(0, self._reached.step - found.step) if self._reached else 0
        members = list(round_.shares)
        replicas = [self._roster.peers[life].replica for life in members if life in same]
        self._effects.append(
            events.Began(found.step, state.branch.name, found.source, replicas, self.began, lost)
        )
        self.began, self._reached, self._unverified = True, state, set()
        self._choose_leader([life for life in members if life in same])
        self._open(round_, state, members, set(members) - same, now)

    def _open(
        self, last: Round, state: State, members: list[int], joiners: set[int], now: float
    ) -> Round:
        assert self.settings and self._config
        closing = state.step >= min(self.settings.steps, self._outcome.step)
        self._roster.round = self._planner.open(
            last, state, members, joiners, self.settings, self._config, self._leader, closing, now
        )
        return self._roster.round

    @property
    def _outcome(self) -> Ending:
        return self._ending or Ending(self.settings.steps if self.settings else 0)

    def _choose_leader(self, able: list[int]) -> None:
        """A leader stays. If none is able, a dead one stays too, and is started again."""
        left = self._leader in self._roster.peers and self._roster.peers[self._leader].status.left
        if able and self._leader not in able and not left:
            self._leader = able[0]

    def _account(self, round_: Round, now: float) -> None:
        peers, votes, step = self._roster.peers, round_.votes, round_.step
        count, stall = round_.count - len(round_.missing), max(v.stall for v in votes.values())
        self._effects.append(
            events.Committed(
                step,
                len(votes),
                count,
                now - round_.opened,
                round_.retries,
                len(round_.healed),
                stall,
            )
        )
        if round_.failed_at is None:
            self._watch.record(now - round_.opened)
        else:
            self._effects.append(events.Retried(step, len(votes), now - round_.failed_at))
        for life in votes:
            peers[life].commits += 1
            if peers[life].commits == 1:
                self._effects.append(signals.Contributed(life))
        for life, ratio in self._planner.record(votes).items():
            self._effects += [events.Slow(peers[life].replica, step, ratio), signals.Lagging(life)]

    def fail(self, text: str) -> None:
        self.end(Ending(0, "failed", text))
        self._finish({life: peer.replica for life, peer in self._roster.peers.items()})

    def _finish(self, members: dict[int, int]) -> None:
        self.over, self._finishers = True, members
        self._roster.round, self._roster.parked = None, set()
        self._bid_farewell(members)
        ending, leader = self._outcome, self._leader if self._leader in members else None
        self._leader = leader
        self._effects.append(signals.Over(ending.outcome, leader, tuple(members), ending.text))

    def _bid_farewell(self, members: dict[int, int]) -> None:
        for life in members.keys() - self.farewells.keys():
            plan = self._planner.farewell(self._outcome, leads=life == self._leader)
            self.farewells[life] = plan
            self._effects.append(Send(life, plan))
