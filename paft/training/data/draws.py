"""Seeds what a script draws from: the global generators, and those in the job's state."""

from contextlib import ExitStack
from functools import cached_property
from typing import Any

from torch.utils.data import DataLoader, Dataset

from paft.checkpoint.internal import generators
from paft.training.data import seeding
from paft.training.data.generators import fingerprint, reseed
from paft.training.data.search import Search
from paft.training.data.source import DataSource
from paft.training.state.inventory import Inventory


class Draws:
    """A batch only borrows the state's generators, so outside it they are alike on all replicas."""

    def __init__(self, source: DataSource, inventory: Inventory) -> None:
        self._seed, self._where, self._inventory = source.seed, source.coordinates, inventory
        self._borrowed, self._searched, self._in_batches = ExitStack(), False, False
        self._began: dict[int, list[tuple[Any, Any, int]]] = {}  # by microbatch, if sequential

    def begin_step(self, number: int) -> None:
        self._began, self._in_batches, self._searched = {}, False, False
        seeding.seed_all(seeding.derive(self._seed, "step", number))

    def begin_batch(self, microbatch: int) -> None:
        self._searched &= self._in_batches  # a map's search came before some of the step's body
        self._in_batches = True
        where = self._where.data_rank, self._where.stage
        seeding.seed_all(value := seeding.derive(self._seed, "microbatch", microbatch, *where))
        if self._seed.now.sequential:
            self._repeat(microbatch)
        else:
            self.lend(value)

    def lend(self, value: int) -> None:
        """Until ``end_batch``, each generator draws what follows from its state and ``value``."""
        if held := self._held():
            self._borrowed.enter_context(seeding.kept(held))
            for generator in held:
                reseed(generator, seeding.derive(value, "state", fingerprint(generator)))

    def end_batch(self) -> None:
        self._borrowed.close()

    def commit(self, number: int) -> None:
        self._searched = False
        seeding.seed_all(seeding.derive(self._seed, "commit", number))

    def end(self) -> None:
        self._seed.end()

    @cached_property
    def _search(self) -> Search:
        others = (getattr(each, "whole", each) for each in self._inventory.others.values())
        holders = [*self._inventory.entries.values(), *(getattr(o, "__dict__", o) for o in others)]
        return Search(holders, skipped=(Dataset, DataLoader))

    def _held(self) -> list[Any]:
        if not self._searched:  # since the script's code last ran, which may have made one
            self._search.refresh()
            self._searched = True
        return list(self._search.found.values())

    def _repeat(self, microbatch: int) -> None:
        """Only a batch that comes again borrows them, to draw what it drew before."""
        now = [(each, generators.state_of(each), fingerprint(each)) for each in self._held()]
        for generator, state, before in self._began.setdefault(microbatch, now):
            if fingerprint(generator) != before:
                self._borrowed.enter_context(seeding.kept([generator]))
                generators.load(generator, state)
