import builtins
import os

from paft.launch.workers.variables import Variables


def test_variables_that_the_fork_server_has_read_are_named_once(monkeypatch, capsys):
    monkeypatch.setattr(builtins, "__import__", plain := builtins.__import__)
    variables = Variables()
    with variables.noting_reads():
        os.getenv("BY_GET"), "BY_IN" in os.environ, os.getenv("LEFT_ALONE")
        os.environ.copy()
    variables.watch()
    for name in "BY_GET", "BY_IN", "MKL_DYNAMIC", "PATH":
        monkeypatch.setenv(name, "other")
    exec("import json")
    assert not capsys.readouterr().err
    exec("from torch.nn import Linear; import paft")
    (line,) = capsys.readouterr().err.splitlines()
    assert "sets BY_GET, BY_IN, MKL_DYNAMIC too late" in line
    assert builtins.__import__ is plain
