"""Saving: what is stored, what it holds up, and what happens when the writing fails."""

import fcntl
import gc
import os
import resource
import subprocess
import sys
import termios
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from torch import nn

from paft import checkpoint
from paft.checkpoint import Checkpointer, CheckpointError
from paft.checkpoint.memory import copying, pages
from paft.checkpoint.store import chunks
from tests.checkpoint.disks import steps_in
from tests.checkpoint.ranks import context, on_ranks
from tests.checkpoint.states import assert_same, frozen, train, training


def started_by(action):
    before = set(psutil.Process().children())
    action()
    (process,) = set(psutil.Process().children()) - before
    return process


def test_values_are_stored_as_they_were_at_the_call(disk):
    state = training(steps=1) | {"log": {"losses": [1.0]}}
    expected = frozen(state)
    disk.open.clear()
    with Checkpointer(disk.url) as saver:
        saved = saver.save(1, state)
        state["model"].embed.weight.data.zero_()
        state["log"]["losses"].append(2.0)
        train(state)
        assert not saved.done()
        disk.open.set()
    assert_same(checkpoint.load(disk.url), expected)


@pytest.mark.parametrize("warm", [False, True])
def test_an_overlapped_copy_lets_the_forward_pass_run_and_holds_the_optimizer(
    url, monkeypatch, warm
):
    state = training(steps=1)
    state["ema"] = nn.Linear(2, 2).requires_grad_(False)
    held, copy, wait_for = threading.Event(), copying.copy_now, copying.wait_for

    def late_copy(pairs):
        assert threading.current_thread() is threading.main_thread() or held.wait(60)
        copy(pairs)

    with Checkpointer(url, overlap=True) as saver:
        if warm:
            saver.save(0, state).result()
        monkeypatch.setattr(copying, "copy_now", late_copy)
        monkeypatch.setattr(copying, "wait_for", lambda task: (held.set(), wait_for(task)))
        expected = frozen(state)
        saver.save(1, state)
        state["ema"].weight.zero_()
        train(state)  # The copy starts only once the optimizer is waiting for it.
    assert_same(checkpoint.load(url), expected)
    assert not state["optimizer"]._optimizer_step_pre_hooks


def test_a_third_save_waits_for_slow_storage_and_none_is_skipped(disk):
    state = {"w": torch.ones(3)}
    disk.open.clear()
    with Checkpointer(disk.url) as saver, ThreadPoolExecutor(1) as thread:
        first = saver.save(1, state)
        saver.save(2, state)
        third = thread.submit(lambda: (saver.save(3, state), first.exception(60)))
        with pytest.raises(TimeoutError):
            third.result(0.1)
        disk.open.set()
        third.result(60)
    assert steps_in(disk.url) == [1, 2, 3]


def test_storage_that_is_away_is_reported_once_and_training_goes_on(disk, caplog):
    state = {"w": torch.ones(3)}
    with Checkpointer(disk.url) as saver:
        disk.away = True
        assert "the storage is away" in str(saver.save(1, state).exception())
        disk.away = False
        saver.save(2, state).result()
        disk.away = True
        saver.save(3, state)
        with pytest.raises(CheckpointError, match=r"step 3 was not saved.*the storage is away"):
            saver.wait()
        disk.away = False
        saver.save(4, state)
    assert steps_in(disk.url) == [2, 4] and "step 3 was not saved" in caplog.text


def test_a_failed_last_save_is_raised_at_the_end_but_hides_no_other_error(disk):
    disk.away = True
    with pytest.raises(CheckpointError, match="step 1"), Checkpointer(disk.url) as saver:
        saver.save(1, {})
    with pytest.raises(KeyError), Checkpointer(disk.url) as saver:
        saver.save(1, {})
        raise KeyError
    with pytest.raises(CheckpointError, match="closed"):
        saver.save(2, {})


def test_a_killed_writer_and_a_full_disk_fail_one_save_each(tmp_path):
    state = {"w": torch.randn(100_000)}
    with Checkpointer(tmp_path, keep=5) as saver:
        writer = started_by(lambda: saver.save(1, state).result())
        saver.wait()
        writer.rlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        state["w"] += 1
        with pytest.raises(CheckpointError, match=r"step 2 .*File too large"):
            saver.save(2, state).result()
        writer.suspend()
        saved = saver.save(3, state)
        sending = saver._engine._writer._channel.socket
        while not unread_by_peer(sending):
            os.sched_yield()
        writer.kill()
        with pytest.raises(CheckpointError, match=r"step 3 .*writer died"):
            saved.result()
        assert steps_in(tmp_path) == [1]
        saver.save(4, state)
    assert steps_in(tmp_path) == [1, 4] and len(list((tmp_path / "data").iterdir())) == 2
    assert_same(checkpoint.load(tmp_path), state)


def unread_by_peer(channel):
    return any(fcntl.ioctl(channel, termios.TIOCOUTQ, bytes(4)))


def test_too_little_shared_memory_is_an_error_that_gives_the_size(url):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    state = {"w": torch.zeros(3 << 18)}
    with Checkpointer(url) as saver:
        resource.setrlimit(resource.RLIMIT_FSIZE, (2 << 20, limits[1]))
        try:
            with pytest.raises(CheckpointError, match="needs 4 MiB of memory"):
                saver.save(1, state)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        saver.save(2, state)
    assert steps_in(url) == [2]


