"""A checksum of tensors' bits."""

from collections.abc import Sequence

import numpy as np
import torch
import xxhash
from torch import Tensor

from paft.collectives import packing
from paft.collectives.transport import cuda

_BLOCK_BYTES = 32 << 20  # bounds the temporary memory


def digest(tensors: Sequence[Tensor]) -> int:
    """63 bits that change with any bit of the values, whatever their strides.

    GPU tensors are condensed where they are, so their digest differs from their CPU copies'.
    """
    state = xxhash.xxh3_64()
    condensed: dict[torch.device, list[Tensor]] = {}
    for tensor in map(packing.local, tensors):
        state.update(tensor.nbytes.to_bytes(8, "little"))
        for block in packing.blocks(tensor, _BLOCK_BYTES):
            data = packing.as_bytes(block)
            if data.is_cpu:
                state.update(_readable(data))
            else:
                condensed.setdefault(data.device, []).append(cuda.row_sums(data))
    for sums in condensed.values():
        state.update(_readable(packing.as_bytes(torch.cat(sums).cpu())))
    return state.intdigest() >> 1


def _readable(data: Tensor) -> memoryview:
    # Tensor.numpy() would forbid resizing the storage for good, which FSDP2 relies on.
    return np.from_dlpack(data).data
