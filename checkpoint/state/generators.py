"""Random generators, whose libraries each have their own words for `state_dict`."""

import random
from typing import Any

import numpy as np
import torch


def is_generator(value: object) -> bool:
    kinds = torch.Generator | random.Random | np.random.Generator | np.random.RandomState
    return isinstance(value, kinds) and not isinstance(value, random.SystemRandom)


def state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator.get_state()


def load(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
