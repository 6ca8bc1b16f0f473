"""What torch does not publish about tensors and meshes."""

import ctypes
import gc
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor

_CUDA_GRAPHS = "torch._inductor.cudagraph_trees"
# CUDA's fused copy lacks some of the rarer dtypes.
_FUSED_COPIES = {torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64}
_WITH_MEMORY = (Tensor, torch.nn.Parameter, torch.UntypedStorage)

add_to_each, copy_each = torch._foreach_add_, torch._foreach_copy_
# Of a tensor's storage. Unlike `data_ptr()`, it does not count as a write. See `lazy_copy`.
address: Callable[[Tensor], int] = torch._C._data_address  # type: ignore[attr-defined]


def versions(tensors: Iterable[Tensor]) -> list[int]:
    """Each rises with every write in place."""
    return [tensor._version for tensor in tensors]


def is_dtensor(tensor: object) -> bool:
    return hasattr(tensor, "_local_tensor")


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, or a plain tensor itself, outside autograd."""
    part: Tensor = getattr(tensor, "_local_tensor", tensor)
    if type(part).__name__ == "AsyncCollectiveTensor":
        part = part.wait()  # type: ignore[attr-defined]
    return part.detach()


def dtensor_like(other: Any, part: Tensor) -> Any:
    """With this rank's part as given."""
    return type(other)(part, other._spec, requires_grad=False)


def storage_id(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def has_storage_alone(tensor: Tensor) -> bool:
    """Whether it fills a storage that nothing else can reach.

    A storage that cannot be resized has borrowed its memory, as from a CUDA graph, whose next
    replay writes there. The first replays of a compiled model give storages that do not show it.
    """
    storage = tensor.untyped_storage()
    if storage.nbytes() != tensor.nbytes:
        return False
    if not storage.resizable() or (tensor.is_cuda and _CUDA_GRAPHS in sys.modules):
        return False
    return torch._C._storage_Use_Count(storage._cdata) == 2  # `tensor` and `storage` count


def is_dense(tensor: Tensor) -> bool:
    """Whether its memory holds just its values, in row-major order."""
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def readable(tensor: Tensor) -> memoryview:
    """A dense CPU tensor's bytes, for as long as it lives. `numpy()` would count as a write."""
    start = address(tensor) + int(tensor.storage_offset()) * tensor.itemsize
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(start))


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy with one call for each device and dtype, since only then does a GPU fuse the copies."""
    kinds: dict[object, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    for target, source in zip(targets, sources, strict=True):
        if target.dtype in _FUSED_COPIES:
            kinds[target.device, source.device, target.dtype].append((target, source))
        else:
            target.copy_(source)
    for pairs in kinds.values():
        copy_each([target for target, _ in pairs], [source for _, source in pairs])


def clone_all(tensors: Sequence[Tensor]) -> list[Tensor]:
    clones = list(map(torch.empty_like, tensors))
    copy_all(clones, tensors)
    return clones


def lazy_copy(tensor: Tensor, *, with_aliases: bool = False) -> Tensor | None:
    """A copy that shares the tensor's memory, and its `address`, until either may be written.

    torch then moves that one to new memory, whether the write is in place, through `.data`, through
    numpy or by a raw kernel. So this gives None if something may hold a pointer to the memory: an
    alias (`with_aliases`, only one that numpy may have made), or a CUDA graph.
    """
    part: Tensor = getattr(tensor, "_local_tensor", tensor)
    storage = part.untyped_storage()
    ours = 2 if part._base is None else 3  # the tensor, `storage`, and what it is a view of
    aliased = torch._C._storage_Use_Count(storage._cdata) > ours
    if aliased and not (with_aliases and storage.resizable()):
        return None
    graphs = part.is_cuda and (_CUDA_GRAPHS in sys.modules or graph_made().is_set())
    # Observers' kernels resize placeholders, of one element or none, which `_unshared` cannot see.
    placeholder = part.shape == (1,) and not isinstance(tensor, torch.nn.Parameter)
    if graphs or not part.numel() or placeholder:
        return None
    _unshare_before_resizing()
    try:
        return torch._lazy_clone(local(tensor))
    except RuntimeError:  # the memory is numpy's, a file's, or shared between processes
        return None


@cache
def graph_made() -> threading.Event:
    """Set if the script has a CUDA graph at the first call, or captures one later."""
    made, kind = threading.Event(), torch.cuda.CUDAGraph
    if any(issubclass(type(each), kind) for each in gc.get_objects()):
        made.set()
    begin = kind.capture_begin

    @wraps(begin)
    def capture_begin(*arguments: Any, **options: Any) -> None:
        made.set()
        begin(*arguments, **options)

    kind.capture_begin = capture_begin  # type: ignore[method-assign]
    return made


@cache
def _unshare_before_resizing() -> None:
    """torch 2.13 fails an assertion at the first write to shared memory that it has resized."""
    for kind, name in (
        (Tensor, "resize_"),
        (Tensor, "resize_as_"),
        (torch.UntypedStorage, "resize_"),
    ):
        setattr(kind, name, _unshared(getattr(kind, name)))


def _unshared(resize: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(resize)
    def method(self: Any, *arguments: Any, **options: Any) -> Any:
        if not torch.compiler.is_compiling() and type(self) in _WITH_MEMORY:
            with suppress(RuntimeError):  # a sparse or a functional tensor has none
                self.data_ptr()
        return resize(self, *arguments, **options)

    return method


class Seal:
    """Tells whether a gradient may have changed, in constant time and with no GPU synchronisation.

    `_version` misses writes through `.data` or numpy. So the storage is also marked copy-on-write:
    the first request for a writable pointer clears the mark, and copies nothing, as no clone is
    left. Only a write through a pointer that was obtained before the seal goes unseen.
    """

    __slots__ = ("_grad", "_values", "_version")

    def __init__(self, grad: Tensor, values: Tensor) -> None:
        self._grad, self._version = grad, grad._version
        self._values = values if values.numel() else None
        if self._values is not None:
            torch._lazy_clone(values)

    def holds(self, grad: Tensor | None, values: Tensor | None) -> bool:
        if grad is not self._grad or values is None or self._grad._version != self._version:
            return False
        return self._values is None or (
            torch._C._is_cow_tensor(values)  # type: ignore[attr-defined]
            and torch._C._is_alias_of(values, self._values)  # type: ignore[attr-defined]
            and values.stride() == self._values.stride()
        )
