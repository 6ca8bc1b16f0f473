import pytest

from paft.power import ledger, nvml
from paft.power.ceiling import PowerError
from paft.power.controller import Watts
from paft.power.governor import Governor
from tests.launch.launches import until
from tests.power.library import LEAST, RATED


def test_a_gpu_stays_under_the_limit_that_it_had_and_gets_that_back(gpus):
    gpus.give("GPU-aa00", 300_000)
    [gpu] = nvml.open_gpus(["GPU-aa"])
    assert (gpu.range, gpu.sample().speed) == (Watts(100, 300, 400), 1)
    gpu.set_limit(250)
    assert (gpus.limits(), gpu.sample()) == ([RATED, 250_000, RATED], (250, 249, 0.5))
    gpu.close()
    assert (gpus.limits(), ledger.uuids(), gpus.sessions) == ([RATED, 300_000, RATED], [], 0)


def test_cudas_numbers_are_matched_by_the_uuids_that_torch_gives(gpus, tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text(
        "from types import SimpleNamespace as Has\n"
        "cuda = Has(device_count=lambda: 1, get_device_properties=lambda n: Has(uuid='aa00'))"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    [gpu] = nvml.open_gpus(["0"])
    assert ledger.uuids() == ["GPU-aa00"]
    gpu.close()
    with pytest.raises(PowerError, match="list their UUIDs"):
        nvml.open_gpus(["0", "1"])


@pytest.mark.parametrize(
    ("names", "text"), [(["GPU-aa", "GPU-dd"], "0 GPUs that are named GPU-dd"), (["MIG-1"], "MIG")]
)
def test_a_name_that_is_not_one_whole_gpu_is_refused(gpus, names, text):
    with pytest.raises(PowerError, match=text):
        nvml.open_gpus(names)


def test_without_root_nothing_is_changed_or_left(gpus):
    (gpus.folder / "unprivileged").touch()
    with pytest.raises(PowerError, match="Insufficient Permissions; that needs root"):
        nvml.open_gpus(["0", "1", "2"])
    assert (ledger.uuids(), gpus.sessions) == ([], 0)


def test_a_gpu_that_another_launcher_caps_is_left_alone(gpus, monkeypatch):
    monkeypatch.setattr(nvml, "LEDGER_PATIENCE", 0)
    [gpu] = nvml.open_gpus(["GPU-aa"])
    gpu.set_limit(200)
    nvml.put_back(pytest.fail)
    with pytest.raises(PowerError, match="another launcher is capping GPU-aa00"):
        nvml.open_gpus(["GPU-bb", "GPU-aa"])
    assert (gpus.limits(), ledger.uuids()) == ([RATED, 200_000, RATED], ["GPU-aa00"])
    gpu.close()


def test_a_lost_gpu_holds_up_no_other_and_gets_its_limit_back_at_the_next_launch(gpus, tmp_path):
    governor = Governor(lambda: nvml.open_gpus([*"012"]), 0.1, tmp_path / "memory", idle=True)
    governor.wanted = 0.0
    until(lambda: gpus.limits() == [LEAST] * 3)
    (lost := gpus.folder / "GPU-cc02.lost").touch()
    governor.wanted = 0.5
    until(lambda: gpus.limits() == [LEAST, 250_000, 250_000] and governor.reading.trouble)
    assert "GPU-cc02" in governor.close()[0]
    assert gpus.limits() == [LEAST, RATED, RATED]
    lost.unlink()
    nvml.put_back((said := []).append)
    assert said == ["GPU-cc02 was left capped, and has its power limit of 400 W back"]
    assert (gpus.limits(), ledger.uuids()) == ([RATED] * 3, [])
