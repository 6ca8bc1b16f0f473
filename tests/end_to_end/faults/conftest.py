import pytest

pytest.register_assert_rewrite("tests.end_to_end.faults.live")

from tests.end_to_end.faults.live import LiveJob  # noqa: E402


@pytest.fixture
def job(tmp_path):
    live = LiveJob(tmp_path)
    yield live
    live.close()
