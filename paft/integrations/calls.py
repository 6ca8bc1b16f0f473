"""Each training is a new job, which must not resume from one that the script has finished."""

import os
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paft.training.connection.environment import Environment

# By checkpoint_dir: the length of each job that this process has finished, under any trainer.
FINISHED: defaultdict[str, list[object]] = defaultdict(list)


class Calls:
    """Those of one trainer."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options, self._is_new = options, True
        self._place = ""
        self._length: object = None

    def begin(self, length: object) -> Mapping[str, Any]:
        """Return the job's options. ``length`` stands for the trainer's steps and epochs."""
        options = dict(self._options)
        if url := options.get("checkpoint_dir"):
            url = os.fspath(url).rstrip("/")
            self._place = url if "://" in url else str(Path(url).expanduser().resolve())
            earlier, self._length = FINISHED[self._place], length
            # In a notebook, a new trainer with another length is how a job is given more.
            if earlier and earlier[-1] != length and self._is_new and not Environment().spec:
                earlier.pop()
            if earlier:
                options["checkpoint_dir"] = f"{url}/call-{len(earlier) + 1}"
        return options

    def finish(self) -> None:
        FINISHED[self._place].append(self._length)
        self._options["resume_from"], self._is_new = None, False
