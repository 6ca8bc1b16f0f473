from paft import events
from paft.control.server import CheckpointEvents, RendezvousServer
from paft.control.wire import Entries, Fetch, Post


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
