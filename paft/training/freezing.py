"""Which parameters train. A script may change that as it goes, so it is part of the state."""

from collections.abc import Mapping, Sequence

from torch import Tensor


class Freezing:
    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = parameters
        self._initial = [parameter.requires_grad for parameter in parameters]
        self._frozen = [at for at, trains in enumerate(self._initial) if not trains]

    def split(self) -> tuple[list[Tensor], list[Tensor]]:
        """Those whose gradients are summed, and the rest.

        Once trainable, a parameter stays in: loops freeze and thaw parts between their passes.
        """
        self._frozen = [at for at in self._frozen if not self._parameters[at].requires_grad]
        frozen = set(self._frozen)
        summed = [p for at, p in enumerate(self._parameters) if at not in frozen]
        return summed, [self._parameters[at] for at in self._frozen]

    def changes(self) -> dict[str, list[int]]:
        """What differs from the script's start, by position."""
        frozen = set(self._frozen)
        pairs = enumerate(zip(self._parameters, self._initial, strict=True))
        return {
            "flipped": [at for at, (p, trained) in pairs if p.requires_grad != trained],
            "thawed": [at for at, was in enumerate(self._initial) if not was and at not in frozen],
        }

    def adopt(self, changes: Mapping[str, Sequence[int]]) -> None:
        flipped, thawed = set(changes["flipped"]), set(changes["thawed"])
        for at, (parameter, trained) in enumerate(
            zip(self._parameters, self._initial, strict=True)
        ):
            parameter.requires_grad_(trained != (at in flipped))
        self._frozen = [at for at, was in enumerate(self._initial) if not was and at not in thawed]
