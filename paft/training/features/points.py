"""The named points of a step. New work in a step is a ``Feature`` that overrides some of them."""

from collections.abc import Generator, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer

from paft.collectives.transport.group import Group
from paft.faults.kinds import Phase
from paft.protocol.plans import GroupPlan, RestorePlan
from paft.protocol.votes import Found, TrainVote

if TYPE_CHECKING:
    from paft.training.inner_loop import Batch, InnerLoop


class Feature:
    """The points stand in the order of a step. All the ranks of a replica pass each together.

    A point that yields hands the script extra batches, from ``loop.replay``.
    """

    def before_step(self, loop: "InnerLoop") -> None:
        """The script's body is about to begin."""

    def before_batches(self, loop: "InnerLoop") -> None:
        """The inner loop has begun, and no batch has written anything."""

    def before_share(self, loop: "InnerLoop") -> Iterator["Batch"]:
        """From here to the vote, a failure makes the step try again under a new plan."""
        yield from ()

    def around_batch(self, loop: "InnerLoop", batch: "Batch") -> AbstractContextManager[None]:
        """When the block ends, the batch's gradient is in ``.grad``."""
        return nullcontext()

    def after_share(self, loop: "InnerLoop") -> Iterator["Batch"]:
        """What is put in ``loop.notes`` reaches every member with the sum."""
        yield from ()

    def before_vote(self, loop: "InnerLoop") -> Mapping[str, Any]:
        """This member holds the sum. Return fields of the vote, or raise so as not to vote."""
        return {}

    def vote_again(self, loop: "InnerLoop", vote: TrainVote) -> Generator["Batch", None, TrainVote]:
        """The sum stands, but the coordinator has asked for more before it commits."""
        yield from ()
        return vote

    def after_commit(self, loop: "InnerLoop") -> None:
        """``.grad`` is the job's mean, and the inner loop is about to end."""

    def before_update(self, optimizer: Optimizer) -> None:
        """One of the job's optimizers is about to step."""

    def after_step(self, loop: "InnerLoop") -> None:
        """The script has made all of this step's changes to the state."""

    def at_break(self, loop: "InnerLoop") -> None:
        """In place of ``after_step``, if the script leaves its loop after the commit."""

    # Between steps.

    def after_restore(self, plan: RestorePlan, found: Found, meta: Mapping[str, Any]) -> Found:
        """``meta`` is what was kept with the state, if that is this run's own."""
        return found

    def after_heal(self) -> None:
        """The state is a peer's now."""

    def kept_with(self, plan: GroupPlan) -> Mapping[str, Any]:
        """What to add to the ``meta`` of the plan's state, as values that JSON holds."""
        return {}

    def merge(self, plan: GroupPlan, group: Group) -> int:
        """Work out what a merge would change. Return the bytes that were sent to other sites."""
        return 0

    def apply_merge(self, step: int) -> bool:
        """That round is committed. Return whether the state has changed."""
        return False

    def reached(self, phase: Phase, step: int) -> None:
        """This rank is at one of the phases that ``paft run --inject`` can name."""

    def close(self) -> None:
        """The job is over."""
