"""Tells at little cost whether containers hold other objects, or tensors were written."""

import operator
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

from torch import Tensor

from paft.compat.tensors import versions

Table = dict[Any, Any]


class Gate:
    """It is asked after every batch, so each check is one loop inside the interpreter."""

    def __init__(
        self,
        tables: Sequence[Table] = (),
        slots: Sequence[tuple[Table, object]] = (),
        *,
        views: Sequence[Iterable[object]] = (),
        tensors: Sequence[Tensor] = (),
    ) -> None:
        """Watches the sizes of ``tables``, what is in ``slots``, and all that ``views`` yield."""
        self.tables, self.slots, self.views, self.tensors = tables, slots, views, tensors
        self._holders, self._names = [table for table, _ in slots], [name for _, name in slots]
        self._sizes, self._items = list(map(len, tables)), self._read()
        self._versions = versions(tensors)

    @classmethod
    def of_all(cls, gates: Sequence["Gate"]) -> "Gate":
        return cls(
            [table for gate in gates for table in gate.tables],
            [slot for gate in gates for slot in gate.slots],
            views=[view for gate in gates for view in gate.views],
            tensors=[tensor for gate in gates for tensor in gate.tensors],
        )

    def moved(self) -> bool:
        if self._sizes != list(map(len, self.tables)):
            return True
        try:
            items = self._read()
        except KeyError:
            return True
        same = len(items) == len(self._items) and all(map(operator.is_, items, self._items))
        return not same or self.written()

    def written(self) -> bool:
        return self._versions != versions(self.tensors)

    def _read(self) -> list[object]:
        slots = map(operator.getitem, self._holders, self._names)
        return [*slots, *chain.from_iterable(self.views)]
