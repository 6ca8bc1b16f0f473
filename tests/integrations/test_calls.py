"""Which folder each of a script's trainings gets."""

from types import SimpleNamespace

import pytest

from paft.integrations import calls


@pytest.mark.parametrize(
    ("launched", "lengths", "folders"),
    [
        (True, [4, 4, 8], ["", "/call-2", "/call-3"]),
        (False, [4, 4, 8], ["", "/call-2", "/call-2"]),
        (False, [4, 8, 8], ["", "", "/call-2"]),
    ],
)
def test_only_a_bare_process_resumes_a_job_that_it_has_finished_and_only_to_go_on(
    monkeypatch, launched, lengths, folders
):
    monkeypatch.setattr(calls, "Environment", lambda: SimpleNamespace(spec=launched))
    for url, length, folder in zip(["out", "./out/", "out"], lengths, folders, strict=True):
        trainer = calls.Calls({"checkpoint_dir": url, "resume_from": "base"})
        options = trainer.begin(length)
        assert options["checkpoint_dir"].rstrip("/").partition("out")[2] == folder
        assert options["resume_from"] == "base"
        trainer.finish()
    assert trainer.begin(9)["checkpoint_dir"] == f"out/call-{int(folders[-1][-1]) + 1}"
    assert trainer.begin(9)["resume_from"] is None
