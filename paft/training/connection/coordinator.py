"""The training thread's view of the job: plans to follow, each with its group, and reports."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
import torch

from paft import events
from paft.collectives.transport.group import Group
from paft.control import wire
from paft.control.client import Connection, RankInfo
from paft.protocol.member import MetricSums, Notice, Planned, RankReport, Ready, Stopping
from paft.protocol.messages import Activity, Dismiss, Plan
from paft.system.threads import ThreadError
from paft.training.connection.rendezvous import RendezvousClient
from paft.training.errors import Ended


class Turn(NamedTuple):
    plan: Plan
    group: Group
    tally: MetricSums | None  # of the step that this plan commits


class CoordinatorClient:
    """The coordinator bounds every wait here, and the link bounds the wait for the coordinator."""

    def __init__(
        self,
        place: RankInfo,
        report: RankReport,
        device: torch.device,
        broadcast: Callable[[str], str],
    ) -> None:
        self._place, self._device = place, device
        self._changed = threading.Condition()
        self._turns: deque[Turn] = deque()
        self._ready: Ready | None = None
        self._stopping: Stopping | None = None
        self._dismissal: Dismiss | None = None
        self._failure: ThreadError | None = None
        self._board: RendezvousClient | None = None
        self._allowance = 0.0
        with self._changed:  # a plan may come before the assignment
            self._link = Connection(place, report, self, broadcast)
            unused = RendezvousClient(self._link, (0, 0), 0)
            self._group = self._alone = Group(unused, 0, 1, device=device, address=place.address)

    def report(self, **changes: Any) -> None:
        self.note(**changes)
        self._link.push()

    def note(self, **changes: Any) -> None:
        """As ``report``, for what can wait for the next heartbeat."""
        self._link.report = msgspec.structs.replace(self._link.report, **changes)

    def tell(self, event: events.Saving | events.Note, *, once: bool = False) -> None:
        self._link.send(wire.Tell(event, self._place.size, once))

    def work(self, microbatch: int | None = None, samples: tuple[int, ...] = ()) -> None:
        if self._failure and microbatch is not None:
            raise self._failure
        progress = self._link.report.activity.progress + 1
        self.note(activity=Activity(progress, False, self._allowance, microbatch, samples))

    def wait(self) -> None:
        """From here on this rank waits for others, so a hang is not its fault."""
        self.note(activity=Activity(self._link.report.activity.progress + 1))

    def allow(self, seconds: float) -> float:
        """Ask for time without progress. Returns what was allowed before."""
        before, self._allowance = self._allowance, seconds
        self.work()
        self.report()
        return before

    @property
    def superseded(self) -> bool:
        return bool(self._turns)

    def next_turn(self) -> Turn:
        self._await(lambda: bool(self._turns))
        return self._turns.popleft()

    def await_ready(self, plan: Plan) -> bool:
        """Whether all ranks healed under this plan, rather than another plan coming first."""
        self._await(lambda: self._ready == Ready(plan.id) or bool(self._turns))
        return self._ready == Ready(plan.id)

    def await_stopping(self, step: int) -> bool:
        """Whether all ranks stop after this step."""
        self._await(lambda: self._stopping is not None and self._stopping.step >= step)
        return self._stopping == Stopping(step, True)

    def close(self) -> None:
        with self._changed:
            self._dismissal = self._dismissal or Dismiss(0, "the job is closed")
            self._end_group()
        self._link.close()

    def _await(self, done: Callable[[], bool]) -> None:
        self.wait()
        with self._changed:
            self._changed.wait_for(lambda: self._dismissal or self._failure or done())
        if self._failure:
            raise self._failure
        if self._dismissal:
            raise Ended(f"this replica is out of the job: {self._dismissal.reason}")
        self.work()

    # The link's thread calls these.

    def has_moved(self) -> bool:
        with self._changed:
            group = self._group
        if (traffic := group.traffic()) == "crawling":
            self._link.send(wire.Crawling())
        return traffic != "still"

    def fail(self, error: ThreadError) -> None:
        with self._changed:
            self._failure = error
            self._end_group()
            self._changed.notify_all()

    def deliver(self, message: Notice | wire.Entries) -> None:
        with self._changed:
            match message:
                case _ if self._dismissal:
                    pass
                case Planned(plan, tally):
                    self._turns.append(Turn(plan, self._group_for(plan), tally))
                case Ready():
                    self._ready = message
                case Stopping():
                    self._stopping = message
                case Dismiss():
                    self._dismissal = message
                    self._end_group()
                case wire.Entries() if self._board:
                    self._board.add(message)
            self._changed.notify_all()

    def _group_for(self, plan: Plan) -> Group:
        """Abort the last generation's group at once, and build the next while the step goes on."""
        name = plan.epoch, plan.generation
        if self._board and self._board.group != name:
            self._end_group()
        talks = plan.kind == "train" or plan.joiners or plan.verify
        if not self._board and plan.size > 1 and talks:
            self._board = RendezvousClient(self._link, name, self._place.rank)
            self._group = Group(
                self._board, plan.index, plan.size, device=self._device, address=self._place.address
            )
        return self._group

    def _end_group(self) -> None:
        if self._board:
            self._group.abort()
            self._board.close()
        self._board, self._group = None, self._alone
