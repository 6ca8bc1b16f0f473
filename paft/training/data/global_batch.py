"""The microbatches of a step, where they follow from the replicas that the first launch had."""

import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from paft.checkpoint.internal import DamagedError, Storage, catalog
from paft.training import fingerprints
from paft.training.connection.environment import Environment


def of_first_launch(accumulation: int, options: Mapping[str, Any], size: int | None) -> int:
    """``options`` are those of the ``Job``. At another batch ``size``, a step keeps its samples."""
    env = Environment()
    stored = of_checkpoint(options, f"size {size}", lambda meta: _at_size(meta, size, env.replicas))
    asked = accumulation * env.replicas
    if stored not in (0, asked):
        warnings.warn(
            f"the job goes on with {stored} microbatches a step, the global batch of its first "
            f"launch, and not with {accumulation} on each of {env.replicas} replicas; "
            "microbatches= sets another",
            stacklevel=2,
        )
    return stored or asked


def of_checkpoint(
    options: Mapping[str, Any], name: str, read: Callable[[Mapping[str, Any]], int]
) -> int:
    """What ``read`` made of the newest checkpoint's record, or of an empty one, at the launch."""
    folder, storage_options = Environment().memory_dir, options.get("storage_options")
    urls = [
        os.fspath(url) for key in ("checkpoint_dir", "resume_from") if (url := options.get(key))
    ]
    # A replica must be able to restart while storage is away.
    memo = folder and folder / f"microbatches-{fingerprints.of_value([urls, name])}"
    if memo and memo.is_symlink():
        return int(memo.readlink().name)
    metas = (_newest(Storage(url, options=storage_options)) for url in urls)
    stored = read(next(filter(None, metas), {}))
    with suppress(OSError):  # another worker may have come first
        if memo:
            memo.symlink_to(str(stored))  # a link appears whole
    return stored


def _at_size(meta: Mapping[str, Any], size: int | None, replicas: int) -> int:
    """0 if no number gives the samples that a step had."""
    count, before = int(meta.get("microbatches", 0)), meta.get("data", {}).get("batch_size")
    if not (before and size) or before == size:
        return count
    if count * before % size == 0 and count * before >= size * replicas:
        return int(count * before // size)
    warnings.warn(
        f"steps had {count} batches of {before}, which {replicas} replicas cannot take in batches "
        f"of {size}, so the global batch changes",
        stacklevel=5,
    )
    return 0


def _newest(storage: Storage) -> Mapping[str, Any]:
    for name in reversed(catalog.names(storage)):
        with suppress(DamagedError):  # the restore will say so
            meta = catalog.read_manifest(storage, name).meta
            return meta if meta.get("microbatches") else {}
    return {}
