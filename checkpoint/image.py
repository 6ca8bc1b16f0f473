"""One rank's state as a header and a list of tensors, to hand to a rank with the same layout."""

import struct
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

from .errors import CheckpointError, listing
from .memory import aliases
from .memory.buffers import views
from .read.restoration import Restoration
from .state import values
from .state.capture import Captured, Changes, flatten
from .state.layout import OWN, StateLayout

LARGE = 1 << 20  # bytes

Memory = NDArray[np.uint8]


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
    aliases.only_read(tensors)
    return Image(msgspec.json.encode(captured.layout), tensors)


def _fresh(nbytes: int) -> Memory:
    return np.empty(nbytes, np.uint8)


def to_bytes(value: object) -> bytes:
    """A small value with its tensors, in one piece."""
    return pack(flatten({"": value})).tobytes()


def pack(captured: Captured, allocate: Callable[[int], Memory] = _fresh) -> Memory:
    """One entry with its tensors. Equal values give equal bytes."""
    layout = captured.layout
    header = msgspec.json.encode(layout)
    header += b" " * (-(8 + len(header)) % 64)
    data = allocate((end := 8 + len(header)) + layout.addresses[-1])
    data[:end] = np.frombuffer(struct.pack("<Q", len(header)) + header, np.uint8)
    for shard, (start, stop) in zip(layout.shards, pairwise(layout.addresses), strict=True):
        data[end + start + shard.nbytes : end + stop] = 0
    places = views(torch.from_numpy(data)[end:], layout)
    for view, tensor in zip(places, captured.tensors, strict=True):
        view.copy_(tensor)
    return data


def from_bytes(data: bytes | Memory, allocate: Callable[[int], Memory] = _fresh) -> Any:
    """The value shares nothing with ``data``. Its large tensors lie in what ``allocate`` gives."""
    memory = np.frombuffer(data, np.uint8)
    end = 8 + struct.unpack_from("<Q", memory.data)[0]
    layout = msgspec.json.decode(memory.data[8:end], type=StateLayout)
    tensors = {}
    for shard, start in zip(layout.shards, layout.addresses, strict=False):
        if shard.nbytes >= LARGE:
            raw = torch.from_numpy(allocate(shard.nbytes))
        else:
            raw = torch.empty(shard.nbytes, dtype=torch.uint8, device="cpu")
        raw.numpy()[:] = memory[end + start : end + start + shard.nbytes]
        tensor = raw.view(getattr(torch, shard.tensor.dtype)).view(shard.shape).detach()
        device = shard.tensor.accelerator and torch.accelerator.current_accelerator()
        tensors[shard.tensor.name] = tensor.to(device or "cpu")
    (entry,) = layout.entries.values()
    return values.decode(entry, tensors.__getitem__)


def sink(header: bytes, own: Image) -> list[torch.Tensor]:
    """Room for an image of the state that `own` was taken of, which is not needed twice."""
    shards = msgspec.json.decode(header, type=StateLayout).shards
    held = dict(
        zip(msgspec.json.decode(own.header, type=StateLayout).shards, own.tensors, strict=True)
    )
    return [
        held[shard]
        if shard in held and not shard.tensor.name.startswith(OWN)
        else torch.empty(shard.shape, dtype=getattr(torch, shard.tensor.dtype), device="cpu")
        for shard in shards
    ]


class Incoming:
    """Fill `tensors` with those of an image, in order, and then call `apply`."""

    def __init__(self, header: bytes, state: Mapping[str, object]) -> None:
        try:
            layout = msgspec.json.decode(header, type=StateLayout)
        except msgspec.DecodeError as error:
            raise CheckpointError(f"the header of a state is malformed: {error}") from error
        if extra := [name for name in layout.entries if name not in state]:
            raise CheckpointError(f"the peer's state has entries that this lacks: {listing(extra)}")
        restoration = Restoration.of_layout(layout, state)
        self.tensors = [restoration.targets[shard.tensor.name].tensor for shard in layout.shards]
        self.apply = restoration.apply
