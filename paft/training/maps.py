"""``job.map``: what an item runs under, what it may not do, and what replicas compare."""

import dataclasses
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from itertools import cycle, islice
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from paft.checkpoint.internal import CheckpointError, listing, values
from paft.collectives.digest import digest
from paft.compat.tensors import versions
from paft.control.shelf import parcel_of
from paft.control.stock import Memory
from paft.protocol.messages import Given
from paft.training.captured import generators_of
from paft.training.data import seeding
from paft.training.data.generators import fingerprint, reseed
from paft.training.data.search import Path
from paft.training.errors import JobError
from paft.training.state.attributes import spell
from paft.training.state.forward_writes import ParameterWrites, Statistics
from paft.training.state.settings import of_optimizers
from paft.training.state.tracker import Tracker
from paft.training.task import Task, decode, encode
from paft.training.tasks import Tasks

if TYPE_CHECKING:
    from paft.training.setup import Setup

SAMPLED = 16  # the first items of a map, which show whether its function repeats itself
_BEFORE_LOOP = 0

_Undoing = Callable[[], AbstractContextManager[None]]


class Trace(msgspec.Struct, frozen=True, array_like=True):
    """Digests of one map, which are kept with the gradients that may depend on it."""

    items: int
    results: int
    first: tuple[str, ...]


class Maps:
    def __init__(self, setup: "Setup") -> None:
        self._setup, self._state = setup, setup.state
        self.expected: Mapping[str, Trace] | None = None  # from before a rollback, on all ranks
        self._early: dict[str, Trace] = {}  # of the maps before the loop
        self._traces: dict[str, Trace] = {}
        self._repeatable: set[str] = set()  # though they gave other results than were expected
        self._place: object = None
        self._calls: Counter[str] = Counter()

    @property
    def traces(self) -> dict[str, Trace]:
        """Of the maps that the step under way may depend on."""
        return self._early | self._traces

    def end_step(self) -> None:
        self._traces, self.expected, self._repeatable = {}, None, set()

    def explain(self, before: Mapping[str, Trace]) -> bool:
        """Whether the step may differ from then, as a function does not repeat its answers."""
        return any(
            was.items == now.items and was.results != now.results and key not in self._repeatable
            for key, now in self.traces.items()
            if (was := before.get(key))
        )

    def run(
        self, tasks: Tasks, function: Callable[[Any], Any], items: Sequence[Any], name: str = ""
    ) -> list[Any]:
        """Calls of each ``name`` are counted apart."""
        if not callable(function):
            raise TypeError(f"job.map() takes a function and then its items, not {function!r:.80}")
        step, phase = tasks.position()
        if self._place != (place := (tasks.in_loop and tasks.holds, step, phase)):
            self._place, self._calls = place, Counter()
        self._calls[name] += 1
        key, setup = f"map {name} {phase} {self._calls[name]}", self._setup
        seed = seeding.derive(setup.source.seed, key, step)
        undone, exact = self._undoing(tasks.in_loop), setup.settings.exact
        # Only in the loop are replicas known to hold one state.
        weights = None if tasks.in_loop else digest(self._tensors())
        basis = 0 if weights is None else (seed >> 1) ^ weights
        given = Given(len(items), _fingerprint(items, exact=exact), basis)
        captured = generators_of(function)

        def compute(task: Task, item: int) -> Memory:
            task.progress()
            before = _fingerprint(own := items[item : item + 1], exact=exact)
            try:
                with (
                    self._isolated(undone),
                    self._seeded(seeding.derive(seed, "item", item), captured),
                    self._passes_as_progress(task),
                ):
                    data = task.encode(function(items[item])) if items else encode(None)
                if _fingerprint(own, exact=exact) != before:
                    raise JobError(
                        "the function of job.map has changed its item, which other replicas keep "
                        "as it was; change a copy, such as copy.deepcopy(item), and return that"
                    )
                return data
            except Exception as error:
                error.add_note(f"in item {item} of job.map")
                raise

        with tasks.mapping(key, given) as task:
            for item in task:
                start = time.perf_counter()
                task.done[item] = compute(task, item)
                task.note_item(time.perf_counter() - start)
            if len(task.results) != max(len(items), 1):
                raise JobError(
                    f"rank {setup.env.rank} calls job.map with {len(items)} items, and rank 0 with "
                    f"{len(task.results)}; every rank must pass the same items"
                )
            if weights is not None and weights != digest(self._tensors()):
                _refuse(["a parameter"])
            digests = task.digests
            trace = Trace(given.digest, _hash(digests), tuple(digests[:SAMPLED]))
            (self._early if phase == _BEFORE_LOOP else self._traces)[key] = trace
            was = None if self.expected is None else self.expected.get(key, trace)
            if was and self._repeats(was, trace, lambda item: compute(task, item)):
                self._repeatable.add(key)
            with task.unhurried():
                return [decode(each) for each in task.results[: len(items)]]

    def _repeats(self, was: Trace, now: Trace, compute: Callable[[int], Memory]) -> bool:
        """After a rollback most results are new. That is either chance or some missing state.

        A function that seldom strays could repeat itself by luck, so a few new ones show nothing.
        """
        gather = self._setup.ranks.gather
        new = [
            at
            for at, pair in enumerate(zip(was.first, now.first, strict=False))
            if len(set(pair)) > 1
        ]
        new = gather(new if was.items == now.items else [], list[int])[0]
        return 2 * len(new) > len(now.first) and all(
            gather(parcel_of(compute(at)).digest == now.first[at], bool)[0]
            for at in islice(cycle(new), SAMPLED)
        )

    @contextmanager
    def _seeded(self, seed: int, captured: Mapping[Path, Any]) -> Iterator[None]:
        """No heal carries a generator outside the state, so its own position must not count."""
        draws = self._setup.work.draws
        before = {path: fingerprint(each) for path, each in captured.items()}
        with seeding.preserved(), seeding.kept(captured.values()), ExitStack() as lent:
            seeding.seed_all(seed)
            draws.lend(seed)
            lent.callback(draws.end_batch)
            for path, generator in captured.items():
                if fingerprint(generator) == before[path]:  # or the state has lent it
                    reseed(generator, seeding.derive(seed, repr(path)))
            yield

    @contextmanager
    def _isolated(self, undone: _Undoing) -> Iterator[None]:
        """Only one replica computes an item, so it must leave no trace there."""
        state, parameters = self._state, self._state.parameters
        before, settings = versions(parameters), of_optimizers(state.inventory)
        with undone(), _gradients_aside(parameters):
            yield
        now = of_optimizers(state.inventory)
        _refuse([f"the {name}" for name, text in settings.items() if now.get(name) != text])
        changed = zip(parameters, before, versions(parameters), strict=True)
        keys = (state.inventory.keys.get(p) for p, old, new in changed if old != new)
        _refuse([spell(key) if key else "a parameter" for key in keys])

    def _undoing(self, in_loop: bool) -> _Undoing:
        """Accept the state as it is now. Every replica does, whether or not it gets an item."""
        state, inventory = self._state, self._state.inventory
        if in_loop:
            state.tracker.settle()
            return partial(
                self._writes_undone, state.tracker, state.statistics, state.parameter_writes
            )
        # The job follows the state only in its loop.
        inventory.take_stock()
        tracker, statistics = Tracker(lambda *_: None), Statistics(inventory.modules.values())
        tracker.follow(inventory.modules | inventory.others, inventory.named())
        return partial(self._writes_undone, tracker, statistics, ParameterWrites({}, lambda: None))

    @contextmanager
    def _writes_undone(
        self, tracker: Tracker, statistics: Statistics, writes: ParameterWrites
    ) -> Iterator[None]:
        """A forward pass may write buffers and caches, and a function may set a mode."""
        before = statistics.copy()
        writes.begin_step((), survey=False)
        try:
            yield
            changed, written = list(writes.take()), tracker.take()
        finally:
            writes.end_step()
        statistics.load(before)
        changed += [key for key in written if key[0] in self._state.inventory.others]
        _refuse(list(map(spell, changed)))

    @contextmanager
    def _passes_as_progress(self, task: Task) -> Iterator[None]:
        """Wrappers call what they wrap, but hardly a pass leaves out the first layer."""

        def moved(*_: object) -> None:
            if not torch.compiler.is_compiling():
                task.progress()

        with ExitStack() as hooks:
            for root in self._state.inventory.roots.values():
                layers = (m for m in root.modules() if list(m.parameters(recurse=False)))
                for module in {root, next(layers, root)}:
                    if not isinstance(module, torch.jit.ScriptModule):
                        hooks.callback(module.register_forward_pre_hook(moved).remove)
            yield

    def _tensors(self) -> list[torch.Tensor]:
        return [p.detach() for p in self._state.parameters if not torch.nn.parameter.is_lazy(p)]


