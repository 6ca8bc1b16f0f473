import sys

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.nn.utils import parametrizations, prune

from paft import compat
from paft.compat import modules


def test_a_modules_tables_are_the_live_ones():
    module = nn.Module()
    tables = modules.parameters_of(module), modules.buffers_of(module), modules.children_of(module)
    transient = modules.non_persistent(module)
    module.weight, module.inner = nn.Parameter(torch.ones(1)), nn.ReLU()
    module.register_buffer("kept", torch.ones(1))
    module.register_buffer("cache", torch.ones(1), persistent=False)
    assert list(map(list, tables)) == [["weight"], ["kept", "cache"], ["inner"]]
    assert transient == {"cache"}


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward"])
def test_a_hook_shows_in_a_live_table(kind):
    module = nn.ReLU()
    tables = modules.hooks_of(module)
    getattr(module, f"register_{kind}_hook")(print)
    assert sum(map(len, tables)) == 1


def test_extra_state_has_the_key_that_a_state_dict_gives_it():
    class Extra(nn.Module):
        def get_extra_state(self):
            return 1

    assert list(Extra().state_dict()) == [modules.EXTRA]


@pytest.mark.parametrize("wrap", [nn.DataParallel, torch.compile, checkpoint_wrapper])
def test_a_wrapper_names_what_it_wraps(wrap):
    inner = nn.ModuleDict({"module": nn.ReLU()})
    wrapper = wrap(inner)
    assert modules.is_wrapper(wrapper)
    assert [getattr(wrapper, name) for name in modules.wrapped_by(wrapper)] == [inner]
    assert not modules.is_wrapper(inner)
    assert not modules.wrapped_by(inner)


def test_a_sharded_module_is_known(mesh):
    assert modules.is_fsdp(fully_shard(nn.Linear(2, 2), mesh=mesh["dp"]))
    assert not modules.is_fsdp(nn.Linear(2, 2))


def test_the_statistics_are_the_buffers_that_a_pass_writes():
    model = nn.Sequential(
        nn.BatchNorm1d(2),
        nn.utils.spectral_norm(nn.Linear(2, 2)),
        parametrizations.spectral_norm(nn.Linear(2, 2)),
    )
    found = [name for module in model.modules() for name in modules.statistics_of(module)]
    assert found == [name.rpartition(".")[2] for name, _ in model.named_buffers()]


def test_what_torch_keeps_in_a_module_is_told_from_the_scripts():
    def others(module):
        return vars(module).keys() - modules.kept_by_torch(module)

    assert others(nn.Module()) == {"training"}
    assert others(nn.LazyLinear(2)) == others(nn.Linear(2, 2))
    assert others(prune.identity(nn.Linear(2, 2), "weight")) == others(nn.Linear(2, 2))
    assert others(nn.utils.spectral_norm(nn.Linear(2, 2))) == others(nn.Linear(2, 2))
    assert vars(nn.GRU(2, 2)).keys() - others(nn.GRU(2, 2)) >= {
        "_flat_weights",
        "_flat_weight_refs",
    }


def test_a_scheduler_shows_in_its_optimizer_and_adds_only_torchs_own_attributes():
    optimizer = torch.optim.Adam(nn.Linear(2, 2).parameters())
    assert compat.IMPORTED_BY_OPTIMIZERS in sys.modules
    assert not modules.has_scheduler(optimizer)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.step()
    scheduler.step()
    assert modules.has_scheduler(optimizer)
    assert vars(optimizer).keys() <= modules.OPTIMIZERS_OWN
