import pytest

from paft import events
from paft.goodput.views.lines import describe
from paft.text import duration


def lost(kind="killed", text="SIGKILL", step=212):
    cause = events.Cause(kind, text, rank=0, slot="0/1")
    return events.ReplicaLost(replica=1, life=4, step=step, cause=cause, member=True)


def began(step, source, rollback, lost_steps=0):
    return events.Began(
        step=step, branch="b", source=source, replicas=[0], rollback=rollback, lost_steps=lost_steps
    )


def slot(state, reason=""):
    return events.SlotChanged(slot="0/1", rack=0, building=0, state=state, reason=reason)


@pytest.mark.parametrize(
    ("event", "line"),
    [
        (lost(), "step 212: replica 1 lost (rank 0 on slot 0/1: SIGKILL)"),
        (lost("drain", "drained", step=0), "replica 1 left (rank 0 on slot 0/1: drained)"),
        (
            events.Retried(step=212, replicas=2, seconds=0.048),
            "step 212: retried on 2 replicas in 48 ms",
        ),
        (
            events.Healed(replica=1, life=5, step=214, donors=[0, 2], seconds=1.26),
            "step 214: replica 1 healed from replicas 0, 2 in 1.3 s",
        ),
        (began(200, "memory", True, 1), "rolled back to step 200 from host memory; 1 step lost"),
        (began(200, "storage", False), "resumed at step 200 from storage"),
        (slot("quarantined", "SIGKILL"), "slot 0/1 is quarantined (SIGKILL)"),
        (
            events.ReplicaStarted(
                replica=1, life=5, slots=[f"3/{i}" for i in range(64)], restart=True
            ),
            "replica 1 restarts on 64 slots of rack 3",
        ),
        (
            events.Saving(kind="failed", step=100, text="disk full"),
            "step 100: checkpoint failed (disk full)",
        ),
    ],
)
def test_an_event_reads_as_one_line(event, line):
    assert describe(event) == line


@pytest.mark.parametrize(
    "event",
    [
        events.Committed(step=1, replicas=3, microbatches=12, seconds=0.1),
        events.ReplicaStarted(replica=0, life=0, slots=["0/0"]),
        events.CoordinatorStarted(epoch=1, restarted=False),
        events.RunEnded(exit_code=0),
        began(0, "scratch", False),
        slot("active"),
        slot("spare"),
    ],
)
def test_routine_events_get_no_line(event):
    assert describe(event) is None


def test_control_characters_in_a_workers_text_are_spelled_out():
    line = describe(lost("error", "é\x1b[2J\r\nstep 1: done\x9b\u202e"))
    assert line.endswith(r"é\x1b[2J\r\nstep 1: done\x9b\u202e)")


def test_a_huge_message_is_cut_short():
    assert len(describe(lost("error", "x" * 100_000))) < 400


@pytest.mark.parametrize(
    ("seconds", "text"),
    [
        (0, "0 ms"),
        (0.00001, "0 ms"),
        (0.0014, "1.4 ms"),
        (0.9999, "1.0 s"),
        (59.99, "1 min 0 s"),
        (3725, "1 h 2 min"),
        (200_000, "2 d 7 h"),
    ],
)
def test_a_duration_takes_the_unit_that_suits_it(seconds, text):
    assert duration(seconds) == text
