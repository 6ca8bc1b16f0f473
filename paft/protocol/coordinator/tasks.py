"""Hands out work between steps, such as a map or an evaluation, and tells everyone the results.

Nothing here is stored. Members keep what they have made or were told for as long as the coordinator
does, and bring it to a new one. A parcel is only a label here: its bytes lie on members' shelves.
"""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from paft.events import Cause
from paft.protocol.coordinator.rounds import Round
from paft.protocol.coordinator.state import CoordinatorState, Peer, Send
from paft.protocol.history import StateId
from paft.protocol.messages import BEFORE_LOOP, Claim, Given, Grant, Label, Parcel, Status
from paft.timing import LAST_SILENCE, LONG_WAIT


class _Task:
    def __init__(self, claim: Claim, epoch: int, numbers: Iterator[int]) -> None:
        self.claim, self._numbers = replace(claim, results={}), numbers
        self.results: dict[int, Label] = {}
        self.missing = OrderedDict.fromkeys(range(claim.count))  # a dict finds its first key slowly
        self.told: set[int] = set()  # the lives that may go on with the results
        self.first = self.version = epoch, next(numbers)
        self._holders: dict[int, list[int]] = {}  # of each parcel, its maker first
        self._keepers: list[int] = []  # those that have all parcels
        self._lives: set[int] = set()  # in either
        self._makers: set[int] = set()  # those whose weights it stands on

    def rebase(self, life: int, claim: Claim, serves: Callable[[int], bool]) -> None:
        """Outside the loop weights may differ. If those that count are lost, others take over."""
        if not any(map(serves, self._makers)):
            self.claim = replace(self.claim, given=claim.given)
        if claim.given == self.claim.given:
            self._makers.add(life)

    def add(self, life: int, claim: Claim) -> None:
        """An item may be made twice, with two results. The first stands."""
        for item, label in claim.results.items():
            self.missing.pop(item, None)
            if self.results.setdefault(item, label) == label and isinstance(label, Parcel):
                holders = self._holders.setdefault(item, [])
                holders += [k for k in (life, claim.copies.get(item, life)) if k not in holders]
                self._lives.update(holders)

    def adopt(self, life: int, kept: Claim) -> None:
        """The member has gone on with these results, so they stand."""
        if kept.results != self.results:
            self.results, self._holders, self._keepers = {}, {}, []
            self._change()
            self.add(life, replace(kept, copies={}))
        self._keep(life)

    def drop_lost(self, serves: Callable[[int], bool]) -> None:
        """Whoever goes on with a result keeps it, so no member that lives has used a lost one."""
        if not (lost := set(itertools.filterfalse(serves, self._lives))):
            return
        self._lives -= lost
        self._keepers = [life for life in self._keepers if life not in lost]
        for item, holders in list(self._holders.items()):
            holders[:] = [life for life in holders if life not in lost]
            if not (holders or self._keepers):
                del self.results[item], self._holders[item]
                self.missing[item] = None
                self._change()

    def answer(self, life: int, claim: Claim, grant: Grant, shelves: dict[int, str]) -> Grant:
        grant = replace(grant, results=tuple(self.results[item] for item in range(claim.count)))
        if self._holders and not (claim.fetched and claim.version == self.version):
            lives = ((item, holders or self._keepers) for item, holders in self._holders.items())
            return replace(grant, sources={item: shelves[each[0]] for item, each in lives})
        self._keep(life)
        self.told.add(life)
        return grant

    def _keep(self, life: int) -> None:
        if life not in self._keepers:
            self._keepers.append(life)
            self._lives.add(life)

    def _change(self) -> None:
        self.version = self.version[0], next(self._numbers)


