"""A follower gets a dummy for ``logger.experiment``. One that it keeps must log once it leads."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from paft.integrations.lightning import library

_Dummy = library.FIRST.loggers.logger.DummyExperiment
# Not in its attributes, which would become part of the state of the module that holds it.
_SOURCES: "WeakKeyDictionary[_Later, Callable[[], Any]]" = WeakKeyDictionary()


class _Later(_Dummy):  # type: ignore[misc, valid-type]
    def __getattr__(self, name: str) -> Any:
        return getattr(_SOURCES.get(self, _Dummy)(), name)


@contextmanager
def following_the_lead(loggers: Iterable[object]) -> Iterator[None]:
    kinds = {kind for each in loggers for kind in type(each).__mro__}
    with ExitStack() as undo:
        for kind in kinds:
            if type(own := vars(kind).get("experiment")) is property and own.fget:
                kind.experiment = own.getter(partial(_experiment, own.fget))  # type: ignore[attr-defined]
                undo.callback(setattr, kind, "experiment", own)
        yield


def _experiment(own: Callable[[Any], Any], logger: object) -> Any:
    if type(found := own(logger)).__name__ == _Dummy.__name__:  # of either package
        _SOURCES[found := _Later()] = partial(own, logger)
    return found
