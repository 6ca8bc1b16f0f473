"""All that differs between the versions of torch that paft runs on."""

from typing import Any

import torch
from torch import Tensor


def grad_dtype(parameter: Tensor) -> torch.dtype | None:
    """In old versions, a gradient always has its parameter's."""
    return getattr(parameter, "grad_dtype", None)


def matmul_precision() -> str:
    """CUDA's. Where there is a new way to set it, asking in the old way may raise."""
    try:
        return str(torch.backends.cuda.matmul.fp32_precision)
    except AttributeError:
        return torch.get_float32_matmul_precision()


def root_mesh(mesh: Any) -> Any:
    if hasattr(mesh, "_get_root_mesh"):
        return mesh._get_root_mesh()
    from torch.distributed.device_mesh import _mesh_resources

    return _mesh_resources.get_root_mesh(mesh)


def arrives_after_hook(parameter: Any) -> bool:
    """FSDP2 used to call hooks while an offloaded gradient was still on its way to the host."""
    offloaded = parameter.device_mesh.device_type != "cpu" and parameter._local_tensor.is_cpu
    return bool(offloaded and torch.__version__ < (2, 13))  # type: ignore[operator]


def gloo_sums_for_a_mean() -> bool:
    """Its reduce-scatter ignores ``ReduceOp.AVG``, which FSDP2 asks for."""
    return bool(torch.__version__ < (2, 9))  # type: ignore[operator]
