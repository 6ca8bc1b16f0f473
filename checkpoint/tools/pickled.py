"""Read a `torch.save` file with the plain values that scripts put in one, and run none of its code.

numpy's own functions could be made to build objects from a file's bytes, so stand-ins take their
place, and they accept only numbers and text.
"""

import warnings
from argparse import Namespace
from collections import OrderedDict
from pathlib import PosixPath
from typing import IO, Any

import numpy as np
import torch


class UnsafeError(Exception):
    """Its text names what only running pickled code could load."""


class _Dtype:
    def __init__(self, code: str, *_: object) -> None:
        self.real = np.dtype(str(code))
        if self.real.kind not in "biufcU":
            raise UnsafeError(f"numpy array of {self.real.name}")

    def __setstate__(self, state: Any) -> None:
        self.real = self.real.newbyteorder(state[1])


class _Array:
    value: Any = None

    def __init__(self, *_: object) -> None:
        """The pickle makes an empty one first."""

    def __setstate__(self, state: Any) -> None:
        _, shape, dtype, is_fortran, data = state
        array = np.frombuffer(data, dtype.real).reshape(shape, order="F" if is_fortran else "C")
        native = array.astype(array.dtype.newbyteorder("="), order="C")
        self.value = native.tolist() if native.dtype.kind == "U" else native


def _scalar(dtype: _Dtype, data: bytes) -> object:
    (value,) = np.frombuffer(data, dtype.real)
    return str(value) if dtype.real.kind == "U" else value


_NUMPY = ("numpy.core.multiarray", "numpy._core.multiarray")
_LIGHTNING = (
    "lightning.fabric.utilities.data",
    "lightning_fabric.utilities.data",
    "lightning.pytorch.utilities.parsing",
    "pytorch_lightning.utilities.parsing",
)
_HARMLESS: list[Any] = [
    Namespace,
    PosixPath,
    *((OrderedDict, f"{home}.AttributeDict") for home in _LIGHTNING),
    (lambda: b"", "builtins.bytes"),  # an empty array's
    (_Dtype, "numpy.dtype"),
    (_Array, "numpy.ndarray"),
    *((_Array, f"{home}._reconstruct") for home in _NUMPY),
    *((_scalar, f"{home}.scalar") for home in _NUMPY),
]


def load(file: IO[bytes]) -> Any:
    """Raises `UnsafeError`, or errors of many kinds for bad bytes."""
    try:
        with warnings.catch_warnings(action="ignore"), torch.serialization.safe_globals(_HARMLESS):
            return _with_arrays(torch.load(file, map_location="cpu", weights_only=True))
    except Exception as error:
        if unsafe := str(error).partition("Unsupported global: GLOBAL ")[2].partition(" ")[0]:
            raise UnsafeError(unsafe) from None
        raise


def _with_arrays(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_with_arrays, value))
    if isinstance(items := vars(value) if type(value) is Namespace else value, dict):
        for key, child in items.items():
            items[key] = _with_arrays(child)
    return value.value if type(value) is _Array else value
