"""Stands in for the coordinator of one member that has none, so that it stores what it holds.

It commits nothing. The state is one that was committed, so it cannot begin a second history.
"""

from msgspec.structs import replace

from paft.protocol.messages import Claim, Dismiss, Grant, Greeting, Label, Order, Parcel, Status
from paft.protocol.plans import GroupPlan, MergePlan, SavePlan


class Orphan:
    def __init__(self, epoch: int, reason: str, *, preempted: bool) -> None:
        """``epoch`` is the member's."""
        self._epoch, self._end = epoch + 1, Dismiss(epoch + 1, reason, preempted)
        self._results: dict[str, dict[int, Label]] = {}

    def answer(self, status: Status) -> Order | None:
        if status.epoch < self._epoch:
            return Greeting(self._epoch)  # for which it brings its plan
        if status.introduction:
            last = status.plan
            if not isinstance(last, GroupPlan) or last.state.id != status.holds:
                return self._end
            if isinstance(last, MergePlan):  # others may hold what it makes, under the same name
                return self._end
            header = self._epoch, 0, last.number, status.job, last.state
            sites = replace(last.sites, members=())
            return SavePlan(*header, sites=sites, keep="storage", outcome="preempted")
        if status.vote or status.fatal:
            return self._end
        claim = status.claim
        return self._grant(claim, status.shelf) if claim and claim.open else None

    def _grant(self, claim: Claim, shelf: str) -> Grant:
        """A state is whole only once its step's body has ended, so it does all of a task itself."""
        results = self._results.setdefault(claim.task, {})
        results |= claim.results
        grant = Grant(self._epoch, claim.serial, version=(self._epoch, 0))
        if claim.version not in (None, grant.version):
            return replace(grant, recount=True)
        if items := tuple(item for item in range(claim.count) if item not in results):
            return replace(grant, items=items)
        shelved = [item for item, label in results.items() if isinstance(label, Parcel)]
        whole = tuple(results[item] for item in range(claim.count))
        sources = {} if claim.fetched else dict.fromkeys(shelved, shelf)
        return replace(grant, results=whole, sources=sources)
