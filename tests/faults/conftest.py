import pytest

pytest.register_assert_rewrite("tests.faults.live")

from tests.faults.live import LiveJob  # noqa: E402


@pytest.fixture
def job(tmp_path):
    live = LiveJob(tmp_path)
    yield live
    live.close()
