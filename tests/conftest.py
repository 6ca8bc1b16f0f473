import gc
import os
import sys

import pytest

# Workers compute on one thread, and their results are compared bit for bit with this process's.
os.environ["OMP_NUM_THREADS"] = "1"
# Else each of the tests' processes would compile paft anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


OPTIONAL = "slow", "cluster"


def pytest_addoption(parser):
    for mark in OPTIONAL:
        parser.addoption(f"--{mark}", action="store_true", help=f"also run the tests marked {mark}")


def pytest_collection_modifyitems(config, items):
    """A test that is asked for by name runs even if it is slow."""
    named = any("::" in argument for argument in config.args) or config.option.keyword
    off = [m for m in OPTIONAL if not config.getoption(f"--{m}") and not (named and m == "slow")]
    left_out = {item for item in items if any(map(item.get_closest_marker, off))}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_collection_finish():
    gc.freeze()  # each Job looks through all objects, and the imports have made 500,000


def as_a_new_script():
    """A job's seed follows from the script's calls to torch, and from its earlier jobs."""
    if seeds := sys.modules.get("paft.training.data.seed"):
        seeds._Script.last, seeds._Script.jobs = None, 0
    if calls := sys.modules.get("paft.integrations.calls"):
        calls.FINISHED.clear()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def pytest_runtest_setup():
    as_a_new_script()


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
