"""Members share one GPU. They come from a fork server, as CUDA does not survive a fork."""

import os
import signal
import threading
from functools import partial

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from paft.collectives import transfer
from paft.collectives.digest import digest
from paft.collectives.reduce import buckets
from paft.collectives.reduce.reduction import ReduceGroup, Reducer
from paft.collectives.transport.group import GroupError
from tests.collectives import members
from tests.collectives.members import bits, until
from tests.collectives.states import blank, state
from tests.collectives.steps import (
    Traffic,
    assert_gradients,
    backward,
    compute,
    expected,
    gradient_bits,
    inputs,
    mlp,
    share_out,
    step,
)

pytestmark = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")
both_backends = pytest.mark.parametrize("backend", ["gloo", "nccl"])

WEIGHTS = [0.3, 1, 2.7, 0, 1, 1.9, 1]


def run(size, body, backend, **options):
    return members.run(size, partial(on_gpu, body, backend), start="forkserver", **options)


def on_gpu(body, backend, member):
    os.environ["PAFT_BACKEND"] = backend
    # NCCL refuses two ranks on one GPU of one host; as separate hosts they talk over loopback.
    os.environ.update(NCCL_HOSTID=f"host{member.index}", NCCL_IB_DISABLE="1")
    buckets.MIN_BYTES, buckets.HOOKED_BYTES, transfer.PIECE_BYTES["cuda"] = 1, 0, 4096
    return body(member)


def reducer_of(model, exact):
    return Reducer(list(model.parameters()), exact=exact, sharded=False)


def slow_then_edited(model, position):
    torch.cuda._sleep(20_000_000)  # the host runs ahead, so a missing stream order shows
    backward(model, position)
    model[2].weight.grad.data[3, 3] += position


def sums(member):
    group, seen = member.group(device="cuda"), {}
    alone = member.group(f"alone{member.index}", [member.index], device="cuda")
    for exact in (False, True):
        model = mlp("cuda")
        reducer = reducer_of(model, exact)
        for work in (backward, slow_then_edited):
            step(reducer, group, model, share_out(7, member.size), work, WEIGHTS)
            seen[exact] = gradient_bits(model)
            assert_gradients(model, expected(mlp("cuda"), 7, work, WEIGHTS))
    step(reducer, alone, model, share_out(7, 1), slow_then_edited, WEIGHTS)
    assert gradient_bits(model) == seen[True]

    reducer = reducer_of(model, exact=False)
    reducer.begin_step(1)
    extras = [torch.tensor([member.index], device="cuda"), torch.tensor(member.index + 0.5)]
    reduced = reducer.reduce(ReduceGroup(group, ()), b"x" * 900 * member.index, extras, 1)
    assert [len(note) for note in reduced.notes] == [0, 900, 1800]
    assert [(extra.item(), extra.is_cuda) for extra in reduced.extras] == [(1, True), (1.5, False)]
    return seen


@both_backends
def test_sums_are_right_identical_and_exact(backend):
    first, *others = run(3, sums, backend)
    assert others == [first, first]


def overlaps(member):
    model, group = mlp("cuda"), member.group(device="cuda")
    reducer, traffic = reducer_of(model, exact=False), Traffic(group)
    for _ in range(3):
        step(reducer, group, model, share_out(2, 2))
    x, reduce_group, before = torch.ones(17, device="cuda"), ReduceGroup(group, ()), traffic.buckets
    reducer.begin_step(2)
    torch.cuda.set_sync_debug_mode("error")
    compute(reducer, reduce_group, model, [member.index], lambda *_: model(x).sum().backward())
    group.submit(lambda transport: None).wait()
    torch.cuda.set_sync_debug_mode("default")
    sent = traffic.buckets - before
    reducer.reduce(reduce_group, b"", [], 0)
    return sent


def test_nccl_buckets_leave_during_backward_with_no_host_synchronisation():
    assert run(2, overlaps, "nccl") == [4, 4]


