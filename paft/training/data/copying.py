"""Copies a dataset, so that each reader has its own position, without multiplying its tables."""

import copy
import ctypes
import gc
import inspect
import mmap
import os
from contextlib import suppress
from pathlib import Path
from types import FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any
from weakref import WeakValueDictionary, finalize

import numpy as np
import torch
from xxhash import xxh3_128_digest

from paft.checkpoint.internal import no_collections
from paft.training.state.encoding import ATOMS

LARGE_BYTES = 1 << 20
LONG = 1000  # items
_SHARED = ("threading", "multiprocessing", "concurrent", "queue")  # are never taken apart
_NOT_COPIED = (type, ModuleType, FunctionType, GeneratorType, FrameType)
_IN_MEMORY = (b"/memfd:", b"/dev/shm/torch_", b"/dev/zero")

_files: "WeakValueDictionary[bytes, _File]" = WeakValueDictionary()  # by checksum


@no_collections()
def copy_of(value: Any) -> Any:
    """A deep one, which shares what cannot be copied: locks, threads, connections and files."""
    shared = _StandIns(value).by_id
    seen: set[int] = set()

    def attempt(part: Any) -> Any:
        with suppress(Exception):
            return copy.deepcopy(part, dict(shared))
        if id(part) in seen:  # it holds what holds it
            return part
        seen.add(id(part))
        if not inspect.ismodule(part) and not _is_shared(part):
            held = part if isinstance(part, list | tuple | dict) else getattr(part, "__dict__", ())
            for each in list(held.values() if isinstance(held, dict) else held):
                attempt(each)
            with suppress(Exception):
                return copy.deepcopy(part, dict(shared))
        shared[id(part)] = part
        return part

    made = attempt(value)
    shared.clear()  # which ``attempt`` keeps until Python next collects cycles
    return made


def _is_shared(value: object) -> bool:
    return str(type(value).__module__).partition(".")[0] in _SHARED


class _StandIns:
    """What a deep copy is to take for the arrays, large tensors and long lists that it meets."""

    def __init__(self, value: object) -> None:
        self.by_id: dict[int, Any] = {}
        self._memories: dict[tuple[int, int], Any] = {}  # so that views of one table stay so
        pending, seen = [value], set()
        while pending:
            if (kind := type(part := pending.pop())) in ATOMS or id(part) in seen:
                continue
            seen.add(id(part))
            if (made := self._of(part)) is not None:
                self.by_id[id(part)] = made
            elif not (issubclass(kind, _NOT_COPIED) or hasattr(kind, "__deepcopy__")):
                pending += () if _is_shared(part) else gc.get_referents(part)

    def _of(self, value: Any) -> Any:
        if (kind := type(value)) in (np.ndarray, np.memmap):
            return self._of_array(value)
        if kind is torch.Tensor:
            return self._of_tensor(value)
        if kind in (list, dict) and len(value) >= LONG:
            with suppress(TypeError, RecursionError):
                return _plain_copy(value)
        return None

    def _of_array(self, array: Any) -> Any:
        whole = array
        while isinstance(whole.base, np.ndarray):
            whole = whole.base
        if not whole.flags.writeable:
            return array
        if array.dtype.hasobject or not array.size or not whole.flags.forc:
            return None
        start, means_to_write = whole.ctypes.data, getattr(whole, "mode", "") == "c"
        if (memory := self._memory(start, whole.nbytes, means_to_write)) is None:
            return array
        offset = array.ctypes.data - start
        own = np.frombuffer(memory, np.uint8)  # which a copy of the copy finds as its whole
        return np.ndarray(array.shape, array.dtype, own, offset, array.strides)

    def _of_tensor(self, tensor: torch.Tensor) -> Any:
        is_plain = tensor.is_cpu and tensor.layout is torch.strided and not tensor.requires_grad
        if not is_plain or (storage := tensor.untyped_storage()).nbytes() < LARGE_BYTES:
            return None
        if (memory := self._memory(storage.data_ptr(), storage.nbytes())) is None:
            return tensor
        own = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
        return tensor.new_empty(0).set_(own, tensor.storage_offset(), tensor.shape, tensor.stride())

    def _memory(self, address: int, nbytes: int, always: bool = False) -> Any:
        """None for a file on disk, which may be larger than the host's memory, and is shared."""
        if (span := (address, nbytes)) not in self._memories:
            data = memoryview((ctypes.c_char * nbytes).from_address(address))
            if nbytes < LARGE_BYTES:
                self._memories[span] = bytearray(data)
            else:
                is_shared = not always and _is_on_disk(address)
                self._memories[span] = None if is_shared else _copied_on_write(data)
        return self._memories[span]


def _plain_copy(value: Any) -> Any:
    """Many times quicker than a deep copy, for samples such as lists of tokens."""
    if (kind := type(value)) in ATOMS:
        return value
    if kind not in (list, tuple, dict):
        raise TypeError(kind)
    if ATOMS.issuperset(map(type, value.values() if kind is dict else value)):
        return kind(value)
    if kind is dict:
        return {key: _plain_copy(each) for key, each in value.items()}
    return kind(map(_plain_copy, value))


def _is_on_disk(address: int) -> bool:
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, _, _, _, inode, *name = line.split()
        start, end = (int(each, 16) for each in span.split(b"-"))
        if start <= address < end:
            return inode != b"0" and not b"".join(name).startswith(_IN_MEMORY)
    return False


class _File:
    def __init__(self, data: memoryview) -> None:
        self.descriptor = os.memfd_create("paft-dataset")
        finalize(self, os.close, self.descriptor)
        with open(self.descriptor, "wb", closefd=False) as file:
            file.write(data)


class _Mapping(mmap.mmap):
    file: _File  # which stays in ``_files`` for as long as a copy lives


def _copied_on_write(data: memoryview) -> mmap.mmap:
    """All copies of the same bytes share their pages, but for those that a dataset shuffles."""
    if (file := _files.get(key := xxh3_128_digest(data))) is None:
        file = _files[key] = _File(data)
    memory = _Mapping(file.descriptor, data.nbytes, mmap.MAP_PRIVATE)
    memory.file = file
    return memory
