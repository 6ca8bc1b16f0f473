"""All that the rest of paft may import of this package, besides its public names.

A name is imported when it is first used, so the commands and the launcher start without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from . import image
    from .checkpointer import Importer
    from .errors import CheckpointError, DamagedError, StorageError, listing
    from .group import ReplicaRanks
    from .job_checkpointer import Branch, Holds, JobCheckpointer, Notice, Restored, Writers
    from .memory import folder, limits, wire
    from .memory.elsewhere import Elsewhere, Holders
    from .read import moments
    from .state import adapters, generators, objects, values
    from .state.capture import Changes, flatten, no_collections
    from .state.generators import is_generator
    from .state.layout import DTYPES, OWN, Node
    from .store import catalog, chunks, retention
    from .store.catalog import BRANCHES, DATA, MANIFESTS
    from .store.format import MAX_STEP, Name
    from .store.storage import Storage
    from .tools import exporting, folders, importing, overview
    from .tools.overview import Listed

_NAMES = {
    "": ["image"],
    "checkpointer": ["Importer"],
    "errors": ["CheckpointError", "DamagedError", "StorageError", "listing"],
    "group": ["ReplicaRanks"],
    "job_checkpointer": ["Branch", "Holds", "JobCheckpointer", "Notice", "Restored", "Writers"],
    "memory": ["folder", "limits", "wire"],
    "memory.elsewhere": ["Elsewhere", "Holders"],
    "read": ["moments"],
    "state": ["adapters", "generators", "objects", "values"],
    "state.capture": ["Changes", "flatten", "no_collections"],
    "state.generators": ["is_generator"],
    "state.layout": ["DTYPES", "Node", "OWN"],
    "store": ["catalog", "chunks", "retention"],
    "store.catalog": ["BRANCHES", "DATA", "MANIFESTS"],
    "store.format": ["MAX_STEP", "Name"],
    "store.storage": ["Storage"],
    "tools": ["exporting", "folders", "importing", "overview"],
    "tools.overview": ["Listed"],
}


def __getattr__(name: str) -> object:
    for home, names in _NAMES.items():
        if name in names:
            module = import_module(f".{home}", __package__)
            is_package = hasattr(module, "__path__")
            return import_module(f"{module.__name__}.{name}") if is_package else vars(module)[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
