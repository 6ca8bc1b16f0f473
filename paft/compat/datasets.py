"""What `datasets`, WebDataset, Mosaic and torchdata do not publish about their datasets."""

import atexit
import functools
import random
import sys
import time
from collections.abc import Iterator
from typing import Any

FORMAT_OPTIONS = "_format_kwargs"  # of a `Dataset`, which makes it anew to put a format back


def is_plain_table(dataset: Any) -> bool:
    """A ``Dataset`` with no transform, whose rows are the same one by one as taken together."""
    if type(dataset).__module__ != "datasets.arrow_dataset":
        return False
    return dataset._format_type is None


def comes_from(value: object, package: str) -> bool:
    return any(kind.__module__.partition(".")[0] == package for kind in type(value).__mro__)


def iter_restored(loader: Any) -> Any:
    """For a loader restored within an epoch. One of ``torchdata.nodes`` would load a batch now,
    under other seeds than that batch's, to see whether the epoch is over."""
    if not getattr(loader, "restart_on_stop_iteration", False):
        return iter(loader)
    loader.restart_on_stop_iteration = False
    try:
        return iter(loader)
    finally:
        loader.restart_on_stop_iteration = True


def prepare_stream(dataset: object) -> list[Any]:
    """Let one from `datasets` be opened again at any place. Return its shuffles' generators."""
    pending: list[Any] = [getattr(dataset, "_ex_iterable", None)]
    for part in pending:
        if type(part).__name__ == "BufferShuffledExamplesIterable" and part.buffer_size > 1:
            from paft.compat.shuffle_buffer import RestoringBuffer

            part.__class__ = RestoringBuffer
        if getattr(part, "_sleep_on_threads_shutdown", False):
            part._sleep_on_threads_shutdown = False
            _pause_at_exit()
        pending += [part.ex_iterable] if hasattr(part, "ex_iterable") else []
        pending += getattr(part, "ex_iterables", [])
    return [part.generator for part in pending if type(part).__name__ == "RestoringBuffer"]


@functools.cache
def _pause_at_exit() -> None:
    """`datasets` pauses whenever it closes interleaved Parquet files, in case Python exits next."""
    atexit.register(time.sleep, sys.modules["datasets.config"].SLEEP_TIME_ON_THREADS_SHUTDOWN)


def seed_pipeline(dataset: Any, seed: int, epoch: int) -> None:
    """WebDataset's shuffles go by the clock, or by a seed that each process has drawn itself."""
    draw = random.Random(seed)
    for stage, drawn in _stages(dataset):
        name, options = type(stage).__name__, getattr(stage, "kw", {})
        if getattr(getattr(stage, "f", None), "__name__", "") == "_shuffle":
            if options.get("seed") in (None, drawn) and not options.get("rng"):
                options |= {"seed": None, "rng": random.Random(draw.getrandbits(63))}
        elif name == "detshuffle":
            stage.epoch = epoch - 1
            stage.seed = draw.getrandbits(63) if stage.seed == drawn else stage.seed
        elif name == "ResampledShards":
            stage.epoch = epoch - 1
            stage.seed = stage.seed if stage.deterministic else draw.getrandbits(31)
            stage.deterministic = True


def _stages(dataset: Any) -> Iterator[tuple[Any, Any]]:
    if comes_from(dataset, "webdataset"):
        for stage in (*getattr(dataset, "pipeline", ()), *getattr(dataset, "datasets", ())):
            yield stage, getattr(dataset, "seed", None)
            yield from _stages(getattr(stage, "dataset", stage))


def is_mosaic(dataset: object) -> bool:
    return comes_from(dataset, "streaming") and hasattr(dataset, "_shm_prefix_int")


def read_mosaic(loader: Any, epoch: int, samples: int) -> Iterator[Any]:
    """From that place on. All copies of its dataset have one place, which is in shared memory."""
    dataset = loader.dataset
    dataset.next_epoch = epoch
    state = dataset.state_dict(samples * dataset._parallel_rank_world.num_ranks, True)
    dataset.load_state_dict(state | {"epoch": epoch})
    threads = None
    try:
        for batch in loader:
            threads = threads or getattr(dataset, "_iterator", None)
            yield batch
    finally:
        if threads:
            threads.exit()
