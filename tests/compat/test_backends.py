import socket
import struct
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist

from paft.collectives.transport import gloo
from paft.compat import backends


def test_gloo_publishes_the_address_on_which_it_listens():
    store, device = dist.HashStore(), dist.ProcessGroupGloo.create_device("127.0.0.1")
    group = backends.gloo_group(store, 0, 1, device, timedelta(seconds=60))
    if not hasattr(store, "list_keys"):
        pytest.skip("this torch cannot list a store's keys")
    (key,) = store.list_keys()
    assert key.rpartition("/")[2] == str(group.rank())
    listening = [s.laddr for s in psutil.Process().net_connections() if s.status == "LISTEN"]
    assert gloo.endpoint(backends.gloo_sockaddr(store.get(key))) in listening


def test_a_call_to_gloo_names_its_member():
    """transport/test_group.py shows that gloo takes it for that member's."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        backends.call_gloo(server.getsockname(), 3)
        with server.accept()[0] as call:
            assert struct.unpack("n", call.recv(64)) == (3,)


def test_nccls_store_passes_on_member_zeros_id_and_nothing_else():
    met = []
    store = backends.NcclStore(lambda *entry: met.append(entry) or [b"id", b""])
    store.set("0", b"id")
    store.set("exception_dump", b"")
    assert store.get("0") == b"id"
    assert not store.check(["exception_dump"])
    assert met == [("nccl/0", b"id"), ("nccl/0", b"")]


@pytest.mark.parametrize(
    "name", ["_set_default_backend", "_register_backend", "_start_coalescing", "_end_coalescing"]
)
def test_process_groups_have_what_nccl_needs(name):
    """On a GPU, transport/test_cuda.py uses them."""
    assert callable(getattr(dist.ProcessGroup, name))


def test_collectives_are_counted_in_every_group(mesh):
    before = backends.collectives_begun()
    for group in None, dist.new_group([0]), mesh["tp"].get_group():
        dist.all_reduce(torch.ones(1), group=group)
    assert backends.collectives_begun() == before + 3
