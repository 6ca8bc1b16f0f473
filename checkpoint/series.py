"""A `Checkpointer`'s saves, one after another: the branch of each, and its way to the writer."""

import contextlib
import logging
import secrets
from collections.abc import Callable
from typing import NamedTuple

import torch.distributed as dist
from msgspec.structs import replace

from .errors import CheckpointError, VanishedError
from .memory.buffers import Buffer
from .outcomes import Waits
from .rollcall import AbsentError, RollCall
from .state.layout import StateLayout
from .store import finite, lineage
from .store.finite import Role
from .store.format import Branch, Name
from .store.lineage import Lineage
from .store.retention import Retention
from .store.storage import Storage
from .write.client import Writer
from .write.saver import Save, WriterSettings

# For so long rank 0's script may wait on a first save that the other ranks have not called. They
# are then most likely in a collective that waits for it.
ALONE_SECONDS = 25.0
ALONE = "rank-0-alone"

Start = tuple[Branch, Lineage]

logger = logging.getLogger("paft.checkpoint")


class Staged(NamedTuple):
    step: int
    layout: StateLayout
    roles: dict[str, Role]
    buffer: Buffer


class History:
    """Where the next save stands among the directory's checkpoints."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._branch: Branch | None = None
        self._last: Name | None = None
        self.lineage: Lineage | None = None

    def restored(self, name: Name | None, seen: Lineage) -> None:
        if name != self._last or self._branch is None:
            self._branch, self._last, self.lineage = None, name, seen

    def next(self, step: int, agree: Callable[[Callable[[], Start]], Start]) -> Start:
        """Begin a branch at the first save, after going back, and when a step is repeated."""
        parent = (self._last.branch, self._last.step) if self._last else (None, 0)

        def begin() -> Start:
            # After a restore, what has appeared since must not be taken for this run's past.
            seen = self.lineage or lineage.survey(self._storage)[1]
            return Branch(secrets.token_hex(4), seen.serial + 1, *parent), seen

        if self._branch is None or self.lineage is None:
            self._branch, self.lineage = agree(begin)
        elif step <= parent[1]:
            # The name rises and the serial stays, so that a later run remains ahead of this one.
            stem, _, count = self._branch.name.partition("-")
            name = f"{stem}-{int(count or 0) + 1:09d}"
            self._branch = Branch(name, self._branch.serial, *parent)
        self._last = Name.of(self._branch, step)
        return self._branch, self.lineage


class Series:
    """The upload thread makes its saves. `roll` is None for a single rank."""

    def __init__(
        self,
        storage: Storage,
        settings: WriterSettings,
        history: History,
        roll: RollCall | None,
        waits: Waits,
    ) -> None:
        self._storage = storage
        self._settings = settings
        self._history = history
        self._roll = roll
        self._waits = waits
        self._writer = Writer(storage, settings)
        self._interrupted = False

    def start(self) -> None:
        self._writer.start()

    def meet_in(self, group: "dist.ProcessGroup") -> None:
        """While no save is under way: follow a script that has made its process group anew."""
        if self._roll is not None and self._roll.group() is not group:
            self._roll = RollCall.for_saves(group)

    def interrupt(self) -> None:
        self._interrupted = True
        self._writer.interrupt()

    def stop(self) -> None:
        self._writer.stop()

    def save(self, staged: Staged) -> None:
        step, descriptor = staged.step, staged.buffer.fileno()
        whole = all(shard.tensor.split is None for shard in staged.layout.shards)
        try:
            branch, seen = self._next(step, may_be_alone=whole)
        except AbsentError as error:
            if self._settings.rank or not whole or self._interrupted:
                raise
            raise AbsentError(f"{error}. {self._save_alone(staged)}") from None
        request = Save(branch, step, {}, staged.layout, staged.roles, seen)
        try:
            try:
                saved = self._writer.save(request, descriptor)
            except VanishedError as error:  # A script may remove its checkpoints, and save more.
                logger.warning("%s. Step %d is stored there alone", error, step)
                request = replace(request, lineage=replace(seen, stored=False))
                saved = self._writer.save(request, descriptor)
        except CheckpointError:
            self._announce(branch, step)
            raise
        self._history.lineage = replace(seen, stored=True)
        if saved.non_finite:
            logger.warning("%s", finite.describe(step, saved.non_finite))

    def pass_over(self, step: int) -> None:
        """This rank has nothing to store for `step`."""
        with contextlib.suppress(CheckpointError):
            self._announce(self._next(step, may_be_alone=True)[0], step)

    def prune(self) -> None:
        try:
            self._writer.prune()
        except CheckpointError as error:
            logger.warning("old checkpoints were not removed: %s", error)

    def _next(self, step: int, *, may_be_alone: bool) -> Start:
        def give_up() -> bool:
            alone = may_be_alone and self._settings.rank == 0
            return self._interrupted or (alone and self._waits.has_waited(ALONE_SECONDS))

        def agree(begin: Callable[[], Start]) -> Start:
            return begin() if self._roll is None else self._roll.hold(begin, Start, give_up)

        return self._history.next(step, agree)

    def _save_alone(self, staged: Staged) -> str:
        """It may be the whole state or only a part, so it is kept, but where no restore looks."""
        storage = Storage(f"{self._storage.url.rstrip('/')}/{ALONE}", self._storage.options)
        settings = WriterSettings(0, 1, self._settings.compress, Retention(1))
        series = Series(storage, settings, History(storage), None, Waits(lambda: None))
        try:
            series.save(staged)
            series.prune()
        except CheckpointError as error:
            return f"Rank 0's own state was not stored either: {error}"
        finally:
            series.stop()
        return f"Rank 0's own state is in {storage}"

    def _announce(self, branch: Branch, step: int) -> None:
        """Tell the other ranks not to wait for this one's share."""
        if self._roll is not None:
            with contextlib.suppress(CheckpointError):
                self._writer.announce(Name.of(branch, step + 1))
