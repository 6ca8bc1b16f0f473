"""Ways to replace a trainer's methods and settings for a while."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any


@contextmanager
def replaced(owner: object, **attributes: Any) -> Iterator[None]:
    """On the instance, so that a subclass's override is inside the replacement."""
    before = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(owner)[name]
        vars(owner).update(before)


def wrapped(owner: object, **wrappers: Callable[..., Any]) -> AbstractContextManager[None]:
    """As ``replaced``. Each wrapper's first argument is the method that it stands for."""
    methods = {name: partial(each, getattr(owner, name)) for name, each in wrappers.items()}
    return replaced(owner, **methods)


@contextmanager
def beneath_overrides(kind: type, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """In the library's class. The wrapper gets its function, the instance and the arguments."""
    own = getattr(kind, name)
    setattr(kind, name, lambda *args, **kwargs: wrapper(own, *args, **kwargs))
    try:
        yield
    finally:
        setattr(kind, name, own)
