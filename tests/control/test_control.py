import pytest
import zmq

from paft import events
from paft.control import sockets
from paft.control.rendezvous import RendezvousServer
from paft.control.server import CheckpointEvents
from paft.control.wire import Entries, Fetch, Post


@pytest.fixture
def context():
    context = zmq.Context()
    yield context
    context.destroy(0)


def test_only_a_client_with_the_secret_gets_through(context, monkeypatch):
    monkeypatch.setenv("PAFT_SECRET", "right")
    router, address = sockets.listen(context, "127.0.0.1:0")
    refusals = router.get_monitor_socket(zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL)
    monkeypatch.setenv("PAFT_SECRET", "wrong")
    stranger = sockets.connect(context, address, "stranger", queue=True)
    stranger.send(b"hello")
    assert refusals.poll(60_000)
    monkeypatch.setenv("PAFT_SECRET", "right\n")  # as read from a file
    friend = sockets.connect(context, address, "friend", queue=True)
    friend.send(b"hello")
    assert router.poll(60_000)
    assert router.recv_multipart() == [b"friend", b"hello"]
    assert not router.poll(0)
    refusals.close()


def test_listening_off_loopback_needs_a_secret(context, monkeypatch):
    monkeypatch.delenv("PAFT_SECRET", raising=False)
    with pytest.raises(sockets.AddressError, match="set PAFT_SECRET"):
        sockets.listen(context, "0.0.0.0:0")


def test_the_rendezvous_answers_once_the_key_is_there_and_forgets_old_generations():
    server = RendezvousServer()
    assert server.handle(b"a", Post((1, 1), 0, "x", b"old")) == []
    assert server.handle(b"b", Fetch((1, 2), 0, "x", have=0)) == []
    assert server.handle(b"a", Post((1, 1), 0, "x", b"late")) == []
    answer = server.handle(b"a", Post((1, 2), 0, "x", b"new"))
    assert answer == [(b"b", Entries((1, 2), 0, [("x", b"new")]))]


def test_the_ranks_notices_of_a_checkpoint_make_one_event():
    merger, part = CheckpointEvents(), events.Saving("durable", 8, seconds=1.0, nbytes=10)
    assert merger.hear(part, ranks=2) == []
    assert merger.hear(part, ranks=2) == [events.Saving("durable", 8, seconds=1.0, nbytes=20)]
    damaged = events.Saving("damaged", 8)
    assert [merger.hear(damaged, ranks=2) for _ in range(3)] == [[damaged], [], []]


def test_notices_of_one_step_that_say_different_things_are_each_told_once():
    merger = CheckpointEvents()
    notices = [events.Saving("failed", 8, text) for text in ("no shared memory", "no storage")]
    assert [told for each in notices * 2 for told in merger.hear(each, ranks=2)] == notices
