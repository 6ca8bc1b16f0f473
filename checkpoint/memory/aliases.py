"""Finds the tensors whose memory the script can write without torch counting it."""

from collections import Counter
from collections.abc import Iterable
from weakref import WeakValueDictionary

import torch

from .. import private
from ..state.capture import Captured

_read_only: "WeakValueDictionary[int, torch.Tensor]" = WeakValueDictionary()


def only_read(aliases: Iterable[torch.Tensor]) -> None:
    """These are paft's own, and nothing is written through them."""
    _read_only.update({id(alias): alias for alias in aliases})


def watchable(captured: Captured, indices: Iterable[int]) -> list[int]:
    """Those of the tensors that may be copied in the background, since a write would show.

    An alias from `.data` has a count of writes of its own, so any unknown holder rules one out. So
    does host memory that numpy or another process has had, which torch never resizes. The samples
    that are taken on the host need a contiguous tensor.
    """
    known = [*captured.tensors, *captured.owners, *_read_only.values()]
    known += [base for base in map(private.base_of, known) if base is not None]
    distinct = {id(tensor): tensor for tensor in known}.values()
    ours = Counter(private.storage_and_holders(tensor)[0] for tensor in distinct)

    def is_watchable(tensor: torch.Tensor) -> bool:
        if tensor.is_cpu and not (tensor.is_contiguous() and tensor.untyped_storage().resizable()):
            return False
        storage, holders = private.storage_and_holders(tensor)
        return holders <= ours[storage]

    return [index for index in indices if is_watchable(captured.tensors[index])]
