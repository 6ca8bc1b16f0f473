"""Slots that compute wrongly and raise nothing."""

import pytest

import paft
from paft import events
from tests import jobs
from tests.end_to_end.sharded.references import SCRIPT, one_replica
from tests.training import train

THREE = {"replicas": 3, "flags": ["--spares", "1", "--min-replicas", "3"]}
WRONG = """if replica == 1 and once("wrong"):
    wrong = lambda grad: {} if counts["steps"] >= {} else grad
    model.head.weight.register_hook(wrong)"""
FLIP = "(grad.view(torch.int32) ^ 1).view(grad.dtype)"


def audited(every, **more):
    return {"exact": True, "audit_every": every, **more}


def accused(run):
    return [loss for loss in run.losses if loss.cause.kind == "miscomputed"]


def notes(run):
    return [note.text for note in run.events(events.Note)]


@pytest.mark.parametrize(("size", "step"), [("1e6", 6), ("nan", 6), ("bit", 9)])
@pytest.mark.slow
def test_a_wrong_slot_is_named_and_changes_no_bit(tmp_path, undisturbed, size, step):
    fault = f"miscompute:replica=1,step=6,size={size}"
    run = jobs.run(tmp_path, inject=[fault], job=audited(4), **THREE)
    assert run.hash == undisturbed().hash
    assert [(loss.replica, loss.step) for loss in accused(run)] == [(1, step)]
    assert [
        each.slot for each in run.events(events.SlotChanged) if each.state == "quarantined"
    ] == ["0/1"]
    assert [began.reason for began in run.rollbacks] == ["miscomputed"]


@pytest.mark.slow
def test_a_rollback_goes_further_back_until_its_replay_agrees(tmp_path, undisturbed):
    # The audits of steps 21 to 81 miss it, as they would a fault that strikes now and then.
    sly = f"{FLIP} if counts['steps'] % 10 or counts['steps'] >= 90 else grad"
    script = {"steps": 95, "batch_size": 6}
    hooks = {"start": WRONG.format(f"({sly})", 15)}
    job = audited(10, checkpoint_every=10, keep=1)
    run = jobs.run(tmp_path, hooks=hooks, job=job, checkpoints=True, **script, **THREE)
    assert run.hash == undisturbed(**script).hash
    assert [(loss.replica, loss.step) for loss in accused(run)] == [(1, 91)]
    assert [began.step for began in run.rollbacks] == [40, 0]


@pytest.mark.slow
def test_without_storage_old_snapshots_are_kept_for_the_rollback(tmp_path, undisturbed):
    script = {"steps": 85, "batch_size": 6}
    run = jobs.run(
        tmp_path, hooks={"start": WRONG.format(FLIP, 75)}, job=audited(8), **script, **THREE
    )
    assert run.hash == undisturbed(**script).hash
    assert [(began.step, began.source) for began in run.rollbacks] == [(32, "memory")]


@pytest.mark.slow
def test_sharded_ranks_are_named_whether_they_err_before_fsdp_reduces_or_after(tmp_path):
    calm = one_replica(tmp_path / "calm", 2, steps=8)
    flags = ["--replica-size", "2", "--spares", "3", "--min-replicas", "3"]
    faults = ["miscompute:slot=0/0,step=6,size=1e6", "miscompute:slot=0/5,step=8,size=nan"]
    script = {"script": SCRIPT, "steps": 8, "flips": 3, "job": audited(2)}
    run = jobs.run(tmp_path / "stormy", replicas=3, flags=flags, inject=faults, **script)
    blamed = [(loss.replica, loss.cause.rank) for loss in accused(run)]
    assert blamed == [(1, 1), (0, 0), (2, 1)]
    ends = [{(end["rank"], end["hash"]) for end in each.records("end")} for each in (calm, run)]
    assert ends[0] == ends[1]


@pytest.mark.slow
def test_a_lone_replica_names_the_rank_and_the_slot_that_disagree_with_themselves(tmp_path):
    calm = one_replica(tmp_path / "calm", 2, steps=6)
    flags = ["--replica-size", "2", "--spares", "2"]
    faults = [
        "miscompute:slot=0/1,step=2,size=bit,chance=0.5",
        "miscompute:slot=0/0,step=6,size=nan,chance=0.3",
    ]
    script = {
        "script": SCRIPT,
        "steps": 6,
        "job": audited(1),
        "checkpoints": str(tmp_path / "kept"),
    }
    run = jobs.run(tmp_path / "stormy", replicas=1, flags=flags, inject=faults, **script)
    assert [(loss.cause.rank, loss.cause.slot) for loss in accused(run)] == [(1, "0/1"), (0, "0/0")]
    assert "when it is repeated" in run.output
    ends = [{(end["rank"], end["hash"]) for end in each.records("end")} for each in (calm, run)]
    assert ends[0] == ends[1]


