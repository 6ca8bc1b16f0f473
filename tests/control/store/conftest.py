import contextlib
import subprocess

import pytest

from paft.control import addresses
from paft.control.store import EtcdJob, open_store
from tests.cluster import servers


@pytest.fixture
def in_etcd(tmp_path, monkeypatch):
    """The store of a job in a real etcd on loopback."""
    with contextlib.ExitStack() as stack:
        ports = [stack.enter_context(addresses.reserve_port(addresses.LOOPBACK)) for _ in range(2)]
        clients, peers = (f"http://{addresses.join(*port.getsockname())}" for port in ports)
        words = [servers.require("etcd"), *servers.etcd_flags("only", clients, {"only": peers})]
        server = stack.enter_context(subprocess.Popen(words, cwd=tmp_path))
        stack.callback(server.kill)
        while not servers.answers(f"{clients}/health"):
            with pytest.raises(subprocess.TimeoutExpired):
                server.wait(0.05)
        store = open_store(EtcdJob((clients,), "mine"))
        claim = store.claim

        def claim_until_the_end(wanted):
            if lease := claim(wanted):
                stack.callback(lease.close)
            return lease

        monkeypatch.setattr(store, "claim", claim_until_the_end)
        yield store
