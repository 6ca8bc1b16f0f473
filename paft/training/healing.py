"""Both ends of a heal."""

from collections.abc import Callable, Sequence

from torch import Tensor

from paft.checkpoint import image
from paft.collectives import transfer
from paft.training.membership import Turn
from paft.training.trainee import Trainee


class Healing:
    def __init__(self, trainee: Trainee) -> None:
        self._trainee = trainee
        self._image: image.Image | None = None
        self._donation: transfer.Donation | None = None

    def capture(self) -> None:
        """At a step boundary. The image serves every generation of the step."""
        self._image = image.capture(self._trainee.state)

    def release(self) -> None:
        self._image = self._donation = None

    def donate(self, turn: Turn) -> None:
        assert self._image
        plan = turn.plan
        self._donation = transfer.donate(
            turn.group, *self._image, donors=plan.donors, joiners=plan.joiners
        )

    def finish_donating(self) -> None:
        donation, self._donation = self._donation, None
        if donation:
            donation.wait()

    def receive(self, turn: Turn, midway: Callable[[], None], *, apply: bool) -> None:
        incoming: list[image.Incoming] = []

        def allocate(header: bytes) -> Sequence[Tensor]:
            incoming.append(image.Incoming(header, self._trainee.state))
            return incoming[0].tensors

        transfer.receive(turn.group, allocate, donors=turn.plan.donors, midway=midway)
        if apply:
            incoming[0].apply()
