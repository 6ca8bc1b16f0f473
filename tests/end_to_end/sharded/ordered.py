"""Preloaded, it has gloo stand in for NCCL beside a sharded replica, and notes every launch.

The stand-in is NCCL at its worst: an operation that receives holds up its rank until the peer has
launched it too, so a wrong order deadlocks. Only sends go on in the background.
"""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

from paft.collectives import transfer
from paft.collectives.transport import gloo, group
from paft.compat import collectives
from paft.fleet.worker import launch_spec
from tests.collectives.members import until


def _note(*name):
    """An operation has the same name on all that take part in it."""
    with Path(f"launches-{os.getpid()}").open("a") as file:
        file.write(json.dumps(name) + "\n")


_numbers, _sending = count(), []


def _hear(collective):
    _note("replica", launch_spec(os.environ).life, next(_numbers), collective.in_backward)
    if collective.in_backward:
        for generation in {generation for generation, sent in _sending if not sent.done()}:
            Path(f"computed-{generation}-{os.environ['RANK']}").touch()


class Streamed(gloo.GlooTransport):
    generation = ""  # the newest

    def __init__(self, meet, index, size, address, _):
        super().__init__(meet, index, size, address)
        self._name = Streamed.generation = "{}.{}".format(*meet.args[0].group)
        self._stream, self._launched = ThreadPoolExecutor(1), []

    def exchange(self, peers, sends=(), receives=()):
        def run():
            gloo.GlooTransport.exchange(self, peers, [(p, t.clone()) for p, t in sends], receives)

        if sends or receives:
            _note("group", self._name, os.environ["RANK"], len(self._launched))
            self._launched.append(self._stream.submit(run))
        if sends and not receives:
            _sending.append((self._name, self._launched[-1]))
        elif self._launched:
            self._launched[-1].result()

    def release(self):
        self._stream.shutdown()
        super().release()


def _receive(*arguments, donors, midway, receive=transfer.receive):
    """A heal ends only if its donor runs a backward pass in the middle of it."""
    sign = Path(f"computed-{Streamed.generation}-{os.environ['RANK']}")
    receive(*arguments, donors=donors, midway=lambda: (midway(), until(sign.exists)))


class _Listeners(list):
    def append(self, listener):
        self.insert(0, listener)  # what paft launches for a collective comes before that


collectives._register()
collectives._listeners = _Listeners([_hear])
group.uses_nccl, group._transport, transfer.receive = bool, Streamed, _receive
