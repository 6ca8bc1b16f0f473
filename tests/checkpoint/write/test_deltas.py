import pytest
import torch

from paft import checkpoint
from paft.checkpoint import Checkpointer
from paft.checkpoint.store import catalog
from paft.checkpoint.store.storage import Storage
from tests.checkpoint.disks import summary
from tests.checkpoint.states import assert_same, frozen


def weights(seed, count=300_000):
    return torch.randn(count, generator=torch.Generator().manual_seed(seed))


def stored_bytes(url):
    return sum(Storage(url).filesystem.du(url, total=False).values())


def test_deltas_refer_to_the_base_and_never_to_each_other(url):
    state, history = {"w": weights(0)}, {}
    with Checkpointer(url) as saver:
        for step in range(4):
            state["w"] += 1e-5 * weights(step + 1)
            history[step] = frozen(state)
            saver.save(step, state)
    for step, expected in history.items():
        assert_same(checkpoint.load(url, step), expected)
        assert summary(url, step).needs == ([0] if step else [])
    assert summary(url, 3).stored_bytes < 0.6 * summary(url, 0).stored_bytes


@pytest.mark.parametrize("compress", [True, False])
def test_unchanged_chunks_are_never_rewritten_while_they_are_most_of_the_state(url, compress):
    state = {"frozen": weights(0, 1_000_000), "tuned": weights(1, 50_000)}
    with Checkpointer(url, keep=1, compress=compress) as saver:
        for step in range(8):
            state["tuned"] = weights(step + 2, 50_000)
            saver.save(step, state).result()
            assert not step or summary(url).stored_bytes <= state["tuned"].nbytes
    assert_same(checkpoint.load(url), state)


def test_a_new_base_is_taken_when_deltas_stop_paying(url):
    state = {"w": weights(0)}
    with Checkpointer(url, keep=1) as saver:
        for step, change in enumerate([0, 1e-5, 10, 1e-5, 1e-5]):
            state["w"] += change * weights(step + 1)
            saver.save(step, state)
    assert summary(url).needs == [3]
    assert_same(checkpoint.load(url), state)
    assert len(Storage(url).list(catalog.DATA)) == 2


def test_a_small_constant_does_not_keep_a_large_old_file_alive(url):
    state = {"w": weights(0), "mask": weights(1, 1000)}
    with Checkpointer(url, keep=1, compress=False) as saver:
        for step in range(4):
            state["w"] += 1
            saver.save(step, state)
    assert summary(url).stored_bytes == state["w"].nbytes
    assert stored_bytes(url) < 1.02 * state["w"].nbytes
    assert_same(checkpoint.load(url), state)


def test_a_base_that_someone_removed_is_written_again(url):
    state = {"w": weights(0), "frozen": weights(1)}
    with Checkpointer(url) as saver:
        saver.save(1, state)
        saver.wait()
        Storage(url).filesystem.rm(f"{url}/data", recursive=True)
        state["w"] += 1e-5
        saver.save(2, state)
    assert_same(checkpoint.load(url), state)


def test_tensors_may_come_go_and_change_shape_between_saves(url):
    states = [
        {"a": weights(0)},
        {"a": weights(0).view(torch.int32), "b": weights(1, 10)},
        {"a": weights(0, 600_000), "b": weights(1, 1000)},
        {"b": weights(1, 1000) + 1e-5},
        {},
    ]
    with Checkpointer(url) as saver:
        for step, state in enumerate(states):
            saver.save(step, state)
    for step, state in enumerate(states):
        assert_same(checkpoint.load(url, step), state)


def test_a_failed_save_does_not_spoil_the_next(disk):
    state = {"w": weights(0)}
    with Checkpointer(disk.url) as saver:
        for step, change in enumerate([0, 10, 10, 1e-5, 1e-5]):
            state["w"] += change * weights(step + 1)
            disk.refused = "/manifests/" if step == 2 else None
            assert (saver.save(step, state).exception() is None) == (step != 2)
            assert step == 2 or torch.equal(checkpoint.load(disk.url)["w"], state["w"])
