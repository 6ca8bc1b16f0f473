"""A run that starts from another's state trains with its own script's settings."""

import fsspec
import pytest
from torch.optim import lr_scheduler as lr

from tests.training.recovery.runs import ROWS, same, train


def cosine(length):
    return lambda optimizer: lr.CosineAnnealingLR(optimizer, length)


def warmed(length):
    def make(optimizer):
        parts = lr.LinearLR(optimizer, 0.1, total_iters=2), lr.CosineAnnealingLR(optimizer, length)
        return lr.SequentialLR(optimizer, parts, [2])

    return make


def linear(length):
    return lambda optimizer: lr.LambdaLR(optimizer, lambda step: 1 - step / length)


def plateau(optimizer):
    return lr.ReduceLROnPlateau(optimizer, patience=1)


def cycle(length):
    return lambda optimizer: lr.OneCycleLR(optimizer, 0.1, total_steps=length)


def settings(used):
    return [(each["lr"], each["betas"], each["weight_decay"]) for each in used.values()]


OTHER = {"lr": 0.5, "betas": (0.5, 0.6), "weight_decay": 0.3, "amsgrad": True}
# The old script, the new one, and how many steps of its schedule the new one has behind it.
CHANGES = {
    "no schedule any more": ({"schedule": cosine(4)}, {}, 0),
    "no plateau any more": ({"schedule": plateau}, {}, 0),
    "plateau on other data": ({"schedule": plateau}, {"schedule": plateau, "rows": ROWS[:8]}, 0),
    "a first schedule": ({}, {"schedule": warmed(9)}, 0),
    "another kind": ({"schedule": cosine(4)}, {"schedule": warmed(9)}, 0),
    "used up": ({"schedule": cosine(4)}, {"schedule": cosine(4), "adam": OTHER}, 0),
    "as long as the new run": ({"schedule": cycle(4)}, {"schedule": cycle(5)}, 0),
    "longer": ({"schedule": warmed(2)}, {"schedule": warmed(9)}, 4),
    "another function": ({"schedule": linear(4)}, {"schedule": linear(20)}, 4),
    "other numbers": ({"schedule": cosine(9)}, {"schedule": cosine(9), "adam": OTHER}, 4),
}


@pytest.mark.parametrize(("old", "new", "behind"), CHANGES.values(), ids=CHANGES)
@pytest.mark.slow
def test_the_new_scripts_settings_hold(tmp_path, old, new, behind):
    train(tmp_path, 4, **old)
    used = train(None, 9, resume_from=tmp_path, **new)[1]
    assert settings(used) == settings(train(None, behind + 5, **new)[1])[behind:]


@pytest.mark.parametrize("schedule", [warmed(9), plateau, cycle(8)])
def test_the_same_schedule_goes_on(tmp_path, schedule):
    train(tmp_path, 4, schedule=schedule)
    forked = train(None, 8, resume_from=tmp_path, schedule=schedule)[0]
    assert same(forked, train(None, 8, schedule=schedule)[0])


KINDS = {
    "cosine": cosine(9),
    "warmed": warmed(9),
    "function": linear(20),
    "cycle": cycle(9),
    "steps": lambda optimizer: lr.StepLR(optimizer, 3, 0.5),
    "exponential": lambda optimizer: lr.ExponentialLR(optimizer, 0.5),
    "milestones": lambda optimizer: lr.MultiStepLR(optimizer, [2, 6], 0.5),
    "chained": lambda optimizer: lr.ChainedScheduler([lr.StepLR(optimizer, 2, 0.5)]),
    "plateau": plateau,
}


@pytest.mark.parametrize("old", KINDS)
def test_a_resume_with_another_kind_of_scheduler_follows_that(tmp_path, caplog, old):
    names = list(KINDS)
    train(f"memory://{tmp_path}/old", 4, schedule=KINDS[old])
    for new in (names[(names.index(old) + on) % len(names)] for on in (1, 4, -1)):
        caplog.clear()
        fsspec.filesystem("memory").copy(f"{tmp_path}/old", f"{tmp_path}/{new}", recursive=True)
        used = train(f"memory://{tmp_path}/{new}", 6, schedule=KINDS[new])[1]
        used |= train(f"memory://{tmp_path}/{new}", 8, schedule=KINDS[new])[1]
        wanted = settings(train(None, 8, schedule=KINDS[new])[1])
        assert settings(used) == (wanted[:4] if new == "plateau" else wanted[4:]), new
        assert caplog.text.count("schedule is of another kind") == 1


def test_they_last_through_a_rollback_and_a_resume(tmp_path):
    old, asked = tmp_path / "old", []
    train(old, 4, schedule=cosine(4))
    new = {"resume_from": old, "adam": OTHER, "schedule": cosine(12), "checkpoint_every": 2}

    def body(job, step, _):
        if step == 5 and not asked:
            asked.append(job.roll_back(4))

    train(tmp_path / "new", 7, body=body, **new)
    assert asked and same(train(tmp_path / "new", 9, **new)[0], train(None, 9, **new)[0])


def test_a_value_in_state_is_the_scripts_only_if_that_has_changed_it(tmp_path):
    def run(folder, steps, values, **options):
        def count(*_):
            values["seen"] += 1

        train(folder, steps, state={"values": values}, body=count, **options)
        return values

    run(tmp_path, 2, {"seen": 0, "loss": "l1"})
    new = run(None, 3, {"seen": 0, "loss": "l2", "scale": 2.0}, resume_from=tmp_path)
    assert new == {"seen": 3, "loss": "l2", "scale": 2.0}
