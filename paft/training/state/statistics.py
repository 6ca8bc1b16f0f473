"""The running statistics of norm layers. Every pass writes them, so each commit takes one's."""

from collections.abc import Iterable, Sequence

from torch import Tensor, nn

from paft.compat.modules import buffers_of, statistics_of
from paft.compat.tensors import local


class Statistics:
    def __init__(self, modules: Iterable[nn.Module]) -> None:
        # Held by name, because a module may replace its buffer rather than write into it.
        self._places = [(module, name) for module in modules for name in statistics_of(module)]

    def live(self) -> list[Tensor]:
        tensors = (buffers_of(module).get(name) for module, name in self._places)
        return [local(t) for t in tensors if t is not None and not nn.parameter.is_lazy(t)]

    def copy(self) -> list[Tensor]:
        return [tensor.clone() for tensor in self.live()]

    def load(self, values: Sequence[Tensor]) -> None:
        for tensor, value in zip(self.live(), values, strict=True):
            tensor.copy_(value)
