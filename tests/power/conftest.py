import pynvml
import pytest

from tests.power.library import Library


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    (folder := tmp_path / "gpus").mkdir()
    monkeypatch.setenv("PAFT_POWER_DIR", str(folder))
    monkeypatch.setattr(pynvml, "nvmlLib", library := Library(folder))
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    return library
