"""Filesystems that wrap another, and fsspec's variables."""

import fsspec
import pytest
import torch

from paft import checkpoint
from paft.checkpoint.store.storage import Storage


@pytest.mark.parametrize(
    "url",
    [
        "dir://checkpoints::file://{}",
        "asyncwrapper::file://{}/checkpoints",
        "simplecache::file://{}/checkpoints",
        "filecache::file://{}/checkpoints",
        "blockcache::file://{}/checkpoints",
    ],
)
def test_a_wrapped_folder_is_still_a_folder(tmp_path, url):
    url = url.format(tmp_path)
    assert not Storage(url).is_object_store
    with checkpoint.Checkpointer(url, keep=1) as saver:
        for step in 1, 2:
            saver.save(step, {"weights": torch.full((4,), step)}).result()
    for place in url, tmp_path / "checkpoints":
        assert checkpoint.load(place)["weights"].tolist() == [2] * 4


@pytest.mark.parametrize("url", ["s3://b/c", "simplecache::s3://b/c", "dir://c::s3://b"])
def test_a_wrapped_object_store_is_still_one(url, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", {"anon": True, "endpoint_url": "http://[::1]:9"})
    assert Storage(url).is_object_store


def test_a_variable_counts_that_was_set_after_fsspec_was_imported(monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", {"anon": True})
    monkeypatch.setenv("FSSPEC_S3_ENDPOINT_URL", "http://127.0.0.1:9")
    filesystem = Storage("s3://b/c").filesystem
    assert (filesystem.anon, filesystem.endpoint_url) == (True, "http://127.0.0.1:9")
