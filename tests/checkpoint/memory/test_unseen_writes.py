"""Writes that torch does not count, made before the copy thread has read anything."""

import ctypes
import threading

import pytest
import torch
from torch import nn

from paft import checkpoint
from paft.checkpoint import Checkpointer, CheckpointError, image
from paft.checkpoint.memory import copying
from paft.checkpoint.memory.staging import Stager
from paft.checkpoint.state.capture import Changes, flatten
from tests.checkpoint.disks import steps_in
from tests.checkpoint.ranks import on_ranks
from tests.checkpoint.states import assert_same, frozen, train, training

WIDE = 1000  # The samples then leave out the second value of each tensor.


@pytest.fixture(params=["Checkpointer", "job"])
def save_and(request, url, new, monkeypatch):
    """Stores a state, calls `write` before its copy, and `undo` before anyone looks for writes."""
    written = threading.Event()

    def save_and(state, write, undo=lambda: None):
        def late_copy(pairs, real=copying.copy_now):
            in_background = threading.current_thread() is not threading.main_thread()
            assert not in_background or written.wait(60)
            real(pairs)
            if in_background:
                undo()

        monkeypatch.setattr(copying, "copy_now", late_copy)
        if request.param == "job":
            store = new(url)
            assert store.stage(1, state, durable=True, meta={})
            write()
            written.set()
            store.confirm(1)
            store.flush(60)
        else:
            with Checkpointer(url, overlap=True) as saver:
                saver.save(1, state)
                write()
                written.set()

    return save_and


def weight(state):
    return state["model"].norm.weight


def moment(state):
    return state["optimizer"].state[weight(state)]["exp_avg"]


def deferred(state):
    """The names of the tensors that a save leaves to the copy thread."""
    captured = flatten(state)
    later = Stager(linger=False, checksums=False)._deferred(captured, [Changes.AT_STEP])
    return {captured.layout.shards[index].tensor.name for index in later}


@pytest.mark.parametrize("tensor", [weight, moment])
def test_a_write_through_an_earlier_array_is_not_stored(url, save_and, tensor):
    state = training(steps=1, width=WIDE)
    array, expected = tensor(state).detach().numpy(), frozen(state)
    save_and(state, lambda: array.put(1, 7))
    assert_same(checkpoint.load(url), expected)


@pytest.mark.parametrize("tensor", [weight, moment])
def test_nor_is_one_through_an_earlier_alias(url, save_and, tensor):
    state = training(steps=1, width=WIDE)
    alias, expected = tensor(state).data, frozen(state)
    save_and(state, lambda: alias[1].fill_(7))
    assert_same(checkpoint.load(url), expected)


def test_nor_is_one_through_a_new_array_where_there_has_been_one(url, save_and):
    state = training(steps=1, width=WIDE)
    weight(state).detach().numpy().put(1, 5)
    expected = frozen(state)
    save_and(state, lambda: weight(state).detach().numpy().put(1, 7))
    assert_same(checkpoint.load(url), expected)


def test_nor_is_one_to_a_tensor_that_is_not_contiguous(url, save_and):
    state = training(steps=1)
    table = state["model"].embed.weight
    table.data = table.data.t().contiguous().t()
    expected = frozen(state)
    save_and(state, lambda: ctypes.memset(table.data_ptr(), 0, table.nbytes))
    assert_same(checkpoint.load(url), expected)


@pytest.mark.parametrize("undone", [False, True])
def test_a_kernel_that_writes_through_a_pointer_fails_the_save(url, save_and, undone):
    state = training(steps=1, width=WIDE)
    at, nbytes = weight(state).data_ptr(), weight(state).nbytes
    before = ctypes.string_at(at, nbytes)
    with pytest.raises(CheckpointError, match=r": model/norm\.weight changed outside"):
        save_and(
            state,
            lambda: ctypes.memset(at, 0, nbytes),
            lambda: undone and ctypes.memmove(at, before, nbytes),
        )
    assert steps_in(url) == []


def test_an_ordinary_state_is_copied_in_the_background_also_after_a_restore(url):
    state, resumed = training(steps=1), training(1)
    with Checkpointer(url, overlap=True) as saver:
        saver.save(1, state)
        saver.restore(resumed)
    for each in state, resumed:
        train(each)
        assert len(deferred(each)) == 3 * 4  # Each parameter has two moments and a count.


def test_the_image_for_a_heal_is_no_alias_of_the_scripts():
    state = training(steps=1)
    everything, _held = deferred(state), image.capture(state)
    assert deferred(state) == everything
    _alias = weight(state).data
    assert deferred(state) == everything - {"model/norm.weight"}


def defer_shards(rank):
    from torch.distributed.fsdp import fully_shard

    for device in "cpu", "meta":  # FSDP2 holds another number of views in each case.
        with torch.device(device):
            model = nn.Sequential(nn.Linear(3, 5))
        fully_shard(model)
        if device == "meta":
            model.to_empty(device="cpu")
        state = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
        model(torch.ones(2, 3)).sum().backward()
        state["optimizer"].step()
        assert deferred(state) == {"model/0.weight", "model/0.bias"}
        _alias = model[0].weight.data
        assert deferred(state) == {"model/0.bias"}


def test_nor_are_the_views_that_fsdp2_holds():
    on_ranks(2, defer_shards)
