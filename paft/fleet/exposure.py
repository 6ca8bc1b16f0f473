"""What a lost host would cost a job whose replicas hold no second copy, and when to say so."""

from collections import deque

from paft import events
from paft.fleet.state import ClusterState
from paft.protocol.settings import JobSettings


class Exposure:
    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._step = 0
        self._stored: int | None = None  # the newest step that needs no host's memory, if known
        self._anchor: int | None = None
        self._seconds = 1.0  # of a step
        self._peaks: deque[int] = deque(maxlen=8)  # the steps at risk just before each new copy
        self._told = 0
        self._flaw = self._said = ""  # why there are no copies

    def seconds(self, steps: int) -> float:
        return steps * self._seconds

    def notice(self, event: events.AnyEvent) -> None:
        match event:
            case events.Committed():
                self._step, self._seconds = event.step, event.seconds
            case events.Began(step=step, source="memory"):
                self._step, self._stored = step, self._stored and min(self._stored, step)
            case events.Began(step=step):
                self._step = self._stored = step
            case events.Saving(kind="durable"):
                self._stored = event.step

    def anchored(self) -> None:
        """Every shard of a newer step is on two hosts."""
        if self._flaw:
            self._peaks.clear()
        self._peaks.append(1 if self._flaw else max(self._at_risk, 1))
        self._flaw = ""

    def failed(self, why: str) -> None:
        self._flaw = self._flaw or why

    def review(self, settings: JobSettings | None, anchor: int | None, *, paired: bool) -> None:
        """The figure is an upper bound, with some room so that it seldom changes."""
        launch, self._anchor = self._state.settings, anchor
        if not paired and (launch.layout.replica_size > 1 or not launch.alone):
            self.failed("no second host can keep a copy of the snapshots")
        every, text = settings.checkpoint_every if settings and self._flaw else 0, ""
        if self._flaw != self._said:
            self._said, text = self._flaw, _statement(self._flaw, every)
        # The loss of a job's only launcher ends the job, and is no rollback.
        steps = 0 if launch.alone else max([self._at_risk, every, *self._peaks])
        if text or (steps and not self._told / 2 <= steps <= self._told):
            self._tell(steps if steps == every else steps + steps // 4, text)

    def end(self) -> None:
        """A second replica would carry on."""
        self._peaks.clear()
        self._flaw = self._said = ""
        if self._told:
            self._tell(0, "")

    @property
    def _at_risk(self) -> int:
        safe = (step for step in (self._stored, self._anchor) if step is not None)
        return self._step - max(safe, default=self._step)

    def _tell(self, steps: int, text: str) -> None:
        self._told = steps
        self._state.emit(events.AtRisk(self._step, steps, self.seconds(steps), "host", text))


def _statement(flaw: str, every: int) -> str:
    if not flaw:
        return "every snapshot has a copy on another host now"
    if not every:
        return f"{flaw}. A lost host would cost the whole run, as the job has no checkpoint_dir"
    return f"{flaw}. A lost host would cost the steps since a checkpoint, up to {every:,}"
