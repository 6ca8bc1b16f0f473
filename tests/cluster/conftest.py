import pytest

pytest.register_assert_rewrite("tests.cluster.live", "tests.end_to_end.faults.live")

from tests.cluster.live import ClusterJob  # noqa: E402


@pytest.fixture
def job(tmp_path, request):
    """A test's parameter for it says whether the network has IPv6 alone."""
    live = ClusterJob(tmp_path, ipv6=getattr(request, "param", False))
    yield live
    live.close()
