"""Who is at which item of a map, and where the time of a step's maps has gone."""

from paft.events import Cause
from paft.protocol.coordinator.rounds import Round
from paft.protocol.history import StateId
from paft.protocol.messages import Status
from paft.protocol.votes import TrainVote


class MapTime:
    """Its sums are in seconds of one replica, since the job came to its present state."""

    def __init__(self) -> None:
        self.before_batches = False  # the script maps there, where a joiner could help
        self.longest = self._longest = 0.0  # of the items of committed steps, and of all
        self._made: dict[int, float] = {}  # by life: the seconds of the items that it has made
        self._spoiled: Cause | None = None  # why a member that has made results was dismissed
        self._state: StateId | None = None
        self._inside: set[int] = set()
        self._items: dict[int, tuple[int, float]] = {}  # by life, with the time of its grant
        self._present = self._absent = self._redone = 0.0
        self._now, self._missing = 0.0, 0

    def hear(self, status: Status, round_: Round | None, replicas: int, now: float) -> None:
        self._pass(now)
        if (state := round_.state.id if round_ and round_.state else None) != self._state:
            self._state, self._made = state, {}
            self._present = self._absent = self._redone = 0.0
        self._missing = max(replicas - len(round_.shares) + len(round_.joiners), 0) if round_ else 0
        if (claim := status.claim) and claim.given and not claim.lasting and claim.place % 2:
            self.before_batches = True
        if status.made and status.made.state == state:
            self._made[status.life] = status.made.seconds

    def place(self, life: int, now: float, *, inside: bool, item: int | None = None) -> None:
        self._pass(now)
        (self._inside.add if inside else self._inside.discard)(life)
        known, since = self._items.pop(life, (None, now))
        if known != item:
            self._longest, since = max(self._longest, now - since), now
        if item is not None:
            self._items[life] = item, since

    def spoil(self, cause: Cause | None) -> Cause | None:
        """Return the cause before."""
        before, self._spoiled = self._spoiled, cause
        return before

    def is_at_item(self, life: int) -> bool:
        return life in self._items

    def lose(self, life: int, now: float) -> int | None:
        """Return the item that goes with it."""
        self._pass(now)
        self._inside.discard(life)
        item, since = self._items.pop(life, (None, now))
        self._redone += now - since
        return item

    def account(self, round_: Round, now: float, replicas: int) -> dict[str, float]:
        """The fields of a step's ``Committed``."""
        self._pass(now)
        self.longest = self._longest
        generating = sum(self._made.values())
        waiting = max(self._present - generating - self._redone, 0.0)
        # A joiner's short share is part of what its heal costs.
        votes = round_.votes_of(TrainVote).items()
        busy = [v.pace * len(round_.shares[k]) for k, v in votes if k not in round_.healed]
        waiting += max(busy, default=0.0) * len(busy) - sum(busy)
        sums = {"generating": generating, "waiting": waiting}
        sums |= {"redone": self._redone, "absent": self._absent}
        return {name: round(each / max(replicas, len(votes)), 6) for name, each in sums.items()}

    def _pass(self, now: float) -> None:
        seconds, self._now = now - self._now, now
        if self._inside:
            self._present += seconds * len(self._inside)
            self._absent += seconds * self._missing
