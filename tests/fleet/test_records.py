import msgspec
import pytest

from paft.fleet.records import SupervisorRecord
from tests.fleet.cluster import Cluster

LAYOUT = {"replicas": 2, "replica_size": 1, "slice": 2, "spares": 1, "racks": 1}
LAYOUT |= {"reserve_racks": 0, "buildings": 1, "platform": None}
FAULT = {"text": "freeze", "kind": "freeze", "target": "writer", "step": 1, "duration": 2.0}
RELEASE = {"action": "gil", "seconds": 10.0, "disarm": False}
LIFE = {"number": 1, "replica": 0, "slots": ["0/0"], "first_leader": True, "arrived": True}
FIRST_RELEASE = {
    "settings": {
        "layout": LAYOUT,
        "hosts": 3,
        "min_replicas": 1,
        "hang_timeout": None,
        "start_timeout": 100.0,
        "faults": [FAULT],
    },
    "next_life": 6,
    "lives": {1: LIFE | {"contributed": True, "retiring": "it is slow", "injected": True}},
    "senders": {0: "host:0:0"},
    "coordinating": 0,
    "run_dir": "run",
    "command": ["train.py"],
    "sources": {"": "a"},
    "fresh": [2],
    "fleet": {"quarantined": ["0/2"], "drained": ["0/1"], "failures": {"0/1": 1}},
    "started": [0, 1],
    "strikes": {1: 1},
    "closed": [1],
    "began": True,
    "failure": {"kind": "error", "text": "E", "rank": 0, "slot": "0/1"},
    "progress": {0: {"fired": 1, "last": 0.5}},
    "broken": {"0/2": None},
    "actions": {
        0: [
            {"id": 2, "kind": "release", "life": 1, "rank": 0, "serial": 1, "release": RELEASE},
            {"id": 3, "kind": "break", "fault": FAULT},
        ]
    },
    "isolated": {1: [2]},
    "preempting": True,
    "over": {"outcome": "failed", "leader": None, "members": [1], "text": "why"},
    "leader_done": True,
    "ending_tries": 1,
    "verdict": {"code": 1, "text": "why", "detail": "trace"},
}


def test_a_record_of_the_first_release_is_read_whole_and_written_under_the_same_names():
    record = SupervisorRecord.decode(msgspec.msgpack.encode(FIRST_RELEASE))
    written = msgspec.msgpack.decode(msgspec.msgpack.encode(record))
    written["settings"] = {name: written["settings"][name] for name in FIRST_RELEASE["settings"]}
    assert written == FIRST_RELEASE


def test_a_rule_cannot_change_the_record_behind_the_back_of_the_state():
    record = SupervisorRecord.decode(Cluster(replicas=1).stored)
    for owner, field in (record, "began"), (record.lives[1], "injected"):
        with pytest.raises(AttributeError, match="immutable"):
            setattr(owner, field, True)
