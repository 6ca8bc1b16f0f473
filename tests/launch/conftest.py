import contextlib

import pytest

from tests.launch.launches import Folder


@pytest.fixture
def folder(tmp_path):
    with contextlib.closing(Folder(tmp_path / "my project")) as made:
        yield made
