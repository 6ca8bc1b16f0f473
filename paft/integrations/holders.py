"""Which attributes of a trainer or a callback are part of the job's state."""

import ast
import dataclasses
import enum
import inspect
from collections.abc import Collection, Iterator
from functools import partial

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from paft.checkpoint.internal import objects
from paft.training.data.source import Data
from paft.training.state.attributes import Partly

_LIBRARIES = (
    *("transformers", "accelerate", "trl", "peft", "datasets", "tokenizers"),
    *("lightning", "pytorch_lightning", "lightning_fabric"),
)
_OF_TORCH = ("torch.optim.optimizer", "torch.optim.lr_scheduler", "torch.amp.")
_MERE_VALUES = {"GenerationConfig", "EarlyStoppingCallback"}  # of theirs, beside dataclasses


def attributes_of(holder: object, *left_out: str, data: Collection[object] = ()) -> Partly:
    """All but the libraries' machinery, and ``data``, which each replica runs at its own pace."""

    def stays(value: object) -> bool:
        while isinstance(value, partial) or inspect.ismethod(value):
            value = value.func if isinstance(value, partial) else value.__self__
        if value is None or isinstance(value, nn.Module | enum.Enum):
            return False
        if type(value).__module__.startswith("paft.") or any(value is each for each in data):
            return True
        bases = {kind.__name__ for kind in type(value).__mro__ if _is_librarys(kind)}
        own_callback = bases in ({"Callback"}, {"TrainerCallback"})
        if dataclasses.is_dataclass(value) or own_callback or bases & _MERE_VALUES:
            return False
        return bool(bases) or isinstance(value, DataLoader | Data)

    names = [name for name, value in vars(holder).items() if stays(value)]
    return Partly(holder, frozenset([*names, *left_out]))


def stateful_in(holder: Partly, known: Collection[Optimizer]) -> Iterator[tuple[str, object]]:
    """Its own optimizers, schedulers and scalers, which only their ``state_dict`` can carry."""
    attributes = {k: v for k, v in vars(holder.whole).items() if k not in holder.excluded}
    for path, value in objects.stateful_objects(attributes):
        of_torch = any(k.__module__.startswith(_OF_TORCH) for k in type(value).__mro__)
        if of_torch and value not in known:
            yield path, value


def set_by_library(holder: object) -> set[str]:
    """The attributes that the library's own classes assign, and not the script's subclass."""
    kinds = filter(_is_librarys, type(holder).__mro__)
    nodes = (node for kind in kinds for node in ast.walk(ast.parse(inspect.getsource(kind))))
    return {n.attr for n in nodes if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store)}


def _is_librarys(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in _LIBRARIES
