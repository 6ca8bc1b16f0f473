"""When an audit may take a job back to its start."""

from paft.protocol.coordinator.rollbacks import out_of_reach
from paft.protocol.rules.cadence import ladder
from paft.protocol.settings import JobSettings

SETTINGS = JobSettings(4, 1000, checkpoint_every=10)


def test_the_start_is_within_reach_of_a_ladder_that_was_always_kept():
    for reached in range(10, 700):
        kept = sorted(ladder(reached, 10) - {0})
        assert not out_of_reach(SETTINGS, kept[0] - 1, kept, reached, [])


def test_and_still_is_after_earlier_audits_have_taken_the_job_back():
    assert not out_of_reach(SETTINGS, 73, [80, 90, 108], 108, [93, 83])


def test_but_not_where_audits_were_turned_on_late():
    assert "nothing before step 80" in out_of_reach(SETTINGS, 73, [80, 90, 100], 108, [])
    assert out_of_reach(SETTINGS, 470, [480, 490, 500], 505, [481])
