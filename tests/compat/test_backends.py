import socket
import struct
import subprocess
import sys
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


MEMBERS = """
import os, torch
from concurrent.futures import ThreadPoolExecutor
from paft.compat import backends

store, device, groups = torch.distributed.HashStore(), torch.device("cuda", 1), []

def member(index):
    def meet(name, value):
        store.set(f"{name}/{index}", value)
        met.append(len(value))
        return [store.get(f"{name}/{peer}") for peer in range(3)]

    met, nccl = [], backends.nccl(meet, index, 3, device)
    groups.append(nccl)  # without a GPU, their destructors abort
    assert not met, "the constructor, which nothing can interrupt, waited for peers"
    try:
        nccl.connect()
    except torch.AcceleratorError:
        pass
    assert (nccl._backend.rank(), nccl._backend.bound_device_id) == (index, device)
    assert not nccl.has_ended_itself()
    try:
        nccl.group.abort()
    except RuntimeError:
        pass
    assert nccl.has_ended_itself()
    nccl.close()
    assert not nccl._backend.options.enable_reconfigure
    return met[-1]

print(*ThreadPoolExecutor(3).map(member, range(3)), flush=True)
os._exit(0)
"""


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="transport/test_cuda.py goes further")
@pytest.mark.skipif(
    torch.__version__ < (2, 16) or not dist.is_nccl_available(), reason="another backend"
)
def test_the_rewritten_nccl_backend_meets_its_peers_up_to_where_it_needs_a_gpu(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    ids = subprocess.check_output([sys.executable, "-c", MEMBERS], text=True, timeout=200)
    assert ids.split() == ["128", "0", "0"]  # bytes that each member gave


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
