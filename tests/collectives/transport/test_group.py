import gc
import os
import random
import signal
import subprocess
import sys
import threading
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist

from paft.collectives.transport import gloo
from paft.collectives.transport.group import Group, GroupError
from paft.system.threads import ThreadError
from tests.collectives.members import FileRendezvous, run, until


def swap(group, tensor):
    """Queue sending `tensor` to every peer and receiving theirs."""

    def job(transport):
        received = [(peer, torch.empty_like(tensor)) for peer in group.peers]
        transport.exchange(group.peers, [(peer, tensor) for peer in group.peers], received)
        transport.exchange(group.peers)
        return [int(values[0]) for _, values in received]

    return group.submit(job)


def swap_until_it_fails(group, tensor):
    with pytest.raises(GroupError):
        while True:
            swap(group, tensor).wait()


def is_closed():
    return not any(thread.name.startswith("paft-group") for thread in threading.enumerate())


def holdings():
    process = psutil.Process()
    return process.num_threads(), process.num_fds()


def test_members_connect_on_loopback_and_leave_the_default_group_alone():
    def body(member):
        received = swap(member.group(), torch.tensor([member.index])).wait()
        addresses = {connection.laddr.ip for connection in psutil.Process().net_connections("tcp")}
        return received, addresses, dist.is_initialized()

    assert run(3, body) == [(peers, {"127.0.0.1"}, False) for peers in ([1, 2], [0, 2], [0, 1])]


def test_a_group_of_one_starts_nothing():
    def body(member):
        before = holdings()
        group = member.group()
        assert holdings() == before
        group.abort()
        with pytest.raises(GroupError):
            group.check()

    run(1, body)


def test_a_peer_may_be_later_than_any_timeout(monkeypatch):
    timeout = gloo.CONNECT_TIMEOUT / 20
    monkeypatch.setattr(gloo, "CONNECT_TIMEOUT", timeout)

    def body(member):
        def be_late():
            if member.index == 1:
                threading.Event().wait(1.3 * timeout.total_seconds())

        be_late()
        group = member.group()
        be_late()
        return swap(group, torch.tensor([member.index])).wait()

    assert run(3, body) == [[1, 2], [0, 2], [0, 1]]


def test_abort_ends_the_wait_for_a_peer_that_never_comes():
    def body(member):
        if member.index == 1:
            member.store(0).get("gloo/0")
            return member.tell("published")
        store = member.store(0)
        group = member.group(store=store)
        task = swap(group, torch.zeros(1))
        threading.Thread(target=lambda: (member.hear("published"), group.abort())).start()
        with pytest.raises(GroupError, match="aborted"):
            task.wait()
        group.abort()
        with pytest.raises(GroupError, match="aborted"):
            swap(group, torch.zeros(1)).wait()
        store.over.set()
        return until(is_closed)

    run(2, body)


def test_abort_frees_a_member_whose_peer_published_its_address_and_never_called(monkeypatch):
    monkeypatch.setattr(gloo, "CONNECT_TIMEOUT", timedelta(hours=1))

    def body(member):
        before, get = holdings(), gloo._Addresses.get
        # Which of two members makes the call depends on their ports, so they take turns to stall.
        for generation in range(12):
            stalls, finished = generation % 2 == member.index, f"finished-{generation}"

            def stalling_get(store, key, stalls=stalls, finished=finished):
                if stalls:
                    member.hear(finished)
                address = get(store, key)
                if not stalls:
                    member.tell(f"connecting-{finished}")
                return address

            gloo._Addresses.get = stalling_get
            group = member.group(generation)
            member.hear(f"connecting-{finished}")
            group.abort()
            if not stalls:
                until(is_closed)
                member.tell(finished)
            until(lambda: holdings() == before)

    run(2, body)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=lambda fault: fault.name)
def test_a_peer_lost_in_the_middle_of_a_message_leaves_nothing_behind(fault):
    large = 64 << 20  # more than the sockets hold

    def body(member):
        before = holdings()
        group = member.group()
        incoming = torch.zeros(large, dtype=torch.uint8)
        outgoing = torch.ones(large, dtype=torch.uint8)
        peer = 1 - member.index
        task = group.submit(
            lambda transport: transport.exchange([peer], [(peer, outgoing)], [(peer, incoming)])
        )
        if member.index == 1:
            return member.tell("pid", str(os.getpid()).encode())
        victim = psutil.Process(int(member.hear("pid")))
        while not incoming[0]:
            pass
        victim.send_signal(fault)
        until(lambda: victim.status() in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE))
        group.submit(lambda transport: transport.exchange([peer]))
        group.abandon()
        with pytest.raises(GroupError):
            task.wait()
        incoming.zero_()
        victim.resume()
        until(lambda: holdings() == before)
        return int(incoming.max())

    assert run(2, body, victims=[1])[0] == 0


def test_neighbours_of_a_killed_member_fail_without_an_abort():
    def body(member):
        group = member.group()
        swap(group, torch.zeros(1)).wait()
        member.barrier("connected")
        if member.index == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        swap_until_it_fails(group, torch.zeros(1 << 18))
        until(is_closed)

    run(4, body, victims=[2])


