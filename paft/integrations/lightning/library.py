"""Lightning comes as two packages of the same code, whose classes are strangers to each other."""

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

NAMES = "lightning.pytorch", "pytorch_lightning"
_WORKS = "2.6"


def load(name: str) -> Any:
    package = import_module(name)
    if not f"{package.__version__}.".startswith(f"{_WORKS}."):
        project = name.partition(".")[0]
        raise ImportError(
            f"paft cannot drive {project} {package.__version__}, as it replaces parts of its loop; "
            f"the versions {_WORKS}.x work: pip install '{project}=={_WORKS}.*'"
        )
    return package


def imported() -> list[str]:
    return [name for name in NAMES if name in sys.modules]


def of(value: object) -> Any:
    """The package that a trainer, a module or an accelerator is built on."""
    homes = (kind.__module__ for kind in type(value).__mro__)
    return load(next(name for home in homes for name in NAMES if home.startswith(f"{name}.")))


def _first() -> str:
    installed = [name for name in NAMES if find_spec(name.partition(".")[0])]
    return (*imported(), *installed, *NAMES)[0]


FIRST = load(_first())  # for base classes, and for functions that work on either's objects
