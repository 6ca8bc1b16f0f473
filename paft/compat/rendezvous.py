"""Where a replica's ranks meet when the script calls ``init_process_group()``.

Left alone, torch listens on every interface, and each rank waits for a reverse DNS look-up.
"""

import itertools
import os
import sys
from datetime import timedelta
from typing import Any

from torch._C._distributed_c10d import FileStore, TCPStore


def arrange(store_file: str | None, listener: int | None) -> None:
    """Meet in ``store_file`` if there is one; else rank 0 serves on ``listener``."""
    module = sys.modules["torch.distributed.rendezvous"]  # a function hides this name
    create = module._create_c10d_store
    own_port = int(os.environ["MASTER_PORT"])
    rounds = itertools.count()
    servers: list[TCPStore] = []

    def create_store(
        host: str, port: int, rank: int, size: int, timeout: timedelta, *rest: Any, **named: Any
    ) -> Any:
        if port == own_port and store_file is not None:
            store = FileStore(f"{store_file}.{next(rounds)}", size)
            store.set_timeout(timeout)
            return store
        if port == own_port and listener is not None and not servers:
            # torch's own store for this port then shares this server.
            servers.append(
                TCPStore(
                    host,
                    port,
                    is_master=True,
                    wait_for_workers=False,
                    multi_tenant=True,
                    master_listen_fd=listener,
                )
            )
        return create(host, port, rank, size, timeout, *rest, **named)

    module._create_c10d_store = create_store  # type: ignore[attr-defined]
