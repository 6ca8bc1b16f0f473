"""Faults that strike while the job recovers from another, and failures of storage."""

from paft import events
from tests.end_to_end.faults.live import child, has

EVERY = 4


def test_faults_during_a_retry_a_heal_and_a_rollback_are_survived(job):
    gates = {step: job.gate(step) for step in (2, 10, 18, 26, 29)}
    inject = [
        "kill:replica=1,step=2",
        "kill:replica=2,step=2,phase=vote",  # only the retry gets this far
        "kill:replica=all,step=11",
        "kill:phase=restore,step=11",
        f"damage:dir={job.checkpoints},step=19",
        "wipe:step=19",
        "kill:replica=all,step=19",
        "kill:replica=1,step=30",
        "kill:phase=heal,step=31",
        "kill:replica=2,step=45",
        "kill:phase=donate,step=46",
    ]
    job.launch(
        "--replicas", 3, inject=inject, checkpoints=True, checkpoint_every=EVERY, snapshot_every=3
    )
    a_second_death_in_a_retry_leaves_one_to_finish(job, gates[2])
    a_death_in_a_rollback_leaves_the_others_to_restore(job, gates[10])
    a_damaged_checkpoint_gives_way_to_the_one_before(job, gates[18])
    a_rollback_waits_for_storage_that_is_away(job, gates[26])
    a_heal_outlives_its_joiner_and_its_donor(job, gates[29])
    a_dead_writer_is_replaced(job)
    training_goes_on_while_storage_is_away(job)
    job.finish()


def a_second_death_in_a_retry_leaves_one_to_finish(job, gate):
    committed = job.wait(events.Committed, step=2)
    assert job.losses() == [(1, "killed"), (2, "killed")]
    assert (committed.replicas, committed.retries) == (1, 2)
    gate.unlink()


def a_death_in_a_rollback_leaves_the_others_to_restore(job, gate):
    job.wait(events.Saving, kind="durable", step=8)
    job.wait_for_note("gate", step=10)
    job.scene()
    gate.unlink()
    began = job.wait(events.Began)
    assert job.seen(events.Injected, text=has("phase=restore"))
    assert (began.rollback, began.source) == (True, "memory")
    assert began.step in (8, 9)  # the snapshot of step 9 is published in the background


def a_damaged_checkpoint_gives_way_to_the_one_before(job, gate):
    job.wait(events.Saving, kind="durable", step=16)
    job.wait_for_note("gate", step=18)
    job.scene()
    gate.unlink()
    began = job.wait(events.Began)
    assert (began.source, began.step) == ("storage", 12)
    job.wait(events.Saving, kind="damaged", step=16)


def a_rollback_waits_for_storage_that_is_away(job, gate):
    job.wait(events.Saving, kind="durable", step=24)
    job.wait_for_note("gate", step=26)
    job.scene()
    with job.storage_away():
        job.kill_workers(wipe=job.launchers)
        gate.unlink()
        job.wait(events.Note, text=has("the rollback waits for storage"))
    began = job.wait(events.Began)
    assert (began.source, began.step) == ("storage", 24)


def a_heal_outlives_its_joiner_and_its_donor(job, gate):
    job.scene()
    gate.unlink()
    job.wait(events.Injected, text=has("phase=heal"))
    job.wait(events.Injected, text=has("phase=donate"))
    job.until(lambda: len(job.losses()) == 4, "four deaths")
    job.trains_on(3)


def a_dead_writer_is_replaced(job):
    job.scene()
    job.wait(events.Saving, kind="durable")
    leader = next(note for note in reversed(job.notes("step")) if note["leads"])
    child(job.worker(leader["replica"]), "paft.checkpoint.service").kill()
    step = job.notes("step")[-1]["step"]
    job.wait(events.Saving, kind="durable", step=lambda later: later > step + EVERY)
    assert not job.losses()


def training_goes_on_while_storage_is_away(job):
    job.scene()
    with job.storage_away():
        job.wait(events.Saving, kind="failed")
        job.trains_on(3)
        job.scene()
    job.wait(events.Saving, kind="durable")