def loses_a_member(fault, member):
    model, group, shares = mlp("cuda"), member.group(device="cuda"), share_out(6, 3)
    reducer = reducer_of(model, exact=True)
    step(reducer, group, model, shares)
    undisturbed, reduce_group = gradient_bits(model), ReduceGroup(group, shares)
    member.barrier("first step")
    if member.index == 2:
        os.kill(os.getpid(), fault)
    reducer.begin_step(6)
    threading.Timer(0.5, group.abort).start()
    compute(reducer, reduce_group, model, shares[member.index])
    with pytest.raises(GroupError):
        reducer.reduce(reduce_group, b"", [], 0)
    retry = ReduceGroup(member.group(1, [0, 1], device="cuda"), ((0, 1, 5), (2, 3, 4)))
    compute(reducer, retry, model, [5 - member.index])
    reducer.reduce(retry, b"", [], 0).apply(6)
    assert gradient_bits(model) == undisturbed


@both_backends
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=lambda fault: fault.name)
def test_survivors_regroup_and_keep_their_work(backend, fault):
    run(3, partial(loses_a_member, fault), backend, victims=[2])


def regroups(member):
    model, held = mlp("cuda"), []
    reducer, threads = reducer_of(model, exact=False), threading.active_count()
    for generation in range(6):
        group = member.group(generation, device="cuda")
        step(reducer, group, model, share_out(2, 2))
        member.barrier(generation)
        group.abort()
        until(lambda: threading.active_count() == threads)
        held.append((psutil.Process().num_threads(), torch.cuda.memory_allocated()))
    assert_gradients(model, expected(mlp("cuda"), 2))
    assert held[-1] == held[2], held


@both_backends
def test_rebuilt_groups_leak_no_thread_or_memory(backend):
    run(2, regroups, backend)


def heals(member):
    group, model = member.group(device="cuda"), mlp("cuda")
    if member.index < 2:
        donation = transfer.donate(group, b"h", state("cuda"), donors=[0, 1], joiners=[2])
    else:
        tensors = blank(state("cuda"))
        transfer.receive(group, lambda _: tensors, donors=[0, 1], midway=list)
        assert list(map(bits, tensors)) == list(map(bits, state("cuda")))
    step(reducer_of(model, exact=False), group, model, share_out(3, 3))
    assert_gradients(model, expected(mlp("cuda"), 3))
    if member.index < 2:
        donation.wait()


@both_backends
def test_a_joiner_heals_and_takes_part_in_the_step(backend):
    run(3, heals, backend)


def shards(member):
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    model, group = mlp("cuda"), member.group(device="cuda")
    for part in (*model, model):
        fully_shard(part)
    reducer = Reducer(list(model.parameters()), exact=True, sharded=True)
    for _ in range(3):
        step(reducer, group, model, share_out(4, 2))
        assert_gradients(model, expected(mlp("cuda"), 4))


def test_fsdp2_hooks_on_their_own_stream_are_summed_in_order():
    run(2, shards, "nccl")


def in_order(member):
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    model, group, sent = mlp("cuda"), member.group(device="cuda"), []
    group.in_order, reducer, traffic = True, reducer_of(model, exact=True), Traffic(group)

    def collective(grad):
        dist.all_reduce(grad.clone())
        sent.append(traffic.buckets)

    def work(model, position):
        hidden = inputs(position, "cuda").requires_grad_()
        for layer in model:
            (hidden := hidden.clone()).register_hook(collective)
            hidden = layer(hidden)
        hidden.square().sum().backward()

    for _ in range(2):
        step(reducer, group, model, share_out(2, 2), work)
        assert_gradients(model, expected(mlp("cuda"), 2))
    return sent


def test_nccl_buckets_leave_between_the_scripts_own_nccl_collectives():
    assert run(2, in_order, "nccl") == [[0, 0, 0, 0, 5, 6, 7, 8]] * 2


def digests(member):
    tensors = [*state("cuda"), torch.zeros(40 << 20, dtype=torch.uint8, device="cuda")]
    seen = [digest(tensors), digest([tensor.clone() for tensor in tensors])]
    for place in (0, 3, (32 << 20) + 1, -1):
        tensors[-1][place] ^= 128
        seen.append(digest(tensors))
    assert seen[0] == seen[1]
    assert len(set(seen)) == 5


def test_the_digest_on_the_device_sees_flipped_bits():
    run(1, digests, "nccl")
