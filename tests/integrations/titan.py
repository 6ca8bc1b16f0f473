"""torchtitan's debug model on CPUs. Import this before torchtitan, and give it as its --module.

As a script, it runs torchtitan alone on so many ranks.
"""

import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
import torch._inductor.compile_fx  # it must see that there is no triton
from torch.distributed.fsdp import FSDPModule

from tests.integrations import forked

# Only kernels for GPUs use it, but every model imports them.
sys.modules["triton"] = sys.modules["triton.language"] = MagicMock()
from torchtitan.tools import utils  # noqa: E402

utils.device_type = "cpu"
utils.device_module = MagicMock(
    **{
        "device_count.return_value": 1,
        "get_device_name.return_value": "CPU",
        "get_device_properties.return_value": SimpleNamespace(total_memory=1),
        "memory_stats.return_value": {},
    }
)
utils.get_local_device = lambda: torch.device("cpu")
utils.get_peak_flops = lambda _: 1e12

from torchtitan import train  # noqa: E402
from torchtitan.components.loss import IGNORE_INDEX  # noqa: E402
from torchtitan.distributed import utils as distributed  # noqa: E402
from torchtitan.hf_datasets.text_datasets import HuggingFaceTextDataset  # noqa: E402
from torchtitan.models.common.attention import ScaledDotProductAttention  # noqa: E402
from torchtitan.models.llama3 import config_registry  # noqa: E402

del sys.modules["triton"], sys.modules["triton.language"]
distributed.set_pg_timeouts = lambda **_: None  # it names a GPU


def divide_after_a_sum(module, factor, divide=FSDPModule.set_gradient_divide_factor):
    """gloo cannot multiply as it sums."""
    divide(module, factor)
    module.set_force_sum_reduction_for_comms(True)


FSDPModule.set_gradient_divide_factor = divide_after_a_sum


def without_some_labels(dataset, samples=HuggingFaceTextDataset.__iter__):
    """As in fine-tuning, so that batches have different numbers of tokens to learn."""
    return ((x, y.masked_fill(y > 150, IGNORE_INDEX)) for x, y in samples(dataset))


HuggingFaceTextDataset.__iter__ = without_some_labels


def debug():
    config = config_registry.llama3_debugmodel()
    del config.model_spec.model.layers[2:]  # these three are for speed
    config.activation_checkpoint, config.loss.num_chunks = None, 2
    for layer in config.model_spec.model.layers:  # FlexAttention has no backward pass on CPUs
        layer.attention.inner_attention = ScaledDotProductAttention.Config()
    config.parallelism.spmd_backend = "partial_dtensor"  # its default needs a later torch
    return config


if __name__ == "__main__":
    ranks = int(sys.argv.pop(1))
    sys.modules["tests.integrations.titan"] = sys.modules["__main__"]
    forked.run(ranks, train.main)
