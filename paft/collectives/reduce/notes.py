"""The one small exchange that closes a reduction: notes, flags and extras travel together."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from paft.collectives import packing
from paft.collectives.transport.group import Group
from paft.collectives.transport.interface import GroupError, Message, Transport

INLINE_BYTES = 1024  # the rest of a longer note costs one more exchange


@dataclass(frozen=True)
class Gathered:
    notes: list[bytes]
    flags: NDArray[np.int32]  # for each, the greatest value that any member gave
    extras: Tensor  # packed


def gather(
    group: Group,
    note: bytes,
    flags: Sequence[int],
    extras: Tensor,
    extras_from: int,
    transport: Transport,
) -> Gathered:
    """`extras` is packed on member `extras_from`, and only gives the size on the others."""
    me, peers = group.index, group.peers
    head = np.array([len(note), *flags], dtype=np.int32).tobytes()
    table = np.empty((group.size, len(head) + INLINE_BYTES), dtype=np.uint8)
    table[me] = np.frombuffer(head + note[:INLINE_BYTES].ljust(INLINE_BYTES, b"\0"), np.uint8)
    rows = torch.from_numpy(table).unbind()
    sends: list[Message] = [(peer, rows[me]) for peer in peers]
    receives: list[Message] = [(peer, rows[peer]) for peer in peers]
    if len(extras) and me == extras_from:
        # A copy, as it may still be on its way when the caller is handed `extras`.
        sent = extras.clone()
        sends += [(peer, sent) for peer in peers]
    elif len(extras):
        # Allocated here, on the group's stream, so that an aborted kernel cannot write to memory
        # which the caller's stream has already reused.
        extras = torch.empty_like(extras)
        receives.append((extras_from, extras))
    transport.exchange(peers, sends, receives)

    heads = table[:, : len(head)].view(np.int32)
    lengths: list[int] = heads[:, 0].tolist()
    notes = [row[len(head) :][:size].tobytes() for row, size in zip(table, lengths, strict=True)]
    notes[me] = note
    if max(lengths) > INLINE_BYTES:
        rest = packing.from_bytes(note[INLINE_BYTES:])
        rests = [
            (peer, packing.empty(lengths[peer] - INLINE_BYTES))
            for peer in peers
            if lengths[peer] > INLINE_BYTES
        ]
        transport.exchange(peers, [(peer, rest) for peer in peers if len(rest)], rests)
        for peer, received in rests:
            notes[peer] += received.numpy().tobytes()
    return Gathered(notes, heads[:, 1:].max(axis=0), extras)


def exchange(group: Group, note: bytes) -> list[bytes]:
    """Every member's note, apart from any reduction. All members call it."""
    if group.size == 1:
        return [note]
    return group.submit(partial(gather, group, note, (), packing.empty(0), 0)).wait().notes


def compare_layouts(group: Group, layout: int, transport: Transport) -> None:
    heard = gather(group, b"%d" % layout, (), packing.empty(0), 0, transport).notes
    if others := [peer for peer in group.peers if int(heard[peer]) != layout]:
        raise GroupError(
            f"the trainable parameters of member {others[0]} differ from member {group.index}'s in "
            "shape, dtype or memory format; every replica must build the same model."
        )
