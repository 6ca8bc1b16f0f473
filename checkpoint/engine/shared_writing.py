"""A job's policy where several replicas hold each state that is to be stored, and share the work.

The first of them publishes it. The others help, and keep the state until they see its manifest.
So if the first is lost, the next finishes the same save.
"""

import time
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from .. import timing
from ..errors import CheckpointError
from ..service import Help, Look
from ..store.format import Name
from ..write.saver import Save
from ..write.stripes import Pair
from .core import Notice, Notify, Staged
from .newest_state import NewestState


class Writers(NamedTuple):
    """The replicas that share the writing, by their lives. With none, this one writes alone."""

    lives: tuple[int, ...] = ()
    own: int = 0

    @property
    def helps(self) -> bool:
        return bool(self.lives) and self.lives[0] != self.own


class SharedWriting(NewestState):
    def __init__(self, memory_dir: Path | None, notify: Notify, *, gradients: bool) -> None:
        super().__init__(memory_dir, notify, gradients=gradients)
        self.writers = Writers()
        self._put_off = False  # A state was passed over for the next that the helpers will hold.
        self._newest: tuple[Name, float] | None = None  # That it holds to help, and since when.
        self._told_failure: Name | None = None

    def share(self, writers: Writers) -> None:
        if writers != self.writers:
            with self._changed:
                self.writers = writers
                self._changed.notify_all()

    def flush(self, timeout: float) -> None:
        """A helper does not wait: it could not hear meanwhile that the publisher is lost."""
        if self.writers.helps:
            self.stager.drain()
            self.check()
        else:
            super().flush(timeout)

    def _upload(self, staged: Staged) -> None:
        writers, holders = self.writers, staged.request.writers
        # A state that was due is left to the publisher only if that was given it too.
        if writers.helps and (not holders or writers.lives[0] in holders):
            self._help(staged, Pair(self._writer.settings.rank, writers.lives[0], writers.own))
        elif not self._puts_off(staged):
            super()._upload(staged)

    def _request(self, staged: Staged) -> Save:
        lives, own = self.writers
        helpers = [life for life in staged.request.writers if life in lives and life != own]
        return replace(super()._request(staged), writers=(own, *helpers))

    def _puts_off(self, staged: Staged) -> bool:
        """A snapshot that stands for a skipped state is this replica's alone.

        Writing that would take so long that the next would be skipped too, and so on for ever.
        """
        with self._changed:
            alone = len(self.writers.lives) > 1 and not staged.request.writers
            keeps_up = self.stored is not None and self._backlog.failure is None
            self._put_off = alone and keeps_up and not self._flushing
            if self._put_off:
                staged.buffer.release()
            return self._put_off

    def _pay(self) -> None:
        if self._flushing and self._put_off:
            self._owed, self._put_off = True, False
        super()._pay()

    def _skip_oldest(self) -> None:
        if self.writers.helps:  # The publisher tells what it skips.
            self._waiting.pop(0).buffer.release()
        else:
            super()._skip_oldest()

    def _help(self, staged: Staged, pair: Pair) -> None:
        """Look once for an order or a manifest. The state goes back in the queue until then."""
        name = staged.request.name
        with self._changed:
            writers, names = self.writers, [name, *(each.request.name for each in self._waiting)]
        if self._newest is None or self._newest[0] != names[-1]:
            self._newest = names[-1], time.monotonic()
        news, step = "", 0
        try:
            reply = self._writer.request(Look(pair, names))
            news, step = reply.text, reply.number
            if news == "ordered" and step == name.step:
                self._writer.request(Help(pair, staged.request), staged.buffer.fileno())
        except CheckpointError as error:
            if self._told_failure != name and not self._closed:
                self._told_failure = name
                text = f"a replica could not help to store step {name.step}: {error}"
                self.notify(Notice("failed", name.step, text))
        if news == "stored":
            self.notify(Notice("seen", step, f"step {step} is durable"))
        shortest, longest = timing.HELPER_POLL
        with self._changed:
            if news == "stored":
                self.stored = staged
                self._backlog.stored(time.monotonic())
            if news == "stored" or step > name.step:  # Or the publisher has skipped it.
                staged.buffer.release()
                return
            self._active = None
            self._waiting.insert(0, staged)
            if self.writers == writers and not self._closed:
                waited = time.monotonic() - self._newest[1]
                self._changed.wait(min(shortest + waited / 10, longest))