def save_a_hundred_times(rank, folder):
    state, worker = {"w": torch.randn(1 << 17)}, psutil.Process()

    def save(steps):
        for step in steps:
            state["w"] *= 1.001
            saver.save(step, state)

    def footprint(steps):
        save(steps)
        saver.wait()
        buffers = [area for area in worker.memory_maps(grouped=False) if "paft-" in area.path]
        memory = worker.memory_info().rss + writer.memory_info().rss
        return memory, (len(buffers), worker.num_fds(), writer.num_fds())

    descriptors = worker.num_fds()
    with Checkpointer(folder, keep=2) as saver:
        writer = started_by(lambda: saver.save(0, state).result())
        writer.suspend()  # The second buffer is made only when storage falls behind.
        save([1, 2])
        writer.resume()
        early, late = footprint(range(3, 20)), footprint(range(20, 120))
    assert late[1] == early[1] and late[0] - early[0] < 30 * state["w"].nbytes
    assert worker.num_fds() == descriptors and not writer.is_running()


def test_a_hundred_saves_keep_memory_descriptors_and_storage_flat(tmp_path):
    """In a process of its own: here, any collection may close what earlier tests dropped."""
    on_ranks(1, save_a_hundred_times, tmp_path)
    assert len(list((tmp_path / "data").iterdir())) <= 4


def test_a_script_needs_no_main_guard_and_no_close(tmp_path):
    (tmp_path / "checkpoint.py").write_text("raise ImportError")
    (tmp_path / "train.py").write_text(
        "import torch\nfrom paft import checkpoint\nprint('ran')\n"
        "checkpoint.Checkpointer('run [1] é').save(3, {'w': torch.ones(2)})\n"
    )
    done = subprocess.run([sys.executable, "train.py"], cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"ran\n", b"")
    assert checkpoint.load(tmp_path / "run [1] é")["w"].tolist() == [1, 1]


def save_and_return(url):
    Checkpointer(url).save(3, {"w": torch.ones(2)})


def test_a_child_of_multiprocessing_finishes_its_saves_without_a_close(tmp_path):
    child = context.Process(target=save_and_return, args=(tmp_path,))
    child.start()
    child.join(120)
    assert child.exitcode == 0 and steps_in(tmp_path) == [3]


def test_a_dropped_checkpointer_finishes_its_saves_and_ends_its_thread(disk):
    disk.open.clear()
    saver = Checkpointer(disk.url)
    saver.save(1, {}), saver.save(2, {})
    thread = saver._engine.thread
    del saver
    gc.collect()
    disk.open.set()
    thread.join(60)
    assert not thread.is_alive() and steps_in(disk.url) == [1, 2]


def test_a_reader_whose_checkpoint_is_pruned_under_it_takes_the_next(url, monkeypatch):
    def read_late(*args, real=chunks.read):
        monkeypatch.undo()
        saver.save(2, {"w": torch.zeros(2)})
        saver.wait()
        real(*args)

    with Checkpointer(url, keep=1) as saver:
        saver.save(1, {"w": torch.ones(2)}).result()
        monkeypatch.setattr(chunks, "read", read_late)
        assert checkpoint.load(url)["w"].tolist() == [0, 0]


def test_a_step_that_is_saved_again_gives_its_later_values(url):
    with Checkpointer(url) as saver:
        for step, value in ((5, 1), (5, 2), (9, 3), (7, 4)):
            saver.save(step, {"value": value})
    assert checkpoint.load(url, 5) == {"value": 2} and checkpoint.load(url) == {"value": 4}


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda url: Checkpointer(url, keep=0), "keep must be a positive integer"),
        (lambda url: Checkpointer(url, keep_every="10"), "keep_every must be"),
        (lambda url: Checkpointer(""), "expected a folder or a URL"),
        (lambda url: Checkpointer("s4://bucket"), "s4"),
        (lambda url: Checkpointer(url).save(-1, {}), "between 0 and"),
        (lambda url: Checkpointer(url).save({}, 1), "step must be an integer"),
        (lambda url: Checkpointer(url).save(1, nn.Linear(1, 1)), "state must be a dict"),
        (lambda url: Checkpointer(url).restore({}, step=3), "no checkpoint in"),
        (lambda url: Checkpointer(url).restore({}, step="3"), "step must be an integer"),
        (lambda url: checkpoint.load(url), "no checkpoint in"),
    ],
)
def test_bad_arguments_are_named(url, action, message):
    with pytest.raises(CheckpointError, match=message):
        action(url)


def test_a_restore_frees_its_copy_of_the_state_without_a_collection(url, monkeypatch):
    state, sources = training(steps=1), []

    def copy_all(pairs, real=pages.copy_all):
        sources.extend(weakref.ref(source) for _, source in pairs)
        real(pairs)

    monkeypatch.setattr(pages, "copy_all", copy_all)
    with Checkpointer(url) as saver:
        saver.save(1, state)
        gc.disable()
        try:
            saver.restore(state)
            assert sources and all(source() is None for source in sources)
        finally:
            gc.enable()
