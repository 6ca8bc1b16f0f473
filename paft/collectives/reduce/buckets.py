"""The flat buffers in which gradients travel, and from which `.grad` is served afterwards."""

from collections.abc import Sequence

import torch
from torch import Tensor

from paft.collectives.reduce.gradients import Gradient

# A quarter of the model, within these bounds: enough buckets to overlap, and few enough that
# their latency does not count.
MIN_BYTES = 2 << 20
MAX_BYTES = 25 << 20

_ALIGNMENT = 64  # vectorised optimizer kernels want aligned gradients
_DOUBT_PER_CHANGE, _MAX_DOUBT = 8, 64


class Bucket:
    def __init__(self, gradients: dict[int, Gradient]) -> None:
        self._gradients = gradients
        self.members = list(gradients)
        self.final_in_hook = gradients[self.members[0]].final_in_hook
        # One buffer for each tensor that this member contributes. The first receives the sum.
        self.buffers: list[Tensor] = []
        self.views: list[dict[int, Tensor]] = []
        self._doubt = 0

    def provide(self, count: int) -> None:
        """Have `count` buffers, reusing those of the step before."""
        del self.buffers[count:], self.views[count:]
        while len(self.buffers) < count:
            offsets, size = {}, 0
            for at, gradient in self._gradients.items():
                offsets[at] = size
                size += gradient.numel + -gradient.numel % (_ALIGNMENT // gradient.dtype.itemsize)
            buffer = torch.zeros(size, dtype=gradient.dtype, device=gradient.device)
            self.buffers.append(buffer)
            self.views.append(
                {
                    at: buffer.as_strided(gradient.shape, gradient.strides, offsets[at])
                    for at, gradient in self._gradients.items()
                }
            )

    @property
    def trusted(self) -> bool:
        """Whether sending it from a hook is likely to pay. One stray change is forgiven."""
        return self.final_in_hook and self._doubt <= _DOUBT_PER_CHANGE

    def observe(self, *, changed: bool) -> None:
        """Note whether a gradient changed after the bucket was first complete."""
        self._doubt = min(max(self._doubt + (_DOUBT_PER_CHANGE if changed else -1), 0), _MAX_DOUBT)


def make_buckets(gradients: Sequence[Gradient]) -> list[Bucket]:
    """Buckets in the order in which backward is expected to complete them."""
    limit = min(max(sum(gradient.nbytes for gradient in gradients) // 4, MIN_BYTES), MAX_BYTES)
    full: list[dict[int, Gradient]] = []
    filling: dict[object, tuple[dict[int, Gradient], int]] = {}
    for at, gradient in reversed(list(enumerate(gradients))):
        kind = gradient.device, gradient.dtype, gradient.final_in_hook
        members, size = filling.pop(kind, ({}, 0))
        members[at] = gradient
        if size + gradient.nbytes >= limit:
            full.append(members)
        else:
            filling[kind] = members, size + gradient.nbytes
    return [Bucket(members) for members in full + [members for members, _ in filling.values()]]
