"""Hands out work between steps, such as an evaluation, and tells everyone the results.

Nothing here is stored: a new coordinator hands out again what it has not heard of.
"""

from collections.abc import Iterator

from paft.protocol.coordinator.state import CoordinatorState, Send
from paft.protocol.messages import Claim, Grant

_REMEMBERED = 16  # tasks, for members that come late


class Tasks:
    def __init__(self) -> None:
        self._results: dict[str, dict[int, tuple[bytes, ...]]] = {}
        self._claims: dict[int, Claim] = {}  # by life
        self._granted: dict[int, tuple[int, ...]] = {}

    def take(self, state: CoordinatorState, life: int, claim: Claim | None) -> Iterator[Send]:
        last = self._claims.pop(life, None)
        if not (claim and last) or (claim.task, claim.serial) != (last.task, last.serial):
            self._granted.pop(life, None)
        if not claim:
            return
        self._claims[life] = claim
        if claim.task not in self._results and len(self._results) >= _REMEMBERED:
            del self._results[next(iter(self._results))]
        results = self._results.setdefault(claim.task, {})
        known = len(results)
        for item, result in claim.results.items():
            results.setdefault(item, result)
        if len(results) == claim.count:
            whole = tuple(results[item] for item in range(claim.count))
            for each in self._at_work(state, claim.task) if known < claim.count else [life]:
                if self._claims[each].open:
                    yield Send(each, Grant(state.epoch, self._claims[each].serial, results=whole))
        elif claim.open and (items := self._granted.get(life) or self._free(state, life, claim)):
            self._granted[life] = items
            if claim.for_leader and state.leader not in state.intact():
                state.choose_leader([life])
            leads = claim.for_leader and life == state.leader
            yield Send(life, Grant(state.epoch, claim.serial, items, leads=leads))

    def _at_work(self, state: CoordinatorState, task: str) -> list[int]:
        for life in self._claims.keys() & state.gone:
            del self._claims[life]
        return [life for life, claim in self._claims.items() if claim.task == task]

    def _free(self, state: CoordinatorState, life: int, claim: Claim) -> tuple[int, ...]:
        """Ever smaller runs, so that all finish together, and a death costs little."""
        intact = preferred = state.intact()
        if claim.for_leader:
            preferred = [each for each in intact if each == state.leader]
        elif state.round and intact:  # under DiLoCo, one building's weights answer for all
            preferred = state.buildings.circles(intact)[0]
        defers = life not in preferred and (claim.for_leader or life in intact)
        if defers and any(state.peers[each].status.place <= claim.place for each in preferred):
            return ()
        at_work = self._at_work(state, claim.task)
        taken = set(self._results[claim.task]).union(*(self._granted.get(k, ()) for k in at_work))
        free = [item for item in range(claim.count) if item not in taken]
        return tuple(free[: -(-len(free) // (2 * max(len(at_work), len(intact))))])
