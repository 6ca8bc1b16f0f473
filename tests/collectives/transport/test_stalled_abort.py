"""An abort that stalls, as NCCL's can, with a stand-in for its transport."""

import threading
from unittest.mock import Mock

import pytest
import torch

from paft.collectives.transport import group as groups


def test_nobody_waits_for_an_abort_that_stalls(monkeypatch):
    begun, free = threading.Event(), threading.Event()
    monkeypatch.setattr(groups, "ABORT_PATIENCE", 0.05)
    monkeypatch.setattr(groups, "_transport", lambda *_: Mock(interrupt=free.wait))
    first, second = (
        groups.Group(Mock(), 0, 2, device=torch.device("cpu"), address="127.0.0.1") for _ in "12"
    )
    try:
        task = first.submit(lambda _: (begun.set(), free.wait()))
        begun.wait()
        assert not first.abandon(), "its job may still write"
        with pytest.raises(groups.GroupError, match="aborted"):
            task.wait()
        assert second.submit(lambda _: "regrouped").wait() == "regrouped"
    finally:
        free.set()
        second.abort()
    monkeypatch.setattr(groups, "ABORT_PATIENCE", 60)
    assert first.abandon()
