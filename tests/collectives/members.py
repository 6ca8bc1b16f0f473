"""Runs a function as the members of a group, each in a real process, that meet through files."""

import gc
import multiprocessing
import os
import tempfile
import threading
import time
import traceback
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path

import torch

from paft.collectives.transport.group import Group, GroupError

PATIENCE = 120


class FileRendezvous:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(exist_ok=True)
        self.over = threading.Event()

    def put(self, key, value):
        draft = self.folder / f".{os.getpid()}.{threading.get_ident()}"
        draft.write_bytes(value)
        draft.rename(self.folder / key.replace("/", "-"))

    def get(self, key):
        path = self.folder / key.replace("/", "-")
        while not path.exists():
            if self.over.wait(0.001):
                raise GroupError("the generation is over")
        return path.read_bytes()


@dataclass
class Member:
    index: int
    size: int
    folder: Path

    def store(self, name):
        return FileRendezvous(self.folder / str(name))

    def group(self, generation=0, members=None, *, device="cpu", store=None):
        members = list(range(self.size) if members is None else members)
        return Group(
            store or self.store(generation),
            members.index(self.index),
            len(members),
            device=torch.device(device),
            address="127.0.0.1",
        )

    def tell(self, key, value=b""):
        self.store("signals").put(key, value)

    def hear(self, key):
        return self.store("signals").get(key)

    def barrier(self, name, members=None):
        self.tell(f"{name}.{self.index}")
        for member in range(self.size) if members is None else members:
            self.hear(f"{name}.{member}")


def until(condition):
    deadline = time.monotonic() + PATIENCE / 2
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.002)


def run(size, body, *, victims=(), start="fork"):
    """Return `body(member)` of each member. Victims give None and are killed at the end."""
    context = multiprocessing.get_context(start)
    if start == "forkserver":
        context.set_forkserver_preload(["torch._dynamo", "paft.collectives.reduce.reduction"])
    with tempfile.TemporaryDirectory() as folder:
        processes, pipes = [], {}
        try:
            for index in range(size):
                reader, writer = context.Pipe(duplex=False)
                member = Member(index, size, Path(folder))
                processes.append(context.Process(target=_serve, args=(body, member, writer)))
                processes[-1].start()
                writer.close()
                pipes[reader] = index
            return _collect(pipes, size, victims)
        finally:
            for process in processes:
                process.kill()
                process.join()


def _collect(pipes, size, victims):
    results = [None] * size
    while set(pipes.values()) - set(victims):
        ready = wait(list(pipes), PATIENCE)
        assert ready, f"members {sorted(pipes.values())} hang"
        for pipe in ready:
            index = pipes.pop(pipe)
            try:
                failure, results[index] = pipe.recv()
            except EOFError:
                assert index in victims, f"member {index} died"
            else:
                assert failure is None, f"member {index} failed:\n{failure}"
    return results


def _serve(body, member, pipe):
    gc.freeze()  # a collection would close what earlier tests dropped, and spoil a count
    torch.set_num_threads(1)
    try:
        pipe.send((None, body(member)))
    except BaseException:
        pipe.send((traceback.format_exc(), None))
    threading.Event().wait(PATIENCE)  # its peers may still need its connections


def bits(tensor):
    if tensor is None:
        return None
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    flat.view(tensor.shape).copy_(tensor.detach())
    return flat.view(torch.uint8).numpy().tobytes() if len(flat) else b""
