"""``paft run -m``."""

import json
import sys

import pytest

from paft.launch.options import LaunchError, check_command

PROBE = """
    import json, multiprocessing, sys
    from . import ARGV_AT_IMPORT

    def square(number):
        return number * number

    if __name__ == "__main__":
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            squares = pool.map(square, [3])
        names = __package__, __spec__.name, __file__
        print(json.dumps([names, ARGV_AT_IMPORT, sys.argv, sys.path[0], squares]))
"""


@pytest.mark.slow
def test_a_package_runs_as_it_would_under_python(folder):
    (folder.path / "package").mkdir()
    folder.write("package/__init__.py", "import sys; ARGV_AT_IMPORT = list(sys.argv)")
    folder.write("package/train.py", PROBE)
    command = "-m", "package.train", "--replicas", "a b"
    _, expected, _ = folder.result(folder.start(*command, command=[sys.executable]))
    code, out, err = folder.result(folder.run(*command))
    assert (code, json.loads(out)) == (0, json.loads(expected)), err


@pytest.mark.parametrize(
    ("name", "words"),
    [("train.py", "such as package.train"), ("a/b", "such as"), ("absent.train", "'absent'")],
)
def test_a_module_that_cannot_be_is_refused_at_once(tmp_path, monkeypatch, name, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()
    check_command(["-m", "train"])
    with pytest.raises(LaunchError, match=words):
        check_command(["-m", name])