@contextmanager
def _gradients_aside(parameters: Sequence[torch.Tensor]) -> Iterator[None]:
    """An item's backward pass would add to the step's gradient, on one replica."""
    before = [(each, each.grad, each.requires_grad) for each in parameters]
    for parameter in parameters:
        parameter.grad = None
    try:
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            yield
    finally:
        for parameter, gradient, trains in before:
            parameter.grad, parameter.requires_grad = gradient, trains


def _refuse(changed: list[str]) -> None:
    if changed:
        raise JobError(
            f"the function of job.map has changed {listing(changed, most=3)}, though only one "
            "replica calls it. It must leave the weights and `state` as they are: return what it "
            "has found, and make the change after the inner loop"
        )


def _fingerprint(items: Sequence[Any], *, exact: bool) -> int:
    """Of what is plain in them. A GPU may round the same numbers differently on each replica."""

    def other(value: Any, path: str) -> Any:
        if isinstance(value, torch.Tensor):
            rounded = not (exact or value.is_cpu) and value.is_floating_point()
            plain = type(value) is torch.Tensor and value.layout is torch.strided
            return digest([value.detach()]) if plain and not (rounded or value.is_nested) else 0
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return xxh3_64_intdigest(value.tobytes())
        if isinstance(value, Mapping | tuple):
            return values.encode(dict(value) if isinstance(value, Mapping) else [*value], "", other)
        if dataclasses.is_dataclass(value):
            fields = [getattr(value, each.name, 0) for each in dataclasses.fields(value)]
            return values.encode(fields, path, other)
        return None

    with suppress(CheckpointError, RecursionError):
        return _hash(values.encode(list(items), "", other))
    return 0


def _hash(value: object) -> int:
    return xxh3_64_intdigest(msgspec.json.encode(value)) >> 1
