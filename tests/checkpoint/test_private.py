"""Each private name of torch exists, and means what the package assumes."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn

from paft.checkpoint import private
from tests.checkpoint.ranks import on_ranks


def test_wrappers_put_these_names_into_keys():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.fsdp._common_utils import FSDP_WRAPPED_MODULE

    for name, wrap in (
        (private.COMPILED, lambda module: torch.compile(module, backend="eager")),
        (private.CHECKPOINTED, checkpoint_wrapper),
    ):
        assert list(private.children(wrap(nn.Linear(1, 1)))) == [name]
    assert private.FSDP1 == FSDP_WRAPPED_MODULE


class WithExtraState(nn.Module):
    def get_extra_state(self):
        return 1

    def set_extra_state(self, state):
        pass


def test_extra_state_is_stored_under_this_key():
    assert list(nn.Sequential(WithExtraState()).state_dict()) == [f"0.{private.EXTRA_STATE}"]


def test_a_write_in_place_is_counted_on_every_alias_and_a_read_is_not():
    tensor = torch.ones(2)
    alias, before = tensor.detach(), private.write_count(tensor)
    torch.empty(2).copy_(tensor)
    assert private.write_count(alias) == before
    tensor[0].mul_(2)
    assert private.write_count(alias) > before


def test_a_modules_own_buffers_and_children_are_given_under_every_name():
    module, child, buffer = nn.Module(), nn.BatchNorm1d(1), torch.ones(1)
    module.a = module.b = child
    module.register_buffer("x", buffer)
    module.register_buffer("y", buffer, persistent=False)
    assert private.children(module) == {"a": child, "b": child}
    assert {key: id(value) for key, value in private.own_buffers(module).items()} == {
        "x": id(buffer),
        "y": id(buffer),
    }


def test_one_call_copies_tensors_of_any_type_and_strides():
    sources = [torch.arange(6.0).view(2, 3).t(), torch.arange(3), torch.ones(1).expand(4)]
    destinations = [torch.zeros(source.shape, dtype=source.dtype) for source in sources]
    private.copy_each(destinations, sources)
    assert all(map(torch.equal, destinations, sources))


def test_only_an_optimizer_that_torch_initialised_takes_step_hooks():
    class Wrapper(torch.optim.Optimizer):
        def __init__(self):
            pass

    assert private.takes_step_hooks(torch.optim.SGD([nn.Parameter(torch.ones(1))]))
    assert not private.takes_step_hooks(Wrapper())
    with pytest.raises(AttributeError):
        Wrapper().register_step_pre_hook(print)


def test_an_observer_checks_shapes_in_its_own_way():
    from torch.ao.quantization import PerChannelMinMaxObserver

    assert all(map(private.checks_shapes_as_torch_does, [nn.Linear(1, 1), nn.BatchNorm1d(1)]))
    assert not private.checks_shapes_as_torch_does(PerChannelMinMaxObserver())


@pytest.mark.parametrize("hook", ["load_state_dict_pre", "load_state_dict_post", "state_dict_post"])
def test_a_module_with_a_hook_does_more_than_copy_on_load(hook):
    module = nn.Linear(1, 1)
    assert private.only_copies_on_load(module)
    getattr(module, f"register_{hook}_hook")(lambda *_: None)
    assert not private.only_copies_on_load(module)


def test_so_does_one_that_overrides_its_loading():
    assert not any(map(private.only_copies_on_load, [WithExtraState(), nn.BatchNorm1d(1)]))


def locate_an_uneven_shard(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    whole = torch.arange(10.0).view(2, 5)
    sharded = distribute_tensor(whole, init_device_mesh("cpu", (2,)), [Shard(1)])
    assert private.local_offset(sharded) == (0, 3 * rank)
    assert torch.equal(private.local_part(sharded), whole[:, 3 * rank : 3 * rank + 3])
    assert private.local_part(sharded).data_ptr() == sharded.to_local().data_ptr()


def test_a_dtensor_gives_its_local_part_and_where_that_starts():
    on_ranks(2, locate_an_uneven_shard)


def test_no_other_module_uses_a_private_name():
    allowed = {"_replace", "_tick", "_register_atexit"}  # Python's, and the package's own.
    allowed |= {"_core", "_reconstruct"}  # numpy's, as its pickles spell them.
    for path in Path(private.__file__).parent.rglob("*.py"):
        used = re.findall(r"(?<!\bself)(?<!super\(\))\.(_[A-Za-z]\w*)", path.read_text())
        assert path.name == "private.py" or set(used) <= allowed, path
