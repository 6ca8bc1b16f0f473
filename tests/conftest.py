import os

import pytest

# Workers compute on one thread, and their results are compared bit for bit with this process's.
os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    """Runs the test script in this process, as one replica with no fault, once for each options."""
    from tests import jobs
    from tests.training import train

    known = {}

    def run(**options):
        key = repr(sorted(options.items()))
        if key not in known:
            folder = tmp_path_factory.mktemp("undisturbed")
            train.main(folder=str(folder), **options)
            known[key] = jobs.Run(folder, 0, "")
        return known[key]

    return run
