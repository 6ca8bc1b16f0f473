"""Both ends of a heal."""

from collections.abc import Callable, Sequence

from torch import Tensor

from paft.checkpoint.state import image
from paft.collectives import transfer
from paft.training.connection.coordinator import Turn
from paft.training.state.train_state import TrainState


class Healing:
    def __init__(self, state: TrainState) -> None:
        self._state = state
        self._image: image.Image | None = None
        self._donation: transfer.Donation | None = None

    @property
    def donating(self) -> bool:
        return self._donation is not None

    def capture(self) -> None:
        """At a step boundary. The image serves every generation of the step."""
        self._image = image.capture(self._state.entries())

    def release(self) -> None:
        self._image = self._donation = None

    def donate(self, turn: Turn) -> None:
        """Start sending, if this member is a donor. An earlier generation's sending is void."""
        plan, self._donation = turn.plan, None
        if plan.index in plan.donors:
            assert self._image
            self._donation = transfer.donate(
                turn.group, *self._image, donors=plan.donors, joiners=plan.joiners
            )

    def finish_donating(self) -> None:
        donation, self._donation = self._donation, None
        if donation:
            donation.wait()

    def receive(self, turn: Turn, midway: Callable[[], None]) -> None:
        incoming: list[image.Incoming] = []

        def allocate(header: bytes) -> Sequence[Tensor]:
            incoming.append(image.Incoming(header, self._state.entries()))
            return incoming[0].tensors

        transfer.receive(turn.group, allocate, donors=turn.plan.donors, midway=midway)
        incoming[0].apply()

    def receive_again(self, turn: Turn, midway: Callable[[], None]) -> None:
        """Listen to donors who send what this member has, and leave its step's work alone."""
        own = self._image or image.capture(self._state.entries())

        def allocate(header: bytes) -> Sequence[Tensor]:
            return image.sink(header, own)

        transfer.receive(turn.group, allocate, donors=turn.plan.donors, midway=midway)
