"""Keeps torchrun's attempts apart, though its store outlives them.

Left alone, a restarted rank reads the address that its peer had in the attempt before, and fails
to connect. Hosts count restarts differently, so the count cannot serve as a prefix.
"""

import os
import secrets
import sys
import time
from datetime import timedelta
from typing import Any

from torch._C._distributed_c10d import PrefixStore, Store

_PAUSE = 0.01
_PATIENCE = 600.0


def keep_apart() -> None:
    """Give each ``init_process_group()`` on torchrun's store a prefix that was never used."""
    module = sys.modules["torch.distributed.rendezvous"]  # a function hides this name
    create = module._create_c10d_store

    def create_store(
        host: str, port: int, rank: int, size: int, timeout: timedelta, *rest: Any, **named: Any
    ) -> Store:
        store: Store = create(host, port, rank, size, timeout, *rest, **named)
        if str(port) != os.environ.get("MASTER_PORT"):
            return store
        return PrefixStore(from_first(store, rank, size, secrets.token_hex(8)), store)

    module._create_c10d_store = create_store  # type: ignore[attr-defined]


def from_first(store: Store, rank: int, size: int, text: str) -> str:
    """Rank 0's text, and never that of an earlier rank 0: it answers a question that is new."""
    token = secrets.token_hex(8)
    if rank:
        store.set(f"paft/question/{rank}", token)
        first, _, text = store.get(f"paft/answer/{token}").decode().partition(" ")
        store.set(f"paft/heard/{first}/{rank}", "")
        return text
    waiting, deadline = list(range(1, size)), time.monotonic() + _PATIENCE
    while waiting:
        for peer in list(waiting):
            # Read first: once the peer has heard, its question may be for a later call.
            question = store.get(f"paft/question/{peer}").decode()
            if store.check([f"paft/heard/{token}/{peer}"]):
                waiting.remove(peer)
            else:
                store.set(f"paft/answer/{question}", f"{token} {text}")
        if waiting and time.monotonic() > deadline:
            raise TimeoutError(f"waited {_PATIENCE:.0f} s for torchrun's ranks {waiting} to start")
        time.sleep(_PAUSE)
    return text
