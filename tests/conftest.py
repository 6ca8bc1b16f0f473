import pytest


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    """Runs the test script in this process, as one replica with no fault, once for each options."""
    import torch

    from tests import jobs
    from tests.training import train

    known = {}

    def run(**options):
        key = repr(sorted(options.items()))
        if key not in known:
            folder, threads = tmp_path_factory.mktemp("undisturbed"), torch.get_num_threads()
            torch.set_num_threads(1)
            try:
                train.main(folder=str(folder), **options)
            finally:
                torch.set_num_threads(threads)
            known[key] = jobs.Run(folder, 0, "")
        return known[key]

    return run
