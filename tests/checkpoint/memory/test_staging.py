"""Training waits for neither a buffer nor a checksum. Each is blocked here until the test says."""

import threading
from types import SimpleNamespace

import pytest
import torch

from paft import checkpoint
from paft.checkpoint import Checkpointer, CheckpointError, cores
from paft.checkpoint.memory import buffers, copying, cuda, pages, snapshots, staging
from paft.checkpoint.state.capture import flatten
from tests.checkpoint.disks import flip_a_bit
from tests.checkpoint.jobs import Notices, found, keep
from tests.checkpoint.states import assert_same, frozen, train, training


@pytest.fixture(autouse=True)
def every_state_is_large(monkeypatch):
    monkeypatch.setattr(staging, "SMALL_BYTES", 0)
    monkeypatch.setattr(snapshots, "BLOCK_BYTES", 256)
    monkeypatch.setattr(pages, "SLICE_BYTES", 512)


@pytest.fixture
def block(monkeypatch, new):
    """Makes background calls of a function wait for the event that it gives."""
    events = []

    def block(owner, name):
        def blocked(*args, real=getattr(owner, name)):  # noqa: B008
            assert threading.current_thread() is threading.main_thread() or go_on.wait(60)
            return real(*args)

        events.append(go_on := threading.Event())
        monkeypatch.setattr(owner, name, blocked)
        return go_on

    yield block
    for event in events:
        event.set()


def snapshot(store, step, state):
    """As a job's step does."""
    taken = store.stage(step, state, durable=False, meta={}, optional=True)
    store.confirm(step)
    store.wait_copied()
    return taken


def make_buffers(store, state, **options):
    store.prepare(state, **options)
    store._stager._maker.drain()


def sizes(folder):
    return [size for path in folder.glob("*/?") if (size := path.stat().st_size)]


def test_a_snapshot_is_left_out_until_its_buffer_is_made(new, tmp_path, block):
    state, store, made = training(steps=1), new(None, tmp_path), block(buffers.Buffer, "_map")
    assert not any(snapshot(store, step, state) for step in range(5))
    made.set()
    store._stager._maker.drain()
    for step in range(5, 9):
        assert snapshot(store, step, state)
        store.wait_published()
    assert len(sizes(tmp_path)) == 2 and new(None, tmp_path).restore(training(1)).step == 8


def test_a_buffer_that_cannot_be_made_is_told(new, tmp_path, monkeypatch):
    def refuse(*_):
        raise CheckpointError("no memory")

    monkeypatch.setattr(buffers.Buffer, "_map", refuse)
    store = new(None, tmp_path, notices := Notices())
    for step in range(4):
        assert not snapshot(store, step, training())
        store._stager._maker.drain()
    assert [notice.text for notice in notices.all()] == ["step 1 was not saved: no memory"]


@pytest.mark.parametrize(("saves", "made"), [(0, 0), (1, 1), (9, 2), (None, 2)])
def test_no_more_buffers_are_made_than_will_be_used(new, tmp_path, saves, made):
    make_buffers(new(None, tmp_path), training(), saves=saves)
    assert len(sizes(tmp_path)) == made


def test_a_checkpoint_waits_for_its_buffer_and_training_does_not(new, url, tmp_path, block):
    state, store, made = training(steps=1), new(url, tmp_path), block(buffers.Buffer, "_map")
    expected = frozen(state)
    assert store.stage(1, state, durable=True, meta={})
    store.confirm(1)
    store.wait_copied()
    train(state, 2)
    assert not sizes(tmp_path)
    made.set()
    store.flush(60)
    assert_same(checkpoint.load(url), expected)
    assert new(None, tmp_path).restore(state).step == 1
    assert_same(state, expected)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_first_save_does_not_wait_for_its_buffer(url, block, overlap):
    state, made = training(steps=1), block(buffers.Buffer, "_map")
    expected = frozen(state)
    with Checkpointer(url, overlap=overlap) as saver:
        saved = saver.save(1, state)
        train(state)
        assert not saved.done() and not saver._engine._buffers.buffer(0).memory.numel()
        made.set()
    assert_same(checkpoint.load(url), expected)


def test_a_checksum_holds_neither_training_nor_the_next_copy(new, tmp_path, block):
    state, store = training(steps=1), new(None, tmp_path)
    make_buffers(store, state)
    summed = block(staging, "digest")
    for step in 1, 2:
        expected = frozen(state)
        assert snapshot(store, step, state)
        train(state)
    assert not snapshot(store, 3, state)  # No buffer is free.
    assert new(None, tmp_path).restore(training(1)) is None
    assert store.copy_seconds > 0
    summed.set()
    store.wait_published()
    assert new(None, tmp_path).restore(state).step == 2
    assert_same(state, expected)


def test_a_checksum_that_ends_within_the_step_counts_at_its_vote(new, tmp_path):
    """So a kill in the next step loses one."""
    state, store = training(steps=1), new(None, tmp_path)
    make_buffers(store, state)
    for step in range(1, 5):
        assert store.stage(step, state, durable=False, meta={}, optional=True)
        store._stager._finisher.drain()  # It needs no `confirm` to begin.
        store.confirm(step)
        assert new(None, tmp_path).restore(training(1)).step == step
        train(state)


