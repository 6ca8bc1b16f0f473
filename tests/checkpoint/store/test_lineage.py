"""A folder that is mounted late, vanishes or is swapped under a run."""

import pytest
import torch

from paft import checkpoint
from paft.checkpoint import Checkpointer, CheckpointError, timing
from paft.checkpoint.errors import OvertakenError, StorageError
from paft.checkpoint.job_checkpointer import Branch
from paft.checkpoint.store import chunks
from tests.checkpoint.disks import Faulty, steps_in
from tests.checkpoint.jobs import Notices, found, keep

pytestmark = pytest.mark.usefixtures("no_pauses")

STATE = {"w": torch.ones(4)}


def mount(files):
    """Put `files` in the place of all that the disk holds, and give that."""
    before = dict(Faulty.store)
    Faulty.store.clear()
    Faulty.store.update(files)
    return before


def stored(store, *steps):
    for step in steps:
        keep(store, step)
    store.flush(60)


@pytest.fixture
def share(new, disk):
    """The files of a run that is not mounted, whose name loses every tie."""
    stored(new(disk.url, branch=Branch("0", 1, None, 0)), 90, 100)
    return mount({})


@pytest.mark.parametrize("saves_before", [0, 1])
def test_a_checkpointer_leaves_alone_what_appears_after_its_restore(disk, share, saves_before):
    with Checkpointer(disk.url, keep=1) as saver:
        assert saver.restore(STATE) is None
        for step in range(saves_before):
            saver.save(step, STATE)
        saver.wait()
        mount(share)
        with pytest.raises(CheckpointError, match=r"holds step 100 of another run.*mounted late"):
            saver.save(200, STATE).result()
    assert Faulty.store == share


@pytest.mark.parametrize(
    ("restores", "branch"),
    [
        (True, Branch("z", 1, None, 0)),
        (True, Branch("z", 3, "y", 5)),
        (False, Branch("z", 1, "resumed-from", 5)),
        (False, Branch("z", 3, None, 0)),
    ],
)
def test_a_job_stops_at_checkpoints_that_it_or_its_first_leader_never_saw(
    new, disk, share, restores, branch
):
    notices = Notices()
    store = new(disk.url, None, notices, branch, keep=1)
    assert not restores or found(store) is None
    mount(share)
    keep(store, 10)
    assert "holds step 100" in notices.until("overtaken").text
    with pytest.raises(OvertakenError, match="holds step 100"):
        keep(store, 20)
    assert Faulty.store == share


def test_a_rollback_does_not_adopt_checkpoints_that_appeared_under_the_job(
    new, disk, share, tmp_path
):
    store = new(disk.url, tmp_path)
    assert found(store) is None
    stored(store, 1)
    assert found(new(disk.url, tmp_path)) == (1, "memory")
    mount(share)
    with pytest.raises(OvertakenError, match="holds step 100"):
        found(new(disk.url, tmp_path))


def test_a_run_that_resumed_from_a_stale_copy_does_not_supersede_the_original(disk):
    with Checkpointer(disk.url) as saver:
        saver.save(50, STATE).result()
        stale = dict(Faulty.store)
        saver.save(100, STATE)
    original = mount(stale)
    with Checkpointer(disk.url, keep=1) as saver:
        assert saver.restore(STATE) == 50
        mount(original)
        with pytest.raises(CheckpointError, match="holds step 100"):
            saver.save(60, STATE).result()


def test_a_relaunch_still_overtakes_a_run_that_went_on_saving(url):
    with Checkpointer(url) as old, Checkpointer(url) as relaunched:
        old.save(1, STATE).result()
        assert relaunched.restore(STATE) == 1
        old.save(2, {"w": torch.zeros(4)}).result()
        relaunched.save(2, STATE).result()
    assert checkpoint.load(url)["w"].tolist() == [1] * 4


@pytest.mark.parametrize("listing", [1, 2, 3])
def test_a_swap_in_the_middle_of_a_prune_removes_nothing_of_the_other_run(disk, share, listing):
    seen = []

    def answer(call, path, real):
        if seen or (call == "mv" and "manifests/step-000000002" in path):
            seen.append(call)
        if call == "ls" and seen.count("ls") == listing:
            mount(share)
        return real()

    with Checkpointer(disk.url, keep=1) as saver:
        saver.save(1, {"w": torch.zeros(4)}).result()
        disk.answer = answer
        saver.save(2, STATE)
    assert Faulty.store == share


def test_a_job_waits_for_a_folder_that_vanished_and_goes_on_when_it_is_back(new, disk):
    notices = Notices()
    store = new(disk.url, None, notices)
    stored(store, 1)
    files = mount({})
    keep(store, 2)
    assert "have vanished" in notices.until("failed").text
    Faulty.store.update(files)
    stored(store, 3)
    assert steps_in(disk.url)[0] == 1 and found(new(disk.url)) == (3, "storage")


def test_a_job_whose_folder_stays_away_stores_its_state_and_stops(new, disk, monkeypatch):
    monkeypatch.setattr(timing, "VANISHED_PATIENCE", 0.01)
    store = new(disk.url)
    stored(store, 1)
    mount({})
    with pytest.raises(OvertakenError, match=r"have vanished.*Step 2 was stored there alone"):
        stored(store, 2)
    assert found(new(disk.url)) == (2, "storage")


def test_a_script_may_remove_its_checkpoints_and_is_told(disk, caplog):
    with Checkpointer(disk.url) as saver:
        saver.save(1, STATE)
        saver.wait()
        mount({})
        saver.save(2, STATE)
    assert steps_in(disk.url) == [2] and "have vanished" in caplog.text


def test_a_rollback_waits_for_a_folder_that_has_gone(new, tmp_path):
    store = new(tmp_path / "run")
    store.probe()
    assert store.restore({}, rollback=True) is None
    (tmp_path / "run").rmdir()
    with pytest.raises(StorageError, match="has vanished"):
        store.restore({}, rollback=True)


def test_resume_from_follows_a_live_run_that_prunes_during_the_read(new, url, monkeypatch):
    def read_late(*args, real=chunks.read):
        monkeypatch.setattr(chunks, "read", real)
        stored(live, 2)
        real(*args)

    live = new(f"{url}/live", keep=1)
    stored(live, 1)
    monkeypatch.setattr(chunks, "read", read_late)
    assert found(new(f"{url}/new", resume_from=f"{url}/live")) == (2, "resume_from")
