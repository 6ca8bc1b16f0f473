import re

import pytest

from paft.integrations.versions import require

LOOP = f"{__name__}:Loop"


class Base:
    def __init__(self):
        self._count = 0


class Loop(Base):
    def __init__(self):
        super().__init__()

    def run(self, batch, index, later=None):
        pass


def test_a_newer_version_that_has_what_is_needed_is_driven():
    require("loops", "3.0.0rc1", ("1.9", "1.12"), {LOOP: ["_count", "run", "run(batch, index)"]})


@pytest.mark.parametrize(
    ("found", "needs", "why"),
    [
        ("1.8.7", {}, "it is too old"),
        ("1.13.0", {LOOP: ["_total"]}, "Loop has no _total"),
        ("1.13.0", {LOOP: ["run(batch)"]}, "Loop has no run(batch)"),
        ("1.13.0", {LOOP: ["run(batch, at)"]}, "Loop has no run(batch, at)"),
        ("1.13.0", {"json:": ["Loop"]}, "json has no Loop"),
        ("1.13.0", {"json.loops:Loop": []}, "No module named 'json.loops'"),
    ],
)
def test_another_is_named_with_what_it_lacks_and_the_versions_that_work(found, needs, why):
    said = f"loops {found} ({why}); the versions 1.9 to 1.12 work: pip install 'loops>=1.9,<=1.12"
    with pytest.raises(ImportError, match=re.escape(said)):
        require("loops", found, ("1.9", "1.12"), needs)
