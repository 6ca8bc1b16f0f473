"""Short descriptions of a process's data and libraries, for processes to compare."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import ConcatDataset, DataLoader
from xxhash import xxh3_64

from paft.collectives.digest import digest
from paft.compat.versions import matmul_precision
from paft.training.data import seeding
from paft.training.data.samples import is_tables_alone

_WHOLE_BYTES = 16 << 20  # of a larger table, only some rows are looked at
_ROWS = 256
_WHOLE_ITEMS = 100_000
_DEEPEST = 4
_PLAIN = {bytes, bool, int, float, type(None)}


def of_dataset(dataset: Any, generators: Iterable[Any], *, workers: int) -> dict[str, str]:
    """Loading a few samples leaves the dataset's ``generators`` as they were."""
    found = {"tables": of_tables(dataset)}
    if is_tables_alone(dataset):
        return found
    once: Any = [dataset]
    with seeding.kept([*seeding.GLOBAL, *generators]):
        # A dataset may open files when it is first used, which workers must not inherit.
        (text,) = DataLoader(once, batch_size=None, collate_fn=_probe, num_workers=min(workers, 1))
    return found | {"samples": text} if text else found


def of_tables(dataset: Any) -> str:
    """The indices, arrays and lists that a dataset holds for its samples. Runs none of its code."""
    state = xxh3_64()
    for table in _tables(dataset, len(dataset), 0):
        _add(state, table)
    return state.hexdigest()[:8]


def of_arithmetic(device: torch.device) -> dict[str, str]:
    """What decides how a process rounds."""
    found = {
        "the version of torch": torch.__version__,
        "the default dtype": torch.get_default_dtype(),
        "torch.use_deterministic_algorithms": torch.are_deterministic_algorithms_enabled(),
        "the kind of device": device.type,
    }
    if device.type == "cuda":
        found["the GPU"] = torch.cuda.get_device_name(device)
        found["the precision of matmul"] = matmul_precision()
        found["NCCL_ALGO"] = os.environ.get("NCCL_ALGO")
    else:
        found["the number of threads"] = torch.get_num_threads()
        found["the CPU's instruction set"] = torch.backends.cpu.get_cpu_capability()
    return {name: str(value) for name, value in found.items()}


def of_url(url: str | os.PathLike[str] | None, options: Mapping[str, Any] | None) -> str:
    """Without its password, and with the server that the options name."""
    if url is None:
        return "None"
    text = os.fspath(url)
    if "://" not in text:
        return os.path.abspath(os.path.expanduser(text))  # noqa: PTH100, PTH111
    options = {**(options or {}), **(options or {}).get("client_kwargs", {})}
    server = "".join(f" at {options[key]}" for key in ("endpoint_url", "host") if key in options)
    return re.sub(r"://[^/]*@", "://", text.rstrip("/") + server)


def of_value(value: object) -> str:
    state = xxh3_64()
    _add(state, value, paths=True)
    return state.hexdigest()


def _probe(dataset: Any) -> str:
    """Hash three samples. Return "" if they cannot be loaded, or do not follow from the seed."""
    last, found = len(dataset) - 1, set()
    for _ in range(2):
        state = xxh3_64()
        seeding.seed_host(0)
        try:
            _add(state, [dataset[index] for index in (0, last // 2, last)])
        except Exception:  # training will meet it too, and then name the sample
            return ""
        found.add(state.hexdigest()[:8])
    return found.pop() if len(found) == 1 else ""


def _tables(value: Any, length: int, depth: int) -> Iterator[object]:
    """A table has a row for each sample, at least."""
    if depth > _DEEPEST:
        return
    if isinstance(value, Tensor | np.ndarray):
        if value.ndim and len(value) >= length:
            rows = max(1, _WHOLE_BYTES * len(value) // max(value.nbytes, 1))
            yield value if rows >= len(value) else _rows(value, min(rows, _ROWS))
    elif isinstance(value, list | tuple | range) and len(value) >= max(length, 1):
        plain = len(value) <= _WHOLE_ITEMS and type(value[0]) in (int, float)
        yield list(value) if plain else _rows(value, _ROWS)
    elif type(value).__module__ == "datasets.arrow_dataset":
        stored = value.with_format("arrow")
        yield [repr(row.to_pydict()) for row in _rows(stored, 8)]
    elif isinstance(value, ConcatDataset):
        for part in value.datasets:
            yield from _tables(part, len(part), depth + 1)  # type: ignore[arg-type]
    elif isinstance(value, list | tuple | dict) and len(value) <= _ROWS:
        for part in value.values() if isinstance(value, dict) else value:
            yield from _tables(part, length, depth + 1)
    elif hasattr(value, "__dict__") and not isinstance(value, type | type(os) | nn.Module):
        for _, part in sorted(vars(value).items()):
            yield from _tables(part, length, depth + 1)


def _rows(table: Any, count: int) -> list[Any]:
    length = len(table)
    places = {n * (length - 1) // count for n in range(count + 1) if length}
    return [table[at] for at in sorted(places)]


def _add(state: xxh3_64, value: Any, *, paths: bool = False, depth: int = 0) -> None:
    if isinstance(value, Tensor):
        state.update(repr(digest([value.to_dense().cpu()])).encode())
    elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        state.update(value.tobytes())
    elif isinstance(value, str | os.PathLike):
        text = str(value)  # each host may keep the same files in another folder
        is_path = not paths and os.sep in text and not any(map(str.isspace, text))
        state.update(repr(text.rpartition(os.sep)[2] if is_path else text).encode())
    elif set(map(type, value if isinstance(value, list) else [value])) <= _PLAIN:
        state.update(repr(value).encode())
    elif depth < 2 * _DEEPEST and isinstance(value, Mapping | list | tuple | np.ndarray):
        if isinstance(value, Mapping):
            value = [item for _, item in sorted(value.items(), key=lambda pair: str(pair[0]))]
        for part in value:
            _add(state, part, paths=paths, depth=depth + 1)
