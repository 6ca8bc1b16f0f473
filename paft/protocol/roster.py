"""Membership: who is present, who is in the round, and who must go."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from paft import events
from paft.events import Cause
from paft.protocol import signals
from paft.protocol.messages import Dismiss, Order
from paft.protocol.peers import HangDetector, Peer
from paft.protocol.rounds import Round

LAST_SILENCE = 30.0  # seconds to wait for the last intact replica's host, before a rollback
UPLOAD_WAIT = 60.0  # seconds for which a retirement waits for that replica's upload


@dataclass(frozen=True)
class Send:
    life: int
    order: Order


Effect = Send | signals.ToSupervisor | events.AnyEvent


class Roster:
    def __init__(self, epoch: int, effects: list[Effect]) -> None:
        self._epoch, self._effects = epoch, effects
        self.peers: dict[int, Peer] = {}
        self.round: Round | None = None
        self.parked: set[int] = set()  # stopped at the round's state while others go on
        self.closer: int | None = None  # leads the script's ending
        self.unstored = False  # a checkpoint was lost with its keeper
        self.gone: set[int] = set()
        self.silent: dict[int, tuple[signals.Silent, float]] = {}
        self.retiring: dict[int, tuple[str, float]] = {}
        self.losses: list[Cause] = []  # of members, for the coordinator to take

    def in_order(self, lives: set[int]) -> list[int]:
        return sorted(lives, key=lambda life: (self.peers[life].replica, life))

    def replicas(self, lives: Iterable[int]) -> dict[int, int]:
        return {life: self.peers[life].replica for life in lives}

    def newcomers(self) -> list[int]:
        """Those that wait for their first plan."""
        busy = self.round.shares if self.round else {}
        return self.in_order(
            {
                life
                for life, peer in self.peers.items()
                if peer.status.heard is None and life not in busy and life not in self.silent
            }
        )

    def intact(self) -> list[int]:
        if not self.round or self.round.kind == "restore":
            return [] if self.closer is None or self.closer in self.gone else [self.closer]
        return self.round.intact + sorted(self.parked)

    def is_last(self, life: int) -> bool:
        """Whether the job would have to roll back without it."""
        intact = self.intact()
        return life in intact and all(each == life or each in self.silent for each in intact)

    def lose(self, life: int, replica: int, cause: Cause, now: float) -> None:
        if life in self.gone:
            return
        member = bool(self.round and life in self.round.shares)
        step = self.round.step if self.round else cause.step or 0
        self._effects.append(events.ReplicaLost(replica, life, step, cause, member))
        if member:
            assert self.round
            if life not in self.round.joiners:
                self.losses.append(cause)
            self.unstored |= self.round.keepers.get(life) == "storage" or self.peers[life].uploading
            self.round.remove(life, now)
        self.gone.add(life)
        self.parked.discard(life)
        for table in self.peers, self.silent, self.retiring:
            table.pop(life, None)

    def dismiss(self, life: int, cause: Cause, now: float, replica: int | None = None) -> None:
        self.lose(life, self.peers[life].replica if replica is None else replica, cause, now)
        self._effects.append(Send(life, Dismiss(self._epoch, cause.text)))
        self._effects.append(signals.Dismissed(life, cause))

    def dismiss_all(self, now: float) -> None:
        """Only survivors stay in the loop, and a rollback has none."""
        assert self.round
        for life in [*self.round.shares, *self.parked]:
            self.dismiss(life, Cause("rollback", "the job rolls back"), now)

    def dismiss_silent(self, now: float) -> None:
        for life, (signal, since) in list(self.silent.items()):
            if not self.is_last(life) or now - since >= LAST_SILENCE:
                self.dismiss(life, signal.cause, now, signal.replica)

    def dismiss_hung(self, watch: HangDetector, now: float) -> None:
        assert self.round
        for life in [*self.round.shares, *self.parked]:
            peer, step = self.peers[life], self.round.step
            if watch.hang(peer, step, now, last=False):  # noqa: SIM102
                if cause := watch.hang(peer, step, now, last=self.is_last(life)):
                    self.dismiss(life, cause, now)

    def dismiss_severed(self, pairs: tuple[tuple[int, int], ...], now: float) -> None:
        while cut := [pair for pair in pairs if all(life in self.peers for life in pair)]:
            counts = Counter(life for pair in cut for life in pair)
            victim = self.most_expendable(counts)
            if victim is None:
                return
            other = next(a + b - victim for a, b in cut if victim in (a, b))
            text = f"cannot reach replica {self.peers[other].replica}"
            self.dismiss(victim, Cause("link", text), now)

    def most_expendable(self, suspicion: Counter[int]) -> int | None:
        intact = self.intact()
        return max(
            (life for life in suspicion if not self.is_last(life)),
            key=lambda life: (suspicion[life], life not in intact, life),
            default=None,
        )

    def retire(self, needed: int, now: float) -> list[int]:
        """At a commit: let those go that the job can spare, and return the other members."""
        assert self.round
        members = self.round.shares
        for life, (reason, since) in list(self.retiring.items()):
            if life not in members or len(members) <= needed or self.is_last(life):
                continue
            if not self.peers[life].uploading or now - since >= UPLOAD_WAIT:
                del members[life]  # its part in the step is done, so this is no loss to the step
                self.dismiss(life, Cause("drain", reason), now)
        return list(members)
