"""Which parameters train. A script may change that as it goes, so it is part of the state."""

from collections.abc import Mapping, Sequence

from torch import Tensor


class Freezing:
    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._initial = {parameter: parameter.requires_grad for parameter in parameters}
        self._frozen = [parameter for parameter in parameters if not parameter.requires_grad]

    def follow(self, parameters: Sequence[Tensor]) -> None:
        """One that is new counts as having been frozen until now."""
        frozen, known = set(self._frozen), self._initial
        self._initial = {parameter: known.get(parameter, False) for parameter in parameters}
        self._frozen = [p for p in parameters if p in frozen or p not in known]

    def frozen(self) -> list[Tensor]:
        """Those whose gradients are not summed. The list is another only if they are.

        Once trainable, a parameter stays in: loops freeze and thaw parts between their passes.
        """
        if any(parameter.requires_grad for parameter in self._frozen):
            self._frozen = [parameter for parameter in self._frozen if not parameter.requires_grad]
        return self._frozen

    def changes(self) -> dict[str, list[int]]:
        """What differs from the script's start, by position."""
        frozen, pairs = set(self._frozen), list(enumerate(self._initial.items()))
        changes = {
            "flipped": [at for at, (p, trained) in pairs if p.requires_grad != trained],
            "thawed": [at for at, (p, trained) in pairs if not trained and p not in frozen],
        }
        return changes if any(changes.values()) else {}

    def adopt(self, changes: Mapping[str, Sequence[int]]) -> None:
        flipped, thawed = set(changes.get("flipped", ())), set(changes.get("thawed", ()))
        pairs = list(enumerate(self._initial.items()))
        for at, (parameter, trained) in pairs:
            parameter.requires_grad = trained != (at in flipped)
        self._frozen = [p for at, (p, trained) in pairs if not trained and at not in thawed]
