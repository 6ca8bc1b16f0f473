"""A description of one rank's state, without the bytes of its tensors."""

import enum
import math
from functools import cached_property
from typing import Any, TypeAlias

import msgspec

Node: TypeAlias = Any
"""A value in its stored form, which is JSON. See `values`."""

OWN = "__paft__"
"""The entry in which a job keeps what the objects of its state leave out."""

KEPT: Node = {"kept": None}
"""Never stored. It stands for what an import lacks, which stays as the script made it."""

# Bytes in an element, and in each of the numbers that make it up.
DTYPES: dict[str, tuple[int, int]] = {
    **dict.fromkeys(["bool", "uint8", "int8", "float4_e2m1fn_x2", "float8_e8m0fnu"], (1, 1)),
    **dict.fromkeys(["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"], (1, 1)),
    **dict.fromkeys(["uint16", "int16", "float16", "bfloat16"], (2, 2)),
    **dict.fromkeys(["uint32", "int32", "float32"], (4, 4)),
    **dict.fromkeys(["uint64", "int64", "float64"], (8, 8)),
    "complex32": (4, 2),
    "complex64": (8, 4),
    "complex128": (16, 8),
}


class Role(enum.IntEnum):
    """What a tensor is for, which decides the values that it must not hold."""

    FROZEN = 0  # NaN. A parameter that is not trained may be a mask or a bound.
    UNKNOWN = 1  # NaN and +inf. A mask holds -inf.
    TRAINED = 2  # NaN and either infinity.


class TensorInfo(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """A whole tensor, however it is sharded."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    buffer: bool = False
    accelerator: bool = False
    # For a DTensor: the dimension that each axis of its mesh splits, if any.
    split: tuple[int | None, ...] | None = None
    # For an optimizer's moment: the path of its parameter in the state, if that is there.
    parameter: str | None = None

    def bytes_in(self, box: tuple[int, ...]) -> int:
        """The size of a part of it that has this shape."""
        return math.prod(box) * DTYPES[self.dtype][0]


class Shard(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The box of a tensor that one rank holds."""

    tensor: TensorInfo
    offset: tuple[int, ...]
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return self.tensor.bytes_in(self.shape)


class StateLayout(msgspec.Struct, frozen=True, dict=True):
    """The entries of a state, and the shards of the tensors that they name."""

    entries: dict[str, Node]
    shards: list[Shard]

    @cached_property
    def addresses(self) -> list[int]:
        """Where each shard starts in a staging buffer, and then where the last one ends."""
        addresses = [0]
        for shard in self.shards:
            addresses.append(addresses[-1] + (shard.nbytes + 63) // 64 * 64)
        return addresses