def test_checksums_follow_the_copy_and_a_running_copy_leaves_out_the_next(
    new, tmp_path, monkeypatch
):
    state, store = training(steps=1), new(None, tmp_path)
    make_buffers(store, state)
    summing, go_on, slices = threading.Event(), threading.Event(), []

    def copy_one_slice(pairs, real=copying.copy_now):
        if threading.current_thread() is not threading.main_thread():
            assert not slices or go_on.wait(60)
            slices.append(pairs)
        real(pairs)

    monkeypatch.setattr(copying, "copy_now", copy_one_slice)
    monkeypatch.setattr(staging, "digest", lambda b, d=staging.digest: (summing.set(), d(b))[1])
    assert store.stage(1, state, durable=False, meta={}, optional=True)
    assert summing.wait(60) and len(slices) == 1
    assert not store.stage(2, state, durable=False, meta={}, optional=True)
    go_on.set()
    store.confirm(1)
    fresh = training(1)
    assert store.restore(fresh).step == 1
    assert_same(fresh, state)


def test_a_rank_that_is_ahead_keeps_the_snapshot_that_a_slower_one_has(new, tmp_path):
    """A rank that has confirmed step 3 may have published only step 2."""
    store = new(None, tmp_path, size=2)
    for step in 1, 2, 3:
        assert snapshot(store, step, training())  # It leaves out none for want of a buffer.
    store.wait_published()
    assert store.stage(4, training(), durable=False, meta={}, optional=True)
    assert {name.step for name in store._snapshots.lasting().values()} == {2, 3}


def test_a_rank_confirms_a_snapshot_only_once_the_one_before_counts(
    new, tmp_path, block, monkeypatch
):
    store, summed = new(None, tmp_path, size=2), block(staging, "digest")
    assert snapshot(store, 1, training())
    assert store.stage(2, training(), durable=False, meta={}, optional=True)
    assert not store._snapshots.lasting()
    monkeypatch.setattr(copying, "wait_for", lambda t, w=copying.wait_for: (summed.set(), w(t)))
    store.confirm(2)
    assert summed.is_set() and 1 in {name.step for name in store._snapshots.lasting().values()}


@pytest.mark.parametrize("damage", [flip_a_bit, lambda path, at: path.write_bytes(bytes(at))])
def test_a_damaged_snapshot_leaves_the_state_as_it_was(new, tmp_path, damage):
    keep(new(None, tmp_path), 1, training(steps=1))
    damage(tmp_path / "rank-0-of-1" / "0", 3)
    state = training(1)
    expected = frozen(state)
    with pytest.raises(CheckpointError, match="is damaged"):
        new(None, tmp_path).restore(state)
    assert_same(state, expected)


def test_a_large_tensor_is_restored_in_pieces(new, tmp_path, monkeypatch):
    monkeypatch.setattr(snapshots, "BLOCK_BYTES", 1 << 18)
    monkeypatch.setattr(pages, "_PIECE_BYTES", 1 << 18)
    state = {"w": torch.ones(4), "plain": torch.randn(300_001), "turned": torch.randn(600, 500).t()}
    keep(store := new(None, tmp_path), 1, state)
    fresh = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    assert store.restore(fresh).step == 1 and found(store) == (1, "memory")
    assert_same(fresh, state)


class OnGpu(torch.Tensor):
    is_cuda = True


def test_no_copy_from_a_gpu_spans_two_pinned_slices(monkeypatch):
    pinned = []
    monkeypatch.setattr(cuda, "pin", lambda part, device: pinned.append(part))
    monkeypatch.setattr(cuda, "unpin", lambda part, device: None)
    state = {"a": torch.randn(20), "b": torch.randn(30, 11).t(), "c": torch.arange(200)}
    captured, buffer, gpu = flatten(state), buffers.Buffer(), torch.device("cuda")
    captured = captured._replace(tensors=[t.as_subclass(OnGpu) for t in captured.tensors])
    buffer.reserve(captured.nbytes, gpu)
    assert buffer.ready(captured.nbytes, gpu) and sum(map(len, pinned)) == len(buffer.memory)
    views = buffer.views(captured.layout)
    for part, pairs in zip(pinned, copying.in_runs(captured, [0, 1, 2], views), strict=False):
        for destination, source in pairs:
            assert 0 <= destination.data_ptr() - part.data_ptr() <= len(part) - destination.nbytes
            destination.copy_(source)
    assert all(map(torch.equal, views, state.values()))
    buffer.close()


def test_only_the_device_waits_for_its_copy_and_later_writes_are_no_fault():
    arrived, held, writes = threading.Event(), [], []
    device = SimpleNamespace(
        wait=lambda run: arrived.wait(60) and 0.25, hold_current_stream=lambda: held.append(True)
    )
    copy, worker = copying.Copy([[], []], [device], writes.copy), staging.Worker("paft-copy")
    ended = worker.then(lambda: copy.run(linger=False))
    copy.hold()
    writes.append("the optimizer's")
    assert held and not ended.done()
    arrived.set()
    ended.result(60)
    assert list(copy.filled()) == [512, 1024] and copy.seconds >= 0.25
    worker.close()


@pytest.mark.parametrize(
    ("count", "variables", "share"),
    [
        (16, {}, 16),
        (64, {"LOCAL_WORLD_SIZE": "8"}, 8),
        (64, {"LOCAL_WORLD_SIZE": "2", "PAFT_HOST_SLOTS": "8"}, 8),
        (4, {"PAFT_HOST_SLOTS": "8"}, 2),
        (1, {"LOCAL_WORLD_SIZE": "many"}, 1),
        (200, {"LOCAL_WORLD_SIZE": "0"}, cores.MOST_THREADS),
    ],
)
def test_the_ranks_of_a_host_share_its_cores(monkeypatch, count, variables, share):
    host = SimpleNamespace(environ=variables, sched_getaffinity=lambda _: range(count))
    monkeypatch.setattr(cores, "os", host)
    assert cores.share() == share
