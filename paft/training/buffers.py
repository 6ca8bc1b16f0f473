"""What forward passes write: kept alike on all replicas by adopting one member's at each commit."""

from collections.abc import Iterable, Sequence

from torch import Tensor, nn

from paft.collectives import packing


class Buffers:
    def __init__(self, models: Iterable[nn.Module]) -> None:
        # Held by name, because a module may replace its buffer rather than write into it.
        self._places: list[tuple[nn.Module, str]] = []
        for module in dict.fromkeys(part for model in models for part in model.modules()):
            names = [n for n in module._buffers if n not in module._non_persistent_buffers_set]
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
                names.append("weight")
            self._places += [(module, name) for name in names]

    def live(self) -> list[Tensor]:
        tensors = (getattr(module, name) for module, name in self._places)
        return [packing.local(tensor) for tensor in tensors if tensor is not None]

    def copy(self) -> list[Tensor]:
        return [tensor.clone() for tensor in self.live()]

    def load(self, values: Sequence[Tensor]) -> None:
        for tensor, value in zip(self.live(), values, strict=True):
            tensor.copy_(value)
