"""What a step's batches write into the model, made into one change that every replica applies."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import msgspec

from paft.checkpoint.state import image
from paft.collectives.reduce import notes
from paft.collectives.transport.group import Group
from paft.training.state import forms, merging
from paft.training.state.forms import Form
from paft.training.state.merging import RULES, Rule, Write
from paft.training.state.owners import Key, Value, spell
from paft.training.state.train_state import TrainState

Run = tuple[int, ...]  # positions whose batches ran one after another, from the step's state
Pair = tuple[Run, Run]


class WriteReport(msgspec.Struct, array_like=True):
    """What a member tells its peers."""

    digest: int  # of the attributes and buffers that it began the step with
    leads: bool
    writes: bytes


class RunWrite(NamedTuple):
    run: Run
    member: int
    value: Value
    undone: bool


class Writes:
    """One step's. Each run of batches begins from the step's state, and is then undone."""

    def __init__(self, state: TrainState, *, exact: bool) -> None:
        self._state, self._exact = state, exact
        self._digest = state.tracker.digest
        self._own: dict[Key, list[tuple[Run, Value, bool]]] = {}
        self._all: dict[Key, list[RunWrite]] = {}
        self._bases: dict[Key, Sequence[Value]] = {}  # by member, where theirs differed
        self._source = 0
        self._tried: set[tuple[Key, Pair]] = set()
        self._given_up = {key for key, rules in state.rules.items() if not rules}
        self._only_last = {key for key, rules in state.rules.items() if rules == ["last"]}
        self.corrupt: dict[str, int] = {}  # digests of what must not differ, and does

    def collect(self, run: Run) -> None:
        for key, (value, undone) in self._state.take().items():
            own = self._own.setdefault(key, [])
            if undone and self._state.rules.get(key) != []:
                value = value._replace(form=merging.patch(self._state.value(key).form, value.form))
            if own and forms.same(own[-1][1], value):
                value = own[-1][1]  # so that it travels once
            own.append((run, value, undone))

    def note(self, *, leads: bool, first: Run | None) -> WriteReport:
        """``first`` is this member's first run, if it has the step's first batch."""
        wanted = {}
        for key, own in self._own.items():
            own = sorted(own, key=lambda each: each[0])
            if (rules := self._state.rules.get(key)) == []:
                own = [each for each in own if each[0] == first]
            elif rules in (["first"], ["last"]):
                own = own[:1] if rules == ["first"] else own[-1:]
            if own:
                wanted[key] = [(run, tuple(value), undone) for run, value, undone in own]
        return WriteReport(self._digest, leads, image.to_bytes(wanted) if wanted else b"")

    def gather(self, group: Group, near: Sequence[int], heard: Sequence[WriteReport]) -> None:
        """Take in the notes of ``near``, and find out more if they began with different values."""
        self._all, self._bases, self._tried, self.corrupt = {}, {}, set(), {}
        for member, note in enumerate(heard):
            for key, own in image.from_bytes(note.writes).items() if note.writes else ():
                writes = (
                    RunWrite(run, member, Value(*value), undone) for run, value, undone in own
                )
                self._all.setdefault(key, []).extend(writes)
        for written in self._all.values():
            written.sort(key=lambda each: each.run)
        self._source = next((member for member, note in enumerate(heard) if note.leads), 0)
        if len({note.digest for note in heard}) > 1:
            self._compare(group, near)

    def dispute(self) -> Pair | None:
        """Two runs whose order would show which rule holds, where that matters for this step."""
        for key, written in sorted(self._all.items(), key=lambda item: spell(item[0])):
            if len(written) > 1 and all(each.undone for each in written):
                if not self._results(key, written) and self._rules(key):
                    self._state.rules[key] = list(RULES)  # the one that was learnt no longer holds
                pairs = [*pairwise(written), *((written[0], each) for each in written[2:])]
                for one, other in pairs if _differ(self._results(key, written)) else ():
                    pair = one.run, other.run
                    if (key, pair) not in self._tried and _differ(self._results(key, (one, other))):
                        self._tried.add((key, pair))
                        return pair
        return None

    def experiment(self, pair: Pair) -> Iterator[Run]:
        """The caller runs each that is yielded. Learns from both orders of the two."""
        state, found = self._state, []
        for run in (pair[0], pair[1], pair[0] + pair[1], pair[1] + pair[0]):
            yield run
            found.append({key: value.form for key, (value, _) in state.take().items()})
        one, other, forth, back = found
        for key in sorted(one.keys() & other.keys(), key=spell):
            if rules := self._rules(key):
                base = state.value(key).form
                writes = [Write(base, one[key]), Write(base, other[key])]
                merged = {
                    rule: merging.merge(rule, base, writes)
                    + merging.merge(rule, base, writes[::-1])
                    for rule in rules
                }
                state.rules[key] = merging.best(merged, [forth.get(key, base), back.get(key, base)])
        self._give_up([key for key in self._all if state.rules.get(key) == []])

    def commit(self) -> None:
        values = {key: bases[self._source] for key, bases in self._bases.items()}
        for key in sorted(self._all, key=spell):
            self._state.rules.setdefault(key, list(RULES))
            values[key] = self._merged(key, self._all[key])
        self._state.put(values)

    def _merged(self, key: Key, written: Sequence[RunWrite]) -> Value:
        chosen = written[-1 if key in self._only_last else 0]
        form = chosen.value.form
        if not all(each.undone for each in written):
            if self._exact:
                self._state.warn(
                    f"a batch wrote {spell(key)} before paft had a copy of it, so this one step "
                    "may depend on who computed what; later steps will not"
                )
        elif len(written) > 1 and self._rules(key):
            if results := self._results(key, written):
                rule, form = next(iter(results.items()))
                chosen = written[0 if rule == "first" else -1]
            else:
                self._give_up([key])
        form = merging.unpatch(self._base(key, chosen.member), form)
        return Value(chosen.value.kind, form, all(each.value.in_place for each in written))

    def _rules(self, key: Key) -> Sequence[Rule]:
        return self._state.rules.get(key, RULES)

    def _base(self, key: Key, member: int) -> Form:
        return (self._bases[key][member] if key in self._bases else self._state.value(key)).form

    def _results(self, key: Key, written: Sequence[RunWrite]) -> dict[Rule, Form]:
        """What each rule that may hold would make of these."""
        base = self._base(key, self._source)
        writes = [Write(self._base(key, each.member), each.value.form) for each in written]
        where, few, writes = merging.narrow(base, writes)
        results: dict[Rule, Form] = {}
        for rule in self._rules(key):
            for form in merging.merge(rule, few, writes):
                results[rule] = form if where is None else ("paft:patch", where, form)
        return results

    def _give_up(self, keys: Sequence[Key]) -> None:
        """A module's values belong together, so all of them then come from one batch."""
        state = self._state
        paths = {path for path, _ in keys if not state.tracker.owners[path].is_dict}
        keys = sorted({*keys, *(key for key in self._all if key[0] in paths)}, key=spell)
        state.rules.update({key: [] for key in keys})
        kept = "the first microbatch of each step" if self._exact else "one replica"
        new = (key for key in keys if key not in self._given_up)
        for path, same in groupby(sorted(new, key=repr), lambda key: key[0]):
            owner, names = state.tracker.owners[path], [name for _, name in same]
            state.warn(
                f"batches write {owner.spell(names)} in a way that depends on the batches before "
                f"them. What {kept} writes is kept, as for BatchNorm, and the rest is dropped",
                ("sequential", type(owner.holder), *names),
            )
        self._given_up.update(keys)

    def _compare(self, group: Group, near: Sequence[int]) -> None:
        state, tracker = self._state, self._state.tracker
        state.settle(thorough=True)
        digests: list[Mapping[Key, Any]] = exchange(group, tracker.digests(), near)
        keys = {key for each in digests for key in each}
        held = {key: [each.get(key, 0) for each in digests] for key in sorted(keys, key=spell)}
        odd = [key for key, values in held.items() if None not in values and len(set(values)) > 1]
        everyone = exchange(group, ([tuple(state.value(key)) for key in odd], state.rules), near)
        state.rules = everyone[self._source][1]
        for at, key in enumerate(odd):
            bases = self._bases[key] = [
                Value(*values[at])._replace(in_place=False) for values, _ in everyone
            ]
            if self._exact and {base.kind for base in bases} & {"buffer", "extra"}:
                self.corrupt[spell(key)] = held[key][near.index(group.index)]
            elif state.rules.get(key) != ["last"]:
                state.warn(
                    f"replicas began a step with different values of {spell(key)}, and go on with "
                    "the leader's. If training depends on it, change it alike on every replica",
                    ("differs", type(tracker.owners[key[0]].holder), key[1]),
                )


def exchange(group: Group, value: object, members: Sequence[int] = ()) -> list[Any]:
    """The value of each of ``members``, or of all. They all call it."""
    return list(map(image.from_bytes, notes.exchange(group, image.to_bytes(value), members)))


def _differ(results: Mapping[Rule, Form]) -> bool:
    return any(not forms.same(one, other) for one, other in pairwise(results.values()))
