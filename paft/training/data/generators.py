"""The generators that a dataset or a collator holds. Their draws must not depend on who loads."""

import functools
import inspect
import random
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from paft.training.data import seeding

_DEPTH, _WIDTH = 5, 64  # a longer container holds samples
_NOT_DATA = ("module", "Module", "Trainer", "Job")  # their generators are part of the state


class Generators:
    def __init__(self, *holders: object) -> None:
        self._found: list[Any] = []
        seen: dict[int, object] = {}
        level = list(holders)
        for _ in range(_DEPTH):
            fresh = {id(each): each for each in level if id(each) not in seen}
            seen |= fresh
            level = [part for each in fresh.values() for part in self._look(each)]

    def seed(self, value: int) -> None:
        for number, generator in enumerate(self._found):
            own = seeding.derive(value, "held generator", number)
            if isinstance(generator, torch.Generator):
                generator.manual_seed(own)
            elif isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(own).state
            else:
                generator.seed(own >> 32)

    def _look(self, value: Any) -> Iterator[object]:
        kinds = torch.Generator, np.random.Generator, np.random.RandomState, random.Random
        if isinstance(value, kinds):
            self._found.append(value)
        elif isinstance(value, list | tuple | dict):
            if type(value) not in (list, tuple, dict):
                yield getattr(value, "__dict__", None)
            if len(value) <= _WIDTH:
                yield from value.values() if isinstance(value, dict) else value
        elif isinstance(value, functools.partial):
            yield from (value.func, *value.args, *value.keywords.values())
        elif inspect.ismethod(value):
            yield value.__self__
        elif inspect.isfunction(value):
            for cell in value.__closure__ or ():
                with suppress(ValueError):  # its variable has no value yet
                    yield cell.cell_contents
        elif not isinstance(value, type):
            bases = {kind.__name__ for kind in type(value).__mro__}
            if "DataCollatorForLanguageModeling" in bases:  # its generator would go by the worker
                value.seed = value.generator = None
            elif bases.isdisjoint(_NOT_DATA):
                yield from getattr(value, "__dict__", {}).values()