class Tasks:
    def __init__(self) -> None:
        self._tasks: dict[str, _Task] = {}
        self._claims: dict[int, Claim] = {}  # by life
        self._granted: dict[int, tuple[int, ...]] = {}
        self._shelves: dict[int, str] = {}
        self._freed: dict[int, list[str]] = {}  # tasks that the life is yet to be told to forget
        self._swept: StateId | None = None
        self._numbers = itertools.count(1)

    def take(self, state: CoordinatorState, status: Status, now: float) -> Iterator[Send]:
        life, claim = status.life, status.claim
        state.maps.hear(status, state.round, state.config.replicas, now)
        self._shelves[life] = status.shelf or self._shelves.get(life, "")
        for kept in status.kept:
            self._task(state, kept).adopt(life, kept)
        last = self._claims.pop(life, None)
        if claim and not claim.open:
            self._granted[life] = claim.doing
        elif not (claim and last) or (claim.task, claim.serial) != (last.task, last.serial):
            self._granted.pop(life, None)
        if claim:
            self._claims[life] = claim
        if state.awaited:  # they may bring results
            return
        self._forget(state, last)
        if claim and claim.count and self._agrees(state, status, claim, now):
            yield from self._serve(state, life, claim, now)
        elif claim and claim.open and not (claim.count or self._is_needed(state, life, claim)):
            yield Send(life, Grant(state.epoch, claim.serial, task=claim.task))
        self._note_place(state, life, now)

    def has_work_for_joiners(self, state: CoordinatorState, round_: Round) -> bool:
        """Whether a map before the step's batches has items that nobody has begun."""
        if not (round_.capture and round_.kind == "train" and round_.state) or state.ending:
            return False
        here = round_.state.id, 2 * round_.step - 1
        return any(
            task.claim.given and len(task.missing) > len(self._at_work(state, name)) > 0
            for name, task in self._tasks.items()
            if task.missing and (task.claim.holds, task.claim.place) == here
        )

    def _task(self, state: CoordinatorState, claim: Claim) -> _Task:
        if claim.task not in self._tasks:
            self._tasks[claim.task] = _Task(claim, state.epoch, self._numbers)
        return self._tasks[claim.task]

    def _agrees(self, state: CoordinatorState, status: Status, claim: Claim, now: float) -> bool:
        """Whether it may take part. The first that can be trusted says what a map's items are."""
        life, round_, task = status.life, state.round, self._tasks.get(claim.task)
        if not claim.given:
            return True
        early, joins = claim.place == BEFORE_LOOP, bool(round_ and life in round_.pending)
        if not task:
            if claim.lasting and not claim.open:  # its basis may be of another rank's shards
                return False
            return not (_defers_early(state, claim) if early else joins and _may_come(state, claim))
        assert task.claim.given
        if not (what := _difference(task.claim.given, claim.given)):
            return True
        text = f"replica {status.replica} calls job.map with {what}"
        is_new = (early and state.began) or (joins and round_ and not state.is_opening(round_))
        if not is_new:
            state.end(claim.holds[1] if claim.holds else 0, "failed", text)
        cause = Cause("differs" if is_new else "error", text, step=round_.step if round_ else None)
        state.dismiss(life, cause, now, status.replica)
        return False

    def _serve(
        self, state: CoordinatorState, life: int, claim: Claim, now: float
    ) -> Iterator[Send]:
        is_new, task = claim.task not in self._tasks, self._task(state, claim)

        def serves(each: int) -> bool:
            return each == life or _serves(state, each, claim)

        task.drop_lost(serves)
        if claim.open and claim.lasting:
            task.rebase(life, claim, serves)
        was_missing = bool(task.missing)
        task.add(life, claim)
        at_work = self._at_work(state, claim.task)
        for each in at_work if is_new or (was_missing and not task.missing) else [life]:
            own = self._claims[each]
            if own.open and not (own.given and _difference(task.claim.given, own.given)):
                if grant := self._grant(state, each, task, at_work):
                    yield Send(each, grant)
                self._note_place(state, each, now)

    def _grant(
        self, state: CoordinatorState, life: int, task: _Task, at_work: list[int]
    ) -> Grant | None:
        claim = self._claims[life]
        grant = Grant(state.epoch, claim.serial, version=task.version, task=claim.task)
        if not task.missing:
            freed = tuple(self._freed.pop(life, ()))
            return task.answer(life, claim, replace(grant, freed=freed), self._shelves)
        if (claim.version or task.first) != task.version:  # it may have a copy of what is missing
            return replace(grant, recount=True)
        if not (items := self._granted.get(life) or self._free(state, life, task, at_work)):
            return None
        self._granted[life] = items
        in_loop = claim.for_leader and claim.place != BEFORE_LOOP and life in state.members()
        if in_loop and state.leader not in state.intact():
            state.choose_leader([life])
        peers = (at_work if claim.lasting else state.members()) if claim.given else ()
        keepers = {k: at for k in peers if k != life and (at := self._shelves.get(k))}
        return replace(grant, items=items, keepers=keepers, leads=in_loop and life == state.leader)

    def _note_place(self, state: CoordinatorState, life: int, now: float) -> None:
        claim = self._claims.get(life)
        task = self._tasks.get(claim.task) if claim else None
        if not (claim and claim.given and not claim.lasting) or life in state.gone:
            state.maps.place(life, now, inside=False)
            return
        item = next(iter(self._granted.get(life, ())), None)
        state.maps.place(life, now, inside=not (task and life in task.told), item=item)

    def _forget(self, state: CoordinatorState, last: Claim | None) -> None:
        """A task goes when all members have passed it, as they have once the next step commits."""
        if state.round and (now := state.round.state) and now.id != self._swept:
            self._swept, self._freed = now.id, {}
            self._tasks = {
                name: task
                for name, task in self._tasks.items()
                if not task.claim.is_stale(state.job, now.id) or self._at_work(state, name)
            }
        # Joiners may still come to a task that precedes a step's batches.
        if not last or last.lasting or (state.round and last.place % 2):
            return
        task = self._tasks.get(last.task)
        if task and task.told.issuperset(_present(state)) and not self._at_work(state, last.task):
            del self._tasks[last.task]
            for life in task.told:
                self._freed.setdefault(life, []).append(last.task)

    def _at_work(self, state: CoordinatorState, task: str) -> list[int]:
        for life in self._claims.keys() & state.gone:
            del self._claims[life]
        return [life for life, claim in self._claims.items() if claim.task == task]

    def _is_needed(self, state: CoordinatorState, life: int, claim: Claim) -> bool:
        """Whether another replica may yet come for what lies on this one's shelf."""
        if claim.job != state.job:
            return False
        now = state.peers[life].heard
        peers = filter(None, map(state.peers.get, _present(state)))
        return any(
            not _is_done(peer) and now - peer.heard < LAST_SILENCE and now - peer.moved < LONG_WAIT
            for peer in peers
        )

    def _free(
        self, state: CoordinatorState, life: int, task: _Task, at_work: list[int]
    ) -> tuple[int, ...]:
        """A death costs what was granted. Other tasks than maps go out in ever smaller runs."""
        claim = self._claims[life]
        if claim.given != task.claim.given or _defers(state, life, claim):
            return ()
        taken = set[int]().union(*(self._granted.get(k, ()) for k in at_work))
        share = -(-(len(task.missing) - len(taken)) // (2 * max(len(at_work), len(state.intact()))))
        free = (item for item in task.missing if item not in taken)
        return tuple(itertools.islice(free, 1 if claim.given else max(share, 1)))


def undo_spoiled(state: CoordinatorState, now: float) -> None:
    """Every member has the results of one that was found wrong, so none may commit this step."""
    cause = state.maps.spoil(None)
    if cause and cause.kind != "differs":
        state.dismiss_all(now)
    elif cause and state.round:  # restarted replicas would all differ in that way
        text = f"a restarted replica has made results of job.map, but {cause.text}"
        state.end(state.round.step - (state.round.kind == "train"), "failed", text)


def _difference(first: Given | None, other: Given) -> str:
    assert first
    advice = "every replica must make the same calls, with the same items"
    if first.length != other.length:
        return f"{other.length} items, and another with {first.length}; {advice}"
    if first.digest != other.digest:
        return f"other items than its peers; {advice}, so derive them from step.number or `state`"
    return ""


def _defers_early(state: CoordinatorState, claim: Claim) -> bool:
    lost = bool(state.gone) if state.leader is None else state.leader in state.gone
    return not (claim.leads or lost or (state.job, state.began) > (claim.job, False))


def _defers(state: CoordinatorState, life: int, claim: Claim) -> bool:
    """Whether the task is for others, who may yet come to it."""
    if claim.place == BEFORE_LOOP:
        return claim.for_leader and _defers_early(state, claim)
    if claim.job != state.job:
        return False
    done = life in state.final_plans and state.final_plans[life].outcome == "done"
    if claim.for_leader and done:  # a lost leader is started again
        leader = state.peers.get(-1 if state.leader is None else state.leader)
        return not (claim.leads or (leader and _is_done(leader)))
    intact = state.intact()
    if claim.for_leader:
        is_next = life == state.leader and life in intact
        return not is_next and _may_come(state, claim, [k for k in intact if k == state.leader])
    if not (state.round and intact and life in state.members()):
        return False
    # One sync group's weights answer for all.
    group = state.groups.split(intact)[0]
    return len(state.groups.split([group[0], life])) > 1 and _may_come(state, claim, group)


def _may_come(state: CoordinatorState, claim: Claim, lives: list[int] | None = None) -> bool:
    """Whether one of these, by default the intact members, has not gone past the task."""
    peers = (state.peers[life] for life in (state.intact() if lives is None else lives))
    return any(peer.status.place <= claim.place for peer in peers)


def _present(state: CoordinatorState) -> list[int]:
    members = state.members() or dict(state.record().members)
    return [life for life in members if life not in state.gone]


def _is_done(peer: Peer) -> bool:
    """Its script has come to the end of the job's block."""
    return peer.status.closed or bool(peer.status.claim and not peer.status.claim.count)


def _serves(state: CoordinatorState, life: int, claim: Claim) -> bool:
    """Whether its shelf can be reached. Once the job is over, lives end without being lost."""
    if not (state.over and claim.job <= state.job):
        return life not in state.gone
    peer = state.peers.get(life)
    return bool(peer and not peer.status.closed and life in _present(state))
