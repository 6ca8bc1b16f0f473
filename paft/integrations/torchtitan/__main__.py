"""As ``python -m torchtitan.train``, with ``--paft.NAME VALUE`` for the options of a job."""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from paft.integrations import driver
from paft.integrations.torchtitan import require_version

_PREFIX = "--paft."


def split(words: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """The job's options, and torchtitan's own arguments. A value is JSON, or else a string."""
    options, others = dict[str, Any](), []
    rest: Iterator[str] = iter(words)
    for word in rest:
        if not word.startswith(_PREFIX):
            others.append(word)
            continue
        name, joined, value = word.removeprefix(_PREFIX).partition("=")
        value = value if joined else next(rest, "")
        if not value or value.startswith("--"):
            raise ValueError(f"{word} needs a value, as in --paft.exact true")
        name = name.replace("-", "_")
        options[name] = value
        with suppress(ValueError):
            options[name] = json.loads(value.lower() if value in ("True", "False") else value)
    if given := options.keys() & {"microbatches", "state"}:
        raise ValueError(f"{_PREFIX}{given.pop()} follows from torchtitan's settings; leave it out")
    return driver.checked(options), others


def main() -> None:
    require_version()
    try:
        options, others = split(sys.argv[1:])
    except (TypeError, ValueError) as error:
        raise SystemExit(str(error)) from None
    from torchtitan import train

    from paft.integrations.torchtitan import fit

    with fit.attached(options, others):
        train.main()


if __name__ == "__main__":
    main()
