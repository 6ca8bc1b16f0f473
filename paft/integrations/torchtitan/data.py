"""torchtitan's loaders as a stream, with a shard for each data-parallel process of torchrun's."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from torchdata.stateful_dataloader import StatefulDataLoader
from torchtitan.components.dataloader import ParallelAwareDataloader

from paft.training.connection.environment import Environment
from paft.training.data import global_batch
from paft.training.data.coordinates import Coordinates
from paft.training.data.stream import Stream
from paft.training.errors import JobError


class Shards(Stream):
    """A batch of it is a list of the loader's: one, or as many as a pipeline takes at once."""

    def __init__(self, trainer: Any, options: Mapping[str, Any]) -> None:
        """The global batch and the shards are torchrun's, on all the first launch's processes."""
        batch, stages = map(trainer.parallel_dims.get_optional_mesh, ("batch", "pp"))
        rank, ranks = (batch.get_local_rank(), batch.size()) if batch else (0, 1)
        self._where = Coordinates(rank, ranks, stages.get_local_rank() if stages else 0)
        self._trainer, self._group = trainer, trainer.num_pipeline_parallel_microbatches
        stored = global_batch.of_checkpoint(
            options, "shards", lambda meta: meta.get("data", {}).get("order", {}).get("shards", 0)
        )
        shards = batches = stored or Environment().replicas * ranks
        if trainer.config.training.global_batch_size > 0:
            batches = trainer.gradient_accumulation_steps * ranks
            shards = stored or math.gcd(shards, batches)  # torchtitan would refuse a remainder
        super().__init__(self._loader_of, shards=shards, microbatches=batches)
        self.origin = Origin(shards)

    def _loader_of(self, index: int, shards: int) -> "_Shard":
        config = self._trainer.config
        loader = config.dataloader.build(
            dp_world_size=shards,
            dp_rank=index,
            tokenizer=self._trainer.tokenizer,
            seq_len=config.training.seq_len,
            local_batch_size=config.training.local_batch_size // self._group,
            snapshot_every_n_steps=1,
        )
        if self.origin.loaded:
            loader.load_state_dict(self.origin.loaded)
        return _Shard(loader, self._group)


class Origin:
    """Takes the place of the loader when torchtitan loads a checkpoint, to get all the shards'."""

    def __init__(self, shards: int) -> None:
        self._shards = shards
        self.loaded: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        return {"world_size": 0} | {f"dp_rank_{index}": b"" for index in range(self._shards)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if (ranks := state["world_size"]) != self._shards:
            raise JobError(
                f"its data was read by {ranks} data-parallel ranks, and this job's replicas have "
                f"{self._shards} in all; begin with as many, or start the data again with "
                "--checkpoint.exclude_from_loading dataloader"
            )
        self.loaded = state


class _Shard:
    def __init__(self, loader: Any, group: int) -> None:
        self._loader, self._group = loader, group
        # torchtitan's own methods only pickle these states.
        plain = type(loader).state_dict is ParallelAwareDataloader.state_dict
        self._kind = StatefulDataLoader if plain else type(loader)

    def __iter__(self) -> Iterator[list[Any]]:
        batches = iter(self._loader)
        return iter(lambda: list(itertools.islice(batches, self._group)), [])

    def state_dict(self) -> Any:
        return self._kind.state_dict(self._loader)

    def load_state_dict(self, state: Any) -> None:
        self._kind.load_state_dict(self._loader, state)
