"""Copies a dataset, so that each reader has its own position, without multiplying its tables."""

import copy
import ctypes
import gc
import inspect
import mmap
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any
from weakref import WeakValueDictionary, finalize

import numpy as np
import torch
from xxhash import xxh3_128_digest

LARGE_BYTES = 1 << 20
_SHARED = ("threading", "multiprocessing", "concurrent", "queue")  # are never taken apart
_NOT_COPIED = (type, ModuleType, FunctionType, GeneratorType, FrameType)
_NAME = "paft-dataset"

_files: "WeakValueDictionary[bytes, _File]" = WeakValueDictionary()  # by checksum


def copy_of(value: Any) -> Any:
    """A deep one, which shares what cannot be copied: locks, threads, connections and files."""
    shared: dict[int, Any] = {}
    memories: dict[tuple[int, int], Any] = {}  # views of one tensor stay so
    for table in _tables(value):
        shared[id(table)] = _stand_in(table, memories)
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


def _tables(value: object) -> Iterator[Any]:
    """The large arrays and tensors that a deep copy would meet."""
    pending, seen = [value], set()
    while pending:
        if (kind := type(part := pending.pop())) in (int, float, str) or id(part) in seen:
            continue
        seen.add(id(part))
        if isinstance(part, np.ndarray) and kind in (np.ndarray, np.memmap):
            if part.nbytes >= LARGE_BYTES and not part.dtype.hasobject:
                yield part
        elif isinstance(part, torch.Tensor) and kind is torch.Tensor:
            is_plain = part.is_cpu and part.layout is torch.strided and not part.requires_grad
            if is_plain and part.untyped_storage().nbytes() >= LARGE_BYTES:
                yield part
        elif not (issubclass(kind, _NOT_COPIED) or hasattr(kind, "__deepcopy__")):
            pending += () if _is_shared(part) else gc.get_referents(part)


def _stand_in(table: Any, memories: dict[tuple[int, int], Any]) -> Any:
    """A mapped file may be larger than the host's memory, and is shared as loader workers do."""
    if isinstance(table, np.ndarray):
        if not table.flags.writeable or _is_in_file(table.ctypes.data):
            return table
        order: Any = "F" if table.flags.f_contiguous else "C"
        dense = np.asarray(table, order=order)
        memory = _copied_on_write(dense.ctypes.data, dense.nbytes)
        return np.ndarray(table.shape, table.dtype, memory, order=order)
    storage = table.untyped_storage()
    if (span := (storage.data_ptr(), storage.nbytes())) not in memories:
        memories[span] = None if _is_in_file(span[0]) else _copied_on_write(*span)
    if memories[span] is None:
        return table
    own = torch.frombuffer(memories[span], dtype=torch.uint8).untyped_storage()
    return table.new_empty(0).set_(own, table.storage_offset(), table.shape, table.stride())


def _is_in_file(address: int) -> bool:
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, _, _, _, inode, *_ = line.split()
        start, end = (int(each, 16) for each in span.split(b"-"))
        if start <= address < end:
            return inode != b"0" and _NAME.encode() not in line
    return False


class _File:
    def __init__(self, data: memoryview) -> None:
        self.descriptor = os.memfd_create(_NAME)
        finalize(self, os.close, self.descriptor)
        with open(self.descriptor, "wb", closefd=False) as file:
            file.write(data)


class _Mapping(mmap.mmap):
    file: _File  # which stays in ``_files`` for as long as a copy lives


def _copied_on_write(address: int, nbytes: int) -> mmap.mmap:
    """All copies of the same bytes share their pages, but for those that a dataset shuffles."""
    data = memoryview((ctypes.c_char * nbytes).from_address(address))
    if (file := _files.get(key := xxh3_128_digest(data))) is None:
        file = _files[key] = _File(data)
    memory = _Mapping(file.descriptor, nbytes, mmap.MAP_PRIVATE)
    memory.file = file
    return memory
