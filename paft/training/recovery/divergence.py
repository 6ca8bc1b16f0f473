"""Watches for weights that are not finite, so that they are not kept and the job ends."""

import torch
from torch import Tensor, nn

from paft.checkpoint.internal import ReplicaRanks, listing
from paft.protocol.plans import SavePlan, TrainPlan
from paft.training.features.measuring import values_of
from paft.training.state.attributes import spell
from paft.training.state.train_state import TrainState

LOOK_EVERY = 10  # steps: a look reads the weights once, and an optimizer's step several times
PATIENCE = 20  # steps, in which the script may answer with job.roll_back()


class Divergence:
    """Make it before anything is loaded. ``verdict`` says why the job must end, if it must."""

    def __init__(self, state: TrainState, ranks: ReplicaRanks) -> None:
        self._state, self._ranks = state, ranks
        # A trained mask or a CRF's transitions may hold an infinity from the start.
        self._masks = {p for p in self._suspects() if not _values(p).isnan().any()}
        self._spoiled: list[str] = []
        self._since, self.verdict = 0, ""

    def look(self, step: int) -> None:
        """At this rank's weights, which are those after ``step``."""
        keys, known = self._state.inventory.keys, bool(self._spoiled)
        spoiled = [p for p in self._suspects() if p not in self._masks or _values(p).isnan().any()]
        self._spoiled = [spell(keys[p]) if p in keys else "a parameter" for p in spoiled]
        self._since, self.verdict = min(self._since, step) if known else step, ""

    def lets_keep(self, plan: TrainPlan) -> bool:
        """At a step's first batch, on all ranks: whether the state before it may be kept."""
        step, stores = plan.step - 1, plan.keep == "storage"
        if stores or self._spoiled or step % LOOK_EVERY == 0:
            self.look(step)
        if step >= self._since + PATIENCE:
            self._condemn()
        return self._is_finite(everywhere=stores)

    def lets_close(self, plan: SavePlan) -> bool:
        """After a look at the job's last state: whether it may be kept."""
        self._condemn()
        return self._is_finite(everywhere=bool(plan.keep))

    def _is_finite(self, *, everywhere: bool) -> bool:
        spoiled = bool(self._spoiled)
        return not (any(self._ranks.gather(spoiled, bool)) if everywhere else spoiled)

    def _condemn(self) -> None:
        if self._spoiled:
            self.verdict = (
                f"the weights of step {self._since} are not finite "
                f"({listing(self._spoiled, most=3)}), so training has diverged. They were not "
                "stored, and a resume takes the last finite checkpoint, if there is one. Remove "
                f"the cause, or answer a NaN with job.roll_back() within {PATIENCE} steps"
            )

    def _suspects(self) -> list[Tensor]:
        """A sum is the cheapest screen, but finite values can overflow it."""
        state = self._state
        trained = [p for p in state.parameters if p.requires_grad and not nn.parameter.is_lazy(p)]
        sums = [_values(p).sum().to(state.device) for p in trained]
        finite = torch.stack(sums).isfinite().tolist() if sums else []
        odd = (p for p, is_finite in zip(trained, finite, strict=True) if not is_finite)
        return [p for p in odd if not _values(p).isfinite().all()]


def _values(parameter: Tensor) -> Tensor:
    values = values_of(parameter)
    return values.float() if values.element_size() == 1 else values  # float8 has no sum
