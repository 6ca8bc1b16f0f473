"""Each `life` is a process that reads files as a worker does, from one launcher's sources."""

import shutil
import textwrap

import pytest

from tests.system.test_imports import SCRIPT, Project

PRELUDE = """
import os, pathlib, shutil
os.chdir({root!r})
def show(*names):
    print(*(pathlib.Path(name).read_text() for name in names), end=" ")
def edit(name, text):  # as another program does
    os.system(f"printf {{text}} > {{name}}")
"""


class Configured(Project):
    def run(self, code):
        return self.life(PRELUDE.format(root=str(self.root)) + textwrap.dedent(code))


@pytest.fixture
def project(tmp_path):
    made = Configured(tmp_path / "project")
    made.write("train.py", "")
    made.write("c.yaml", "1")
    yield made
    made.sources.close()


def test_later_lives_read_the_first_text_of_configuration_and_other_files_as_they_are(project):
    kept = "c.yaml", "../far/c.yml", "c.toml", "config.json", "configs/big.json"
    others = "progress.json", "conformers.json", ".cache/c.yaml", "../site-packages/c.yaml", "c.txt"
    code = f"show(*{kept + others}); imports.settle()"
    for text, seen in ("1", "1" * 10), ("2", "1" * 5 + "2" * 5):
        for name in kept + others:
            project.write(name, text)
        assert project.run(code).split() == list(seen)
    assert set(project.sources.used()) == {"", *kept} - {"../far/c.yml"}

    (project.root / "c.yaml").unlink()
    code = """
        with open("c.yaml", "rb") as file:
            print(file.name, file.read(), os.fstat(file.fileno()).st_size)
        shutil.copyfile("c.toml", "copy.toml")
        show("copy.toml", *["c.yaml"] * 20)
    """
    assert project.run(code).split() == ["c.yaml", "b'1'", *"1" * 22]


@pytest.mark.parametrize(
    "write",
    [
        "open('state/s.yaml', 'w').write('2')",
        "open('link/s.yaml', 'r+').write('2')",
        "edit('new', 2); pathlib.Path('new').replace('state/s.yaml')",
        "os.mkdir('n'); edit('n/s.yaml', 2); shutil.rmtree('state'); shutil.move('n', 'state')",
    ],
)
def test_what_the_script_writes_stays_live_on_every_host(project, write, tmp_path, monkeypatch):
    monkeypatch.setenv("PAFT_RUN_DIR", str(tmp_path))
    project.write("state/s.yaml", "1")
    (project.root / "link").symlink_to("state")
    other, start = Configured(project.root), "show('state/s.yaml'); imports.settle()"
    assert other.run(start) == project.run(f"{start}; {write}") == "1"
    assert other.run(start) == "2"
    other.sources.close()
    shutil.rmtree(tmp_path / "live")
    assert project.run(start) == "2"


def test_a_file_that_the_script_removes_is_gone_for_this_launch(project, tmp_path, monkeypatch):
    monkeypatch.setenv("PAFT_RUN_DIR", str(tmp_path))
    project.write("old/c.yaml", "0")
    assert project.run("show('c.yaml'); shutil.rmtree('old'); edit('c.yaml', 2)") == "1"
    assert project.run("show('c.yaml'); imports.settle(); os.remove('c.yaml')") == "1"
    assert "FileNotFoundError" in project.run("show('c.yaml')")

    monkeypatch.setenv("PAFT_LAUNCH", "another")
    project.sources.close()
    project.sources = None
    for text in "34":
        project.write("c.yaml", text)
        assert project.run("show('c.yaml')") == "3"


def test_hydra_finds_the_files_that_it_first_found_and_the_script_those_that_are_there(project):
    project.write("conf/main.yaml", "defaults: [loss: a, _self_, optional local: own]")
    project.write("conf/loss/a.yaml", "target: 1")
    code = """
        import hydra
        print(os.path.exists("conf/local/own.yaml"))
        with hydra.initialize_config_dir(os.path.abspath("conf"), version_base=None):
            print(hydra.compose("main"))
        imports.settle()
    """
    assert project.run(code).splitlines() == ["False", "{'loss': {'target': 1}}"]
    project.write("conf/local/own.yaml", "rate: 2")
    (project.root / "conf/loss/a.yaml").rename(project.root / "conf/loss/b.yaml")
    assert project.run(code).splitlines() == ["True", "{'loss': {'target': 1}}"]


def test_a_poll_in_the_loop_sees_an_edit_and_then_later_lives_do_but_a_copy_changes_nothing(
    project,
):
    start = "show('c.yaml'); imports.settle(); show('c.yaml'); "
    assert project.run(start + "edit('c.yaml', 2); shutil.copy('c.yaml', 'copy')") == "1 1"
    assert project.run(start) == "1 2"
    assert project.run(start) == "2 2"


@pytest.mark.parametrize("died", [False, True])
def test_a_script_can_wait_for_a_file_to_change_before_its_loop(project, died):
    change = "show('c.yaml'); edit('c.yaml', 2); "
    if died:
        project.run(change)
    seen = project.run(f"{'' if died else change}show(*['c.yaml'] * 10); imports.settle()")
    assert seen.split() == list("1" * 9 + "2" if died else "1" + "2" * 10)
    assert project.run("show('c.yaml')") == "2"
    assert list(project.sources.used()) == [""]


def test_each_job_of_a_script_has_the_text_that_was_first_read_for_it(project):
    job = "show('c.yaml'); imports.settle(); imports.leave_loop(); "
    assert project.run(f"{job}edit('c.yaml', 2); {job}") == "1 2"
    project.write("c.yaml", "3")
    assert project.run(job * 3) == "1 2 3"


def test_a_spawned_child_imports_the_script_with_the_same_text_and_then_reads_the_disk(project):
    script = f"""
        import multiprocessing, pathlib
        read = pathlib.Path({str(project.root / "c.yaml")!r}).read_text
        TEXT = read()
        def show():
            print(TEXT, read())
        if __name__ == "__main__":
            imports.settle()
            multiprocessing.get_context("spawn").Process(target=show).start()
    """
    code = f"__file__ = {str(project.write('train.py', script))!r}; {SCRIPT}"
    assert project.life(code) == "1 1"
    project.write("c.yaml", "2")
    assert project.life(code) == "1 2"


def test_open_still_pickles_and_binds_as_a_built_in_does(project):
    code = """
        import pickle
        class Reader:
            opener = open
        print(Reader().opener(file="c.yaml").read())
        print(*(pickle.loads(pickle.dumps(each)) is each for each in (open, os.replace)))
    """
    assert project.run(code).split() == ["1", "True", "True"]
