import os
import platform
import subprocess
import sys

import pytest

# Prints the page faults of a second pass over memory that a first has freed.
SCRIPT = """
import resource
from paft.compat import heap

heap.retain(16 << 20)
for _ in range(2):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    blocks = [b"x" * (1 << 20) for _ in range(16)]
    del blocks
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


def faults(**variables):
    plain = {k: v for k, v in os.environ.items() if not k.startswith(("MALLOC_", "GLIBC_"))}
    return int(subprocess.check_output([sys.executable, "-c", SCRIPT], env=plain | variables))


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_freed_memory_is_kept_unless_the_user_has_tuned_the_heap():
    assert faults() < 400 < faults(MALLOC_TRIM_THRESHOLD_="0")
