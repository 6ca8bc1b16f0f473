import pytest

from paft.launch.backoff import TRIES, Backoff
from paft.launch.options import LaunchError


def fail_for_ever(backoff, why):
    """Returns when each try began."""
    times = []
    with pytest.raises(LaunchError, match=why):
        while True:
            times.append(backoff.due)
            backoff.failed(why, backoff.due)
    return times


def test_a_process_that_has_never_worked_gets_a_few_tries_and_one_line():
    said = []
    assert len(fail_for_ever(Backoff("it", 100, said.append), "SIGSEGV")) == TRIES
    assert said == ["it failed to start (SIGSEGV); trying again"]


@pytest.mark.parametrize(("worked", "why"), [(True, "SIGKILL"), (False, "MemoryError")])
def test_one_that_has_worked_or_lacks_memory_is_tried_for_all_its_patience(worked, why):
    backoff = Backoff("it", 100, print)
    if worked:
        backoff.worked()
    times = fail_for_ever(backoff, why)
    assert (times[-2] <= 100 < times[-1], len(times) < 50) == (True, True)
