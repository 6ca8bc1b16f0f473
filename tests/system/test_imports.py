"""Each `life` is a process that imports as a worker does, from one launcher's sources."""

import os
import py_compile
import shutil
import subprocess
import sys
import textwrap

import pytest

from paft.system.sources import Sources
from tests import jobs

WORKER = """
import sys, traceback
sys.stdout.reconfigure(errors="replace")
from paft.system.imports import Imports
from paft.system.sources import Sources
imports = Imports(Sources(int(sys.argv[1])))
imports.install()
try:
    exec(sys.argv[2])
except Exception:
    traceback.print_exc(file=sys.stdout)
"""
SCRIPT = "exec(imports.script())"
MODULES = ["flat", "package", "package.inner", "space.deep.inner"]


class Project:
    def __init__(self, root):
        self.root, self.sources = root, None

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def write_modules(self, value):
        for name in "flat", "package/__init__", "package/inner", "space/deep/inner":
            self.write(f"{name}.py", f"VALUE = {value}")

    def life(self, code):
        self.sources = self.sources or Sources.of(self.root / "train.py", "")
        descriptor = self.sources.descriptor
        command = [sys.executable, "-Pc", WORKER, str(descriptor), textwrap.dedent(code)]
        options = {"env": jobs.environment(), "pass_fds": [descriptor], "errors": "replace"}
        return subprocess.check_output(command, **options).strip()

    def values(self):
        return self.life(f"import {', '.join(MODULES)}; print({'.VALUE, '.join(MODULES)}.VALUE)")


@pytest.fixture
def project(tmp_path):
    made = Project(tmp_path / os.fsdecode(b"caf\xe9"))  # not UTF-8
    made.write("train.py", "print('launched')")
    made.write_modules(1)
    yield made
    made.sources.close()


@pytest.mark.parametrize("change", ["edited", "deleted", "moved"])
@pytest.mark.parametrize("lazily", [False, True], ids=["imported", "not yet imported"])
def test_later_lives_run_the_text_that_the_job_began_with(project, change, lazily):
    assert project.life("imports.settle()") == "" if lazily else project.values() == "1 1 1 1"
    if change == "edited":
        project.write("train.py", "print('edited')")
        project.write_modules(2)
    elif change == "deleted":
        shutil.rmtree(project.root)
    else:
        project.root.rename(project.root.with_name("elsewhere"))
    assert (project.life(SCRIPT), project.values()) == ("launched", "1 1 1 1")


def test_no_compiled_file_of_another_text_is_believed(project):
    def leave_behind(value):
        path = project.write("flat.py", f"VALUE = {value}")
        py_compile.compile(path, invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH)

    leave_behind(0)
    project.write("flat.py", "VALUE = 1")
    assert project.values() == "1 1 1 1"
    leave_behind(2)
    assert project.values() == "1 1 1 1"


def test_modules_outside_the_folder_or_loaded_by_path_are_kept_and_installed_ones_are_not(project):
    names = "../shared/near.py", "../loss-v1.py", "../site-packages/library.py"
    code = f"""
        import importlib.util
        sys.path += [{str(project.root.parent)!r} + end for end in ("/shared", "/site-packages")]
        import near, library
        spec = importlib.util.spec_from_file_location("loss", {str(project.root / names[1])!r})
        spec.loader.exec_module(loss := importlib.util.module_from_spec(spec))
        print(near.VALUE, loss.VALUE, library.VALUE)
    """
    for value, seen in (1, "1 1 1"), (22, "1 1 22"):
        for name in names:
            project.write(name, f"VALUE = {value}")
        assert project.life(code) == seen
    assert list(project.sources.used()) == ["", *names[:2]]


def test_a_new_file_neither_shadows_a_library_nor_answers_an_optional_import(project):
    code = """
        import colorsys, importlib.util
        print(hasattr(colorsys, "ONE_THIRD"), importlib.util.find_spec("overrides"))
        imports.settle()
    """
    assert project.life(code) == "True None"
    project.write("colorsys.py", "")
    project.write("overrides/__init__.py", "")
    assert project.life(code) == "True None"


def test_tracebacks_and_inspect_show_the_text_that_ran(project):
    project.write("train.py", "import flat\nflat.fail()  # first script")
    project.write("flat.py", "\x0c\ndef fail():\n    raise ValueError  # first module")
    project.life(SCRIPT)
    for name in "train.py", "flat.py":
        project.write(name, "# edited\n" * 9)
    shown = project.life(SCRIPT)
    assert ("# first script" in shown, "# first module" in shown) == (True, True)
    assert "# first module" in project.life("import flat, inspect; print(inspect.getsource(flat))")


def test_a_script_can_still_write_a_module_and_reload_it(project):
    path = project.write("made.py", "VALUE = 'left by the last run'")
    code = f"""
        import importlib, pathlib
        pathlib.Path({str(path)!r}).write_text("VALUE = 1")
        import made
        imports.settle()
        first = made.VALUE
        pathlib.Path({str(path)!r}).write_text("VALUE = 22")
        pathlib.Path({str(path.with_name("later.py"))!r}).write_text("VALUE = 3")
        importlib.invalidate_caches()
        import later
        print(first, importlib.reload(made).VALUE, later.VALUE)
    """
    assert project.life(code) == "1 22 3"


def test_an_entry_that_a_kill_cut_short_spoils_no_other(project):
    project.life("")
    os.write(project.sources.descriptor, b'\n["text","%s/flat.py","VkFM' % bytes(project.root))
    assert project.values() == project.values() == "1 1 1 1"
    assert "flat.py" in project.sources.used()


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_processes_that_multiprocessing_starts_afresh_run_the_same_text(project, method):
    script = f"""
        import multiprocessing, flat
        def show():
            print("launched", flat.VALUE)
        if __name__ == "__main__":
            multiprocessing.get_context({method!r}).Process(target=show).start()
    """
    path = project.write("train.py", script)
    code = f"__file__ = {str(path)!r}; {SCRIPT}"
    assert project.life(code) == "launched 1"
    project.write("train.py", script.replace("launched", "edited"))
    project.write_modules(22)
    assert project.life(code) == "launched 1"
