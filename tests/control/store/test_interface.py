"""What every kind of store must do."""

import pytest

from paft.control.store import open_store
from paft.control.store.interface import Record
from paft.protocol.coordinator.recovery import ProtocolRecord
from tests.control.store.claims import take_over


@pytest.fixture(params=["directory", pytest.param("etcd", marks=pytest.mark.cluster)])
def store(request, tmp_path):
    return request.getfixturevalue("in_etcd") if request.param == "etcd" else open_store(tmp_path)


def record(leader, ended=False):
    return Record(ProtocolRecord(leader=leader), ended=ended)


def test_an_overtaken_coordinator_cannot_spoil_its_successors_record(store):
    first = take_over(store, "a:1")
    first.store(record(1))
    second = take_over(store, "b:1")
    assert second.inherited == record(1)
    second.store(record(2))
    first.store(record(3))
    assert (first.holds(), second.holds()) == (False, True)
    third = take_over(store, "c:1")
    assert third.inherited == record(2)
    third.store(Record())
    second.store(record(4))
    relaunch = take_over(store, "d:1")
    assert (relaunch.epoch, relaunch.inherited) == (4, Record())


def test_a_run_is_live_from_its_claim_until_its_release(store):
    assert (store.is_live(), store.look().claim.address, store.last()) == (False, "", Record())
    lease = take_over(store, "a:1")
    lease.renew()
    assert (store.is_live(), store.look().claim.address) == (True, "a:1")
    lease.release()
    assert not store.is_live()


def test_the_record_of_a_run_that_has_ended_can_be_read_but_is_not_inherited(store):
    take_over(store, "a:1").store(record(1, ended=True))
    assert (store.last(), take_over(store, "b:1").inherited) == (record(1, ended=True), Record())
