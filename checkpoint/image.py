"""One rank's state as a header and a list of tensors, to hand to a rank with the same layout."""

from collections.abc import Mapping
from typing import NamedTuple

import msgspec
import torch

from . import pages
from .capture import Changes, flatten
from .errors import CheckpointError, listing
from .layout import Layout
from .restoration import Restoration


class Image(NamedTuple):
    header: bytes
    tensors: list[torch.Tensor]


def capture(state: Mapping[str, object], *, copy: bool = True) -> Image:
    """Take an image that stays valid until the next `optimizer.step()`.

    What only an optimizer writes and the frozen parameters of `state["model"]` are aliased, and
    the rest is cloned. With `copy=False` everything is aliased.
    """
    captured = flatten(state)
    tensors = [
        tensor.clone() if copy and changes is Changes.ANY_TIME else tensor
        for tensor, changes in zip(captured.tensors, captured.changes, strict=True)
    ]
    return Image(msgspec.json.encode(captured.layout), tensors)


class Incoming:
    """Fill `tensors` with those of an image, in order, and then call `apply`."""

    def __init__(self, header: bytes, state: Mapping[str, object]) -> None:
        try:
            layout = msgspec.json.decode(header, type=Layout)
        except msgspec.DecodeError as error:
            raise CheckpointError(f"the header of a state is malformed: {error}") from error
        if extra := [name for name in layout.entries if name not in state]:
            raise CheckpointError(f"the peer's state has entries that this lacks: {listing(extra)}")
        infos = {shard.tensor.name: shard.tensor for shard in layout.shards}
        self._restoration = Restoration(layout.entries, infos, state)
        self.tensors: list[torch.Tensor] = []
        for shard in layout.shards:
            target = self._restoration.targets[shard.tensor.name]
            if target.tensor.shape != shard.shape:
                raise CheckpointError(
                    f"{shard.tensor.name} is sharded differently: the peer holds "
                    f"{list(shard.shape)} of it, and this rank {list(target.tensor.shape)}"
                )
            if not target.live:
                pages.prefer_huge(target.tensor)
            self.tensors.append(target.tensor)

    def apply(self) -> None:
        self._restoration.apply()
