"""Both ends of a heal."""

import json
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
        header, tensors = image.capture(self._trainee.state)
        freezing = json.dumps(self._trainee.freezing.changes()).encode()
        self._image = image.Image(freezing + b"\n" + header, tensors)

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

    def receive(self, turn: Turn, midway: Callable[[], None], *, apply: bool) -> None:
        incoming: list[tuple[image.Incoming, bytes]] = []

        def allocate(header: bytes) -> Sequence[Tensor]:
            freezing, _, layout = header.partition(b"\n")
            incoming.append((image.Incoming(layout, self._trainee.state), freezing))
            return incoming[0][0].tensors

        transfer.receive(turn.group, allocate, donors=turn.plan.donors, midway=midway)
        if apply:
            state, freezing = incoming[0]
            state.apply()
            self._trainee.freezing.adopt(json.loads(freezing))
