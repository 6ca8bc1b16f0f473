"""Whom a member waits for, and how often its host waits for a GPU. Stand-ins play the GPU."""

from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch

from paft.collectives.transport import cuda
from paft.collectives.transport import group as groups
from tests.collectives.members import run, until


def test_a_member_waits_for_a_peer_until_that_has_done_its_part_or_the_group_ends():
    def body(member):
        group = member.group()
        assert not group.waits_for_peer()
        if member.index:
            member.hear("waiting")
            group.submit(lambda transport: transport.exchange([0])).wait()
            return
        pending = group.submit(lambda transport: transport.exchange([1]))
        assert group.waits_for_peer()
        member.tell("waiting")
        pending.wait()
        assert not group.waits_for_peer()
        group.submit(lambda transport: transport.exchange([1]))
        assert group.waits_for_peer()
        group.abort()
        assert not group.waits_for_peer()

    run(2, body)


def test_a_kernel_that_waits_for_this_members_own_gpu_is_not_a_peers_fault(monkeypatch):
    marks, reached = iter(["backward", "sum"]), set()
    stream = Mock(mark=lambda _: [next(marks)], has_reached=reached.issuperset)
    monkeypatch.setattr(cuda, "SideStream", lambda _: stream)
    monkeypatch.setattr(groups, "_transport", lambda *_: Mock())
    group = groups.Group(Mock(), 0, 2, device=torch.device("cpu"), address="127.0.0.1")
    try:
        pending = group.submit(lambda _: None)
        until(lambda: pending.result)
        assert not group.waits_for_peer()
        reached.add("backward")
        assert group.waits_for_peer()
        reached.add("sum")
        assert not group.waits_for_peer()
    finally:
        group.abort()


def test_the_notes_of_all_peers_go_to_the_gpu_once_and_come_back_in_one_copy(monkeypatch):
    copies, cpu = [], torch.Tensor.cpu
    monkeypatch.setattr(cuda, "current_stream", Mock())
    monkeypatch.setattr(cuda.backends, "coalesced", lambda *_: nullcontext())
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda t: copies.append("up") or t)
    monkeypatch.setattr(torch.Tensor, "cpu", lambda t: copies.append("down") or cpu(t))
    transport = cuda.NcclTransport(Mock(), 0, 4, "127.0.0.1", torch.device("cpu"))
    transport._group = Mock(recv=lambda tensors, peer, _: tensors[0].fill_(peer))
    peers, note = [1, 2, 3], torch.zeros(5, dtype=torch.uint8)
    receives = [(1, note.clone()), (2, torch.zeros(2, dtype=torch.int64)), (3, note.clone())]
    transport.exchange(peers, [(peer, note) for peer in peers], receives)
    assert [tensor.tolist() for _, tensor in receives] == [[1] * 5, [2] * 2, [3] * 5]
    assert copies == ["up", "down"]


def test_kernels_that_torchs_watchdog_cut_short_are_not_taken_for_a_result(monkeypatch):
    monkeypatch.setattr(cuda, "current_stream", Mock())
    transport = cuda.NcclTransport(Mock(), 0, 2, "127.0.0.1", torch.device("cpu"))
    transport._nccl = Mock(has_ended_itself=Mock(side_effect=[False, True]))
    with pytest.raises(cuda.GroupError, match="a connection to a peer failed"):
        transport.exchange([1])
