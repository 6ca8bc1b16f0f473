"""Joins a rank's rules to its connection's thread, and gives each plan its group."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from msgspec.structs import replace

from paft import events
from paft.collectives.transport.group import Group
from paft.compat.backends import collectives_begun
from paft.control import wire
from paft.control.client import Connection, RankInfo
from paft.protocol.member import Notice, Planned, RankReport
from paft.protocol.messages import Dismiss
from paft.protocol.plans import GroupPlan, Plan, PlanId
from paft.protocol.rank import Rank
from paft.system.stop_signals import is_warned
from paft.system.threads import ThreadError
from paft.training.connection.rendezvous import RendezvousClient


class CoordinatorClient:
    """The coordinator bounds every wait here, and the connection the wait for the coordinator."""

    def __init__(
        self, info: RankInfo, rank: Rank, device: torch.device, broadcast: Callable[[str], str]
    ) -> None:
        self.rank, self._info, self._device = rank, info, device
        self.address = info.address  # the IP address at which peers reach this rank
        self._changed, self._collectives = threading.Condition(), 0
        self._waits_for_peer, self._waits_ended = False, 0
        self._failure: ThreadError | None = None
        self._rendezvous: RendezvousClient | None = None
        self._groups: dict[PlanId, Group] = {}
        with self._changed:  # a plan may come before the assignment
            self._connection = Connection(info, self, broadcast)
            unused = RendezvousClient(self._connection, (0, 0), 0)
            self._newest = self._alone = Group(unused, 0, 1, device=device, address=info.address)

    @property
    def group(self) -> Group:
        """That of the rank's plan."""
        return self._groups[self.rank.plan.id]

    def flush(self) -> None:
        if self.rank.urgent:
            self.rank.sent()
            self._connection.push()

    def tell(self, event: events.Saving | events.Note, *, once: bool = False) -> None:
        self._connection.send(wire.Tell(event, self._info.size, once))

    def allow(self, seconds: float) -> float:
        before = self.rank.allow(seconds)
        self.flush()
        return before

    @contextmanager
    def allowing(self, seconds: float) -> Iterator[None]:
        before = self.allow(seconds)
        try:
            yield
        finally:
            self.allow(before)

    def wait_for(self, done: Callable[[], bool]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._failure or done())
            self._groups = {id_: g for id_, g in self._groups.items() if id_ >= self.rank.plan.id}
        self.check()

    def check(self) -> None:
        if self._failure:
            raise self._failure

    def close(self) -> None:
        self.deliver(Dismiss(0, "the job is closed"))
        self._connection.close()

    # The connection's thread calls these.

    def report(self) -> RankReport:
        report = self.rank.report
        with self._changed:
            group = self._newest
        waited, self._waits_for_peer = self._waits_for_peer, group.waits_for_peer()
        if waited and not self._waits_for_peer:
            self._waits_ended += 1  # as progress, or the time of the wait would now count as a hang
        activity = replace(
            report.activity,
            progress=report.activity.progress + self._waits_ended,
            waiting=report.activity.waiting or self._waits_for_peer,
            collectives=self._collectives,
        )
        report = replace(report, activity=activity)
        return replace(report, warned=True) if is_warned() else report

    def has_moved(self) -> bool:
        self._collectives = collectives_begun() if self._info.size > 1 else 0
        with self._changed:
            group = self._newest
        if (traffic := group.traffic()) == "crawling":
            self._connection.send(wire.Crawling())
        return traffic != "still"

    def fail(self, error: ThreadError) -> None:
        with self._changed:
            self._failure = error
            self._end_group()
            self._changed.notify_all()

    def deliver(self, message: Notice | wire.Entries) -> None:
        with self._changed:
            if isinstance(message, wire.Entries):
                if self._rendezvous:
                    self._rendezvous.add(message)
                return
            if isinstance(message, Planned) and not self.rank.dismissal:
                self._groups[message.plan.id] = self._group_for(message.plan)
            self.rank.hear(message)
            if self.rank.dismissal:
                self._end_group()
            self._changed.notify_all()

    def _group_for(self, plan: Plan) -> Group:
        """Abort the last generation's group at once, and build the next while the step goes on."""
        name, info = (plan.epoch, plan.generation), self._info
        if self._rendezvous and self._rendezvous.group != name:
            self._end_group()
        if not isinstance(plan, GroupPlan):
            return self._newest
        talks = plan.kind in ("train", "merge") or plan.heal.joiners or plan.verify
        if not self._rendezvous and plan.size > 1 and talks:
            self._rendezvous = RendezvousClient(self._connection, name, info.rank)
            place = self._rendezvous, plan.index, plan.size
            self._newest = Group(
                *place, device=self._device, address=info.address, sharded=info.size > 1
            )
        return self._newest

    def _end_group(self) -> None:
        if self._rendezvous:
            self._newest.abort()
            self._rendezvous.close()
        self._rendezvous, self._newest = None, self._alone
