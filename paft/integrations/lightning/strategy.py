"""The strategy: Lightning's world is one replica, and files and decisions are the leader's."""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from paft.fleet.worker import launch_spec
from paft.integrations import driver
from paft.integrations.calls import Calls
from paft.integrations.lightning import library, refusals, shards
from paft.integrations.lightning.fit import Fit
from paft.integrations.patches import replaced
from paft.training import turns
from paft.training.arguments import whole
from paft.training.connection.environment import Environment

if TYPE_CHECKING:
    from lightning.pytorch.strategies import DDPStrategy
else:
    DDPStrategy = library.FIRST.strategies.DDPStrategy

T = TypeVar("T")
_CPU = torch.device("cpu")


class Strategy(DDPStrategy):
    """Give it to ``lightning.Trainer``. It takes ``paft.Job``'s options by name.

    ``tensor_parallel_size`` is that dimension of the module's ``device_mesh``. The rest of a
    replica's ranks are its ``data_parallel``.
    """

    strategy_name = "paft"

    def __init__(self, *, tensor_parallel_size: int = 1, **options: Any) -> None:
        # It also keeps DDP's buckets as they are, so that a restarted replica rounds alike.
        super().__init__(find_unused_parameters=True)
        self._options = driver.checked(options)
        self._tensor_ranks = whole("tensor_parallel_size", tensor_parallel_size)
        self._fit: Fit | None = None
        self._resources, self._calls = ExitStack(), Calls(self._options)
        self.device_mesh: DeviceMesh | None = None
        self._lends_group = False  # of one rank, in case ``configure_model`` wants a mesh
        for name in library.imported():  # so that the Trainer of either package takes it
            import_module(name).strategies.Strategy.register(type(self))

    # Where this process stands in its replica.

    @property
    def world_size(self) -> int:
        if dist.is_initialized():
            return dist.get_world_size()
        spec = launch_spec(os.environ)
        return spec.replica_size if spec else 1

    @property
    def global_rank(self) -> int:
        return dist.get_rank() if dist.is_initialized() else self._variable("RANK")

    @property
    def local_rank(self) -> int:
        return self._variable("LOCAL_RANK")

    @property
    def node_rank(self) -> int:
        return self._variable("GROUP_RANK")

    @property
    def root_device(self) -> torch.device:
        return self.parallel_devices[self.local_rank] if self.parallel_devices else _CPU

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        size = self._tensor_ranks
        return {"num_replicas": self.world_size // size, "rank": self.global_rank // size}

    @property
    def is_global_zero(self) -> bool:
        return self._leads and not self.global_rank

    @property
    def _leads(self) -> bool:
        """Until the job is joined every replica says so, as each may become the leader."""
        return self._fit.leads or not self._fit.joined if self._fit else Environment().first_leader

    def _variable(self, name: str) -> int:
        return int(os.environ.get(name, 0)) if self.world_size > 1 else 0

    # Setting up.

    def set_world_ranks(self) -> None:
        """The launcher has."""

    def _configure_launcher(self) -> None:
        """The Trainer calls this once it has chosen the devices."""
        kind, base = type(self), library.of(self.accelerator).strategies.DDPStrategy
        if base not in kind.__mro__:  # the other package's methods go before the first's
            both = type(base.__name__, (base, DDPStrategy), {})
            self.__class__ = type(kind.__name__, (kind, both), {"__module__": kind.__module__})
        if self.world_size == 1:
            return
        assert self.accelerator and self.parallel_devices
        here = self._variable("LOCAL_WORLD_SIZE") or self.local_rank + 1
        refusals.of_devices(self, here, self._tensor_ranks)
        if len(self.parallel_devices) == 1:
            first = self.parallel_devices[0]
            self.parallel_devices = [
                first if first == _CPU else torch.device(first.type, n) for n in range(here)
            ]
        self.accelerator.setup_device(self.root_device)
        if not dist.is_initialized():
            dist.init_process_group(self._get_process_group_backend(), timeout=self._timeout)

    def setup_distributed(self) -> None:
        module = self.lightning_module
        assert module
        trainer, package = module.trainer, library.of(module)
        if self.world_size == 1:
            refusals.of_devices(self, 1, self._tensor_ranks)
        package.utilities.rank_zero_only.rank = self.global_rank or int(not self._leads)
        configures = package.utilities.model_helpers.is_overridden("configure_model", module)
        # Under bare torchrun, a group would make a job of each process.
        if configures and not dist.is_initialized() and os.environ.get("WORLD_SIZE", "1") == "1":
            backend, self._lends_group = self._get_process_group_backend(), True
            store = dist.HashStore()  # type: ignore[attr-defined]
            dist.init_process_group(backend, store=store, rank=0, world_size=1)
        if dist.is_initialized() and (configures or self.world_size > 1) and not self.device_mesh:
            self.device_mesh = init_device_mesh(
                self.root_device.type,
                (self.world_size // self._tensor_ranks, self._tensor_ranks),
                mesh_dim_names=("data_parallel", "tensor_parallel"),
            )
        module._device_mesh = self.device_mesh
        connector = trainer._data_connector
        needs_sampler = connector._requires_distributed_sampler
        self._resources.enter_context(
            replaced(
                connector,
                prepare_data=partial(_prepare_once, trainer),
                _requires_distributed_sampler=lambda loader: (
                    self.world_size > 1 and not trainer.training and needs_sampler(loader)
                ),
            )
        )
        if trainer.state.fn == "fit":
            refusals.of_fit(trainer)
            options = self._calls.begin((trainer.max_steps, trainer.max_epochs))
            self._fit = Fit(trainer, self._resources, options)

    def setup(self, trainer: Any) -> None:
        module = trainer.lightning_module
        refusals.of_module(trainer, sharded=self._sharded, tensor_ranks=self._tensor_ranks)
        self._materialize()
        if self._lends_group and not self._sharded:
            dist.destroy_process_group()
            module._device_mesh = self.device_mesh = None
        self._lends_group = False
        self._as_ddp_or_plain("setup", trainer)

    def teardown(self) -> None:
        if self._fit and self._fit.finished:
            self._calls.finish()
        self._fit = None
        self._resources.close()
        if not self._sharded:
            self._as_ddp_or_plain("teardown")
            return
        for part in self.precision_plugin, self.accelerator, self.checkpoint_io:
            assert part
            part.teardown()  # but the shards stay on their devices

    def _as_ddp_or_plain(self, method: str, *arguments: Any) -> None:
        strategies = library.of(self.accelerator).strategies
        wraps = self.world_size > 1 and not self._sharded
        getattr(strategies.DDPStrategy if wraps else strategies.Strategy, method)(self, *arguments)

    def _setup_model(self, model: torch.nn.Module) -> Any:
        return super()._setup_model(model) if self.world_size > 1 and not self._sharded else model

    @property
    def _sharded(self) -> bool:
        return bool(self.lightning_module and shards.is_sharded(self.lightning_module))

    def _materialize(self) -> None:
        if self._sharded:
            stock = library.FIRST.strategies.model_parallel
            stock._materialize_distributed_module(self.lightning_module, self.root_device)

    # During a run.

    def process_dataloader(self, dataloader: object) -> object:
        assert self.lightning_module
        training = self.lightning_module.trainer.training
        return self._fit.stand_in(dataloader) if self._fit and training else dataloader

    def broadcast(self, obj: T, src: int = 0) -> T:
        """Callbacks that go by the clock must decide alike on every replica."""
        obj = self.among_ranks(obj, src)
        decided = self._fit.once(lambda: [obj]) if self._fit and type(obj) is bool else None
        return decided[0] if decided else obj

    def among_ranks(self, obj: T, src: int = 0) -> T:
        return super().broadcast(obj, src) if self.world_size > 1 else obj

    def all_gather(self, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if self._fit:
            self._fit.require_alone("all_gather")
        return super().all_gather(tensor, *args, **kwargs) if self.world_size > 1 else tensor

    def reduce(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if self._fit:
            self._fit.require_alone("reduce")
        return super().reduce(tensor, *args, **kwargs) if self.world_size > 1 else tensor

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return super().reduce_boolean_decision(decision, all) if self.world_size > 1 else decision

    # Lightning's own checkpoints.

    def save_checkpoint(self, checkpoint: Any, filepath: Any, storage_options: Any = None) -> None:
        def save() -> None:
            first = not self.global_rank
            state = shards.gathered(checkpoint, keeps=first) if self._sharded else checkpoint
            if first:
                if shards.is_folder(filepath):  # such as the last.ckpt that the job began from
                    self.checkpoint_io.remove_checkpoint(filepath)
                self.checkpoint_io.save_checkpoint(state, filepath, storage_options)

        self._write(filepath, True, save)

    def remove_checkpoint(self, filepath: Any) -> None:
        remove = partial(self.checkpoint_io.remove_checkpoint, filepath)
        self._write(filepath, False, (lambda: None) if self.global_rank else remove)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> Any:
        path = checkpoint_path if self._fit else self.among_ranks(checkpoint_path)
        stock = type(self.checkpoint_io).__name__ == "TorchCheckpointIO"
        if self._sharded and stock and Path(path).exists():
            return shards.read(Path(path), weights_only)
        return super().load_checkpoint(path, weights_only)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if self.lightning_module and self._sharded:
            self._materialize()
            shards.load_module(self.lightning_module, checkpoint, strict)
        else:
            super().load_model_state_dict(checkpoint, strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        if self.lightning_module and self._sharded:
            shards.load_optimizer(self.lightning_module, self.optimizers[0], checkpoint)
        else:
            super().load_optimizer_state_dict(checkpoint)

    def _write(self, path: Any, exists: bool, write: Callable[[], None]) -> None:
        """On all the ranks of the lead replica."""
        if self._fit:
            self._fit.write(path, exists, write)
        elif self._leads:
            write()


def _prepare_once(trainer: Any) -> None:
    """Only one process of a host does, or it could write again what another has begun to read."""
    package = library.of(trainer)
    call, is_overridden = package.trainer.call, package.utilities.model_helpers.is_overridden
    for holder, hook in (
        (trainer.datamodule, call._call_lightning_datamodule_hook),
        (trainer.lightning_module, call._call_lightning_module_hook),
    ):
        if is_overridden("prepare_data", holder):
            local = holder.prepare_data_per_node
            with package.trainer.connectors.data_connector._InfiniteBarrier():
                if not (trainer.local_rank if local else trainer.global_rank):
                    turns.once(partial(hook, trainer, "prepare_data"), local=local)