def test_groups_aborted_at_any_moment_leak_no_thread_or_descriptor():
    def body(member):
        chance, tensor, before = random.Random(member.index), torch.zeros(1 << 20), holdings()
        gc.disable()
        for generation in range(40):
            member.barrier(generation)
            store = member.store(generation)
            group = member.group(store=store)
            timer = threading.Timer(chance.random() / 25, group.abort)
            timer.start()
            swap_until_it_fails(group, tensor)
            timer.join()
            store.over.set()
        until(lambda: holdings() == before)

    run(3, body)


def test_bytes_that_arrive_within_one_exchange_are_traffic_and_a_silent_peer_is_none():
    parts = [torch.zeros(1000) for _ in range(3)]

    def body(member):
        group = member.group()
        transport = group.submit(lambda transport: transport).wait()
        if member.index == 1:
            for number, part in enumerate(parts):
                member.hear(f"send-{number}")
                transport._gloo.send([part.add_(1)], 0, 0).wait()
            member.hear("seen")
            return group.submit(lambda transport: transport.exchange([0])).wait()
        task = group.submit(
            lambda transport: transport.exchange([1], receives=[(1, p) for p in parts])
        )
        until(lambda: len(transport._receiving) > len(parts))
        seen = [group.traffic(), group.traffic()]
        for number, part in enumerate(parts):
            member.tell(f"send-{number}")
            until(part.all)
            seen.append(group.traffic())
        seen.append(group.traffic())
        member.tell("seen")
        task.wait()
        return [*seen, group.traffic(), group.traffic()]

    waiting, slow, ended = ["still"] * 2, ["moving", "crawling", "crawling"], ["moving", "still"]
    assert run(2, body)[0] == [*waiting, *slow, "still", *ended]


@pytest.mark.parametrize("error", [MemoryError, SystemExit, RuntimeError])
def test_a_jobs_own_exception_is_not_blamed_on_a_peer(error):
    def fail(transport):
        raise error("here")

    def body(member):
        group = member.group()
        if member.index:
            return swap_until_it_fails(group, torch.zeros(1))
        with pytest.raises(ThreadError, match=f"{error.__name__}: here"):
            group.submit(fail).wait()
        return until(is_closed)

    run(2, body)


@pytest.mark.parametrize("name", ["paft-group", "paft-group-closer", "paft-group-visitor"])
def test_a_thread_that_cannot_start_fails_the_group_and_leaves_no_other(name, monkeypatch):
    start = threading.Thread.start

    def refusing(thread):
        if thread.name == name:
            raise RuntimeError("can't start new thread")
        start(thread)

    def body(member):
        if member.index == 0:
            monkeypatch.setattr(threading.Thread, "start", refusing)
            store = member.store(0)
            with pytest.raises(ThreadError, match=f"{name} failed"):
                swap(member.group(store=store), torch.zeros(1)).wait()
            store.over.set()
            until(is_closed)

    run(2, body)


def test_an_unknown_backend_is_refused(monkeypatch, tmp_path):
    monkeypatch.setenv("PAFT_BACKEND", "mpi")
    with pytest.raises(ValueError, match="gloo or nccl"):
        Group(FileRendezvous(tmp_path), 0, 2, device=torch.device("cpu"), address="127.0.0.1")


EXITS_WITH_OPEN_GROUPS = """
import os, signal, sys, threading, torch
from pathlib import Path
from tests.collectives.members import Member

class FreezesOncePublished:
    def __init__(self, store):
        self.put = lambda *entry: (store.put(*entry), os.kill(os.getpid(), signal.SIGSTOP))
        self.get = store.get

folder = Path(sys.argv[1])
if not (child := os.fork()):
    os.closerange(0, 3)
    peer = Member(1, 2, folder)
    peer.group("busy").submit(lambda transport: None).wait()
    peer.hear("connected")
    peer.group("connecting", store=FreezesOncePublished(peer.store("connecting")))
    threading.Event().wait(60)
    os._exit(1)

print(child, flush=True)
me = Member(0, 2, folder)
busy = me.group("busy")
busy.submit(lambda transport: None).wait()
me.tell("connected")
os.waitpid(child, os.WUNTRACED)
busy.submit(lambda transport: transport.exchange([1], receives=[(1, torch.zeros(1))]))
me.group("connecting")
me.group("alone")
me.store("connecting").get("gloo/0"), me.store("alone").get("gloo/0")
sys.exit(7)
"""


def test_open_groups_with_a_frozen_peer_do_not_hold_up_exit(tmp_path, pytestconfig):
    command = [sys.executable, "-c", EXITS_WITH_OPEN_GROUPS, tmp_path]
    with subprocess.Popen(command, cwd=pytestconfig.rootpath, stdout=subprocess.PIPE) as process:
        frozen = int(process.stdout.readline())
        try:
            assert process.wait(60) == 7
        finally:
            process.kill()
            os.kill(frozen, signal.SIGKILL)
