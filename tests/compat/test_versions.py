from types import SimpleNamespace

import torch

from paft.compat import versions


def test_a_slice_of_a_mesh_knows_the_whole(mesh):
    assert versions.root_mesh(mesh["tp"]).mesh_dim_names == ("dp", "tp")


def test_a_gradient_has_its_parameters_dtype_unless_torch_says_otherwise():
    assert versions.grad_dtype(torch.zeros(1, requires_grad=True)) in (None, torch.float32)


def test_the_precision_of_matmul_follows_the_scripts_setting():
    before, usual = torch.get_float32_matmul_precision(), versions.matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        assert versions.matmul_precision() != usual
    finally:
        torch.set_float32_matmul_precision(before)


def test_only_an_old_torchs_offloaded_gradient_is_late(monkeypatch):
    def late(device, version):
        monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
        mesh = SimpleNamespace(device_type=device)
        return versions.arrives_after_hook(
            SimpleNamespace(device_mesh=mesh, _local_tensor=torch.ones(1))
        )

    assert [late("cuda", "2.8.0"), late("cuda", "2.13.0"), late("cpu", "2.8.0")] == [
        True,
        False,
        False,
    ]
