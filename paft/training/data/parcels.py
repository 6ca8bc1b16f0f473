"""A batch as bytes, for the replica that has read it to hand to the others."""

import sys
from typing import Any

import numpy as np
from torch import Tensor

from paft.checkpoint.internal import CheckpointError, image

_OF_TRANSFORMERS = ("BatchEncoding", "BatchFeature")  # dicts of theirs
_PLAIN = {type(None), bool, int, float, str, bytes}


def pack(batch: Any) -> bytes | None:
    """None if it would not arrive exactly as it is."""
    kind = ""
    if type(batch).__module__.startswith("transformers."):
        kind, parts = type(batch).__name__, vars(batch)
        if kind not in _OF_TRANSFORMERS or any(parts[name] for name in parts.keys() - {"data"}):
            return None
        batch = batch.data
    try:
        return image.to_bytes((kind, batch)) if _is_plain(batch) else None
    except CheckpointError:
        return None


def unpack(parcel: bytes) -> Any:
    kind, batch = image.from_bytes(parcel)
    return getattr(sys.modules["transformers"], kind)(batch) if kind in _OF_TRANSFORMERS else batch


def _is_plain(value: Any) -> bool:
    if type(value) is Tensor:
        dense = value.is_cpu and not (value.is_sparse or value.is_nested or value.requires_grad)
        return dense and value.is_contiguous()
    if type(value) is np.ndarray:
        return bool(value.flags.c_contiguous) and value.dtype.kind in "biufc"
    if type(value) in (list, tuple, dict):
        parts = value.values() if type(value) is dict else value
        return _PLAIN.issuperset(map(type, parts)) or all(map(_is_plain, parts))
    return type(value) in _PLAIN or isinstance(value, np.number)
