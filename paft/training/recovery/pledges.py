"""Rollbacks that a job owes, noted beside its checkpoints so that any later launch makes them.

Each is an empty file, ``rollbacks/SERIAL-STEP`` for an audit or ``SERIAL-STEP-SKIP`` for the
script. None is ever removed: it says nothing of the branches from ``SERIAL`` on.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from paft.checkpoint.internal import Storage, StorageError, catalog
from paft.protocol.coordinator.rollbacks import out_of_reach
from paft.protocol.history import Rollback
from paft.protocol.settings import JobSettings
from paft.training.errors import JobError

FOLDER = "rollbacks"
_NAME = re.compile(r"(\d+)-(\d+)(?:-(\d+))?", re.ASCII)


class Pledges:
    def __init__(self, url: str, options: Mapping[str, Any] | None, job: JobSettings) -> None:
        self._storage, self._job = Storage(url, options), job

    def write(self, owed: tuple[Rollback, ...]) -> None:
        if not (self._storage.is_object_store or self._storage.has("")):
            raise StorageError(f"{self._storage} has vanished; check that it is still mounted")
        for each in owed:
            # In steps, as a resume may change the size of a microbatch.
            skip = "" if each.skip is None else f"-{each.skip // self._job.microbatches}"
            self._storage.write(f"{FOLDER}/{each.serial}-{each.step}{skip}", [])

    def read(
        self, can_restart: Callable[[int, tuple[int, ...]], bool], warn: Callable[[str], None]
    ) -> Iterator[Rollback]:
        """Those that a launch must obey. It starts anew only where the job itself would have."""
        found = [match for name in self._storage.list(FOLDER) if (match := _NAME.fullmatch(name))]
        names = catalog.names(self._storage) if found else []
        kept = tuple(sorted({name.step for name in names}))
        for match in sorted(found, key=lambda match: (int(match[1]), -int(match[2]))):
            serial, step = int(match[1]), int(match[2])
            anew = names and names[-1].serial < serial and step < kept[0]
            if match[3] is None:
                audited = (int(m[2]) for m in found if m[3] is None and int(m[1]) < serial)
                if anew and (error := out_of_reach(self._job, step, kept, kept[-1], audited)):
                    raise JobError(error)
                yield Rollback(serial, step, None)
            elif not anew or can_restart(kept[-1], kept):
                yield Rollback(serial, step, int(match[3]) * self._job.microbatches)
            else:
                warn(f"the last launch's job.roll_back() is refused: step {step} is not kept")