def test_a_bare_process_that_disagrees_with_itself_stops_and_its_next_launch_goes_back(tmp_path):
    stored = {"folder": str(tmp_path), "checkpoints": True, "job": audited(4, checkpoint_every=2)}
    # The audit of step 5 misses the first of these errors.
    flaky = f"""passes = iter(range(1000))
wrong = lambda grad: {FLIP} if counts["steps"] in (2, 8) and next(passes) % 3 else grad
model.head.weight.register_hook(wrong)"""
    with pytest.raises(paft.JobError, match="differs in its digest, when it is repeated"):
        train.main(hooks={"start": flaky}, **stored)
    assert train.main(**stored) == train.main(folder=str(tmp_path))


@pytest.mark.slow
def test_two_replicas_tell_a_gross_error_and_both_go_back_for_a_small_one(tmp_path, undisturbed):
    two = {"replicas": 2, "flags": ["--spares", "1"], "job": audited(4)}
    gross = jobs.run(tmp_path / "gross", hooks={"start": WRONG.format("grad * 1e6", 5)}, **two)
    assert gross.hash == undisturbed().hash
    assert [loss.replica for loss in accused(gross)] == [1]
    small = jobs.run(tmp_path / "small", hooks={"start": WRONG.format(FLIP, 5)}, **two)
    assert not accused(small)
    assert small.hash == undisturbed().hash
    assert "no two agree" in small.losses[0].cause.text


@pytest.mark.slow
def test_a_verdict_outlives_the_whole_job(tmp_path, undisturbed):
    script = {"steps": 30, "batch_size": 6}
    stored = {"checkpoints": True, "job": audited(4, checkpoint_every=2, keep=None), **script}
    words = jobs.command(
        tmp_path, inject=["miscompute:replica=1,step=14,size=bit"], **THREE, **stored
    )
    with jobs.start(words, tmp_path) as launcher:
        assert any("replica 1 lost" in line for line in launcher.stdout)
        launcher.kill()
    assert train.main(folder=str(tmp_path), **stored) == undisturbed(**script).hash
    slots = jobs.run(tmp_path, **THREE, **stored).events(events.SlotChanged)
    assert {each.slot for each in slots if "an earlier launch" in each.reason} == {"0/1"}


def test_no_launch_goes_on_from_condemned_steps_or_gives_them_up_unasked(tmp_path):
    stored = {
        "folder": str(tmp_path),
        "checkpoints": True,
        "job": {"checkpoint_every": 1, "keep": 1},
    }
    train.main(**stored)
    (tmp_path / "checkpoints" / "rollbacks").mkdir()
    (tmp_path / "checkpoints" / "rollbacks" / "2-3").touch()
    with pytest.raises(paft.JobError, match="any step after 3, and nothing before step 12 is kept"):
        train.main(**stored)


@pytest.mark.slow
def test_kernels_that_are_not_deterministic_are_told_once_and_errors_still_caught(tmp_path):
    noisy = """noise = torch.Generator(); noise.seed()
jitter = lambda grad: grad * (1 + 1e-6 * torch.randn(grad.shape, generator=noise))
for parameter in model.parameters(): parameter.register_hook(jitter)
"""
    hooks = {"start": noisy + WRONG.format("grad * 2", 20)}
    run = jobs.run(tmp_path, hooks=hooks, job={"audit_every": 2}, steps=25, **THREE)
    assert sum("not deterministic" in text for text in notes(run)) == 1
    assert [(loss.replica, loss.step) for loss in accused(run)] == [(1, 21)]


@pytest.mark.slow
def test_real_spikes_and_overflows_accuse_nobody(tmp_path):
    script = jobs.ROOT / "scripts" / "benchmarks" / "spiky_job.py"
    run = jobs.run(tmp_path, script=script, replicas=3, steps=150)
    (end,) = run.records("end")
    assert min(end["overflows"], end["spikes"]) >= 3
    assert not run.losses
    assert not notes(run)
    assert sum(commit.audit > 0 for commit in run.events(events.Committed)) >= end["overflows"]
