"""Healing: donors stream their live state to joiners, in checksummed pieces dealt out in turn.

It shares the group's thread and connections with the reduction, and goes first. That costs nothing,
as no bucket can be summed before the joiners have healed, and it means that no NCCL kernel is ever
left spinning for a joiner that waits behind it.

Both ends checksum a piece while the next one travels. A donor sends one checksum after its first
piece and one after its last, so the host waits for a GPU only then. In a group that runs in order,
a donor takes both beforehand, so that it can launch every send and go on to compute.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from paft.collectives import packing
from paft.collectives.digest import Checksums
from paft.collectives.transport.group import Group
from paft.collectives.transport.interface import GroupError, Transport
from paft.compat.tensors import copy_all, is_dense, local

PIECE_BYTES = {"cpu": 4 << 20, "cuda": 64 << 20}

_Piece = list[Tensor]


class Donation(NamedTuple):
    wait: Callable[[], None]  # until the joiners have it all


def donate(
    group: Group,
    header: bytes,
    tensors: Sequence[Tensor],
    *,
    donors: Sequence[int],
    joiners: Sequence[int],
) -> Donation:
    """Start sending this donor's pieces. Call it before the step's first bucket can be sent.

    The tensors must not change until the donation's `wait` has returned.
    """
    tensors, joiners = [local(tensor) for tensor in tensors], list(joiners)
    turn, count = donors.index(group.index), len(donors)

    def stream(transport: Transport) -> None:
        def send(*messages: Tensor) -> None:
            transport.exchange(joiners, [(joiner, each) for joiner in joiners for each in messages])

        own = _pieces(tensors, group.device)[turn::count]
        parts = [partial(_bytes_of, pieces, group.device) for pieces in (own[:1], own[1:])]
        # The caller waits for such a job, and reading a checksum waits for what was sent before.
        known = [_checksum(part(), lambda _: None) for part in parts] if group.in_order else []
        send(_numbers(len(header), _layout(tensors)))
        if turn == 0 and header:
            send(packing.from_bytes(header))
        for at, part in enumerate(parts):
            for data in part() if known else ():
                send(data)
            send(_numbers(known[at] if known else _checksum(part(), send)))
        if not group.in_order:
            send()

    sent = group.submit(stream)
    if group.in_order:
        return Donation(lambda: group.submit(lambda transport: transport.exchange(joiners)).wait())
    return Donation(sent.wait)


def _bytes_of(pieces: Sequence[_Piece], device: torch.device) -> Iterator[Tensor]:
    for piece in pieces:
        data = _in_place(piece, device)
        yield packing.pack(piece, device) if data is None else data


def _checksum(pieces: Iterable[Tensor], meanwhile: Callable[[Tensor], None]) -> int:
    checksums: Checksums[int] = Checksums()
    for at, data in enumerate(pieces):
        checksums.add({at: data}, background=True)
        meanwhile(data)
    return packing.checksum([value for _, value in sorted(checksums.read().items())])


def receive(
    group: Group,
    allocate: Callable[[bytes], Sequence[Tensor]],
    *,
    donors: Sequence[int],
    midway: Callable[[], None],
) -> None:
    """Fill the tensors that `allocate(header)` returns. Nothing writes to them after this ends."""
    try:
        header, layouts = group.submit(partial(_receive_header, donors)).wait()
        tensors = [local(tensor) for tensor in allocate(header)]
        if layouts != {_layout(tensors)}:
            raise ValueError(
                "this replica's state differs from its donors' in shapes or dtypes; "
                "every replica must build the same model and optimizer."
            )
        pieces = _pieces(tensors, group.device)
        fill = partial(_receive_pieces, group.device, donors)
        group.submit(partial(fill, pieces[: len(donors)])).wait()
        midway()
        group.submit(partial(fill, pieces[len(donors) :]))
        group.submit(lambda transport: transport.exchange(donors)).wait()
    except BaseException as error:
        if not group.abandon():  # a joiner has nothing to lose by starting again
            raise RuntimeError("a failed heal may still be writing to the state") from error
        raise


def _receive_header(donors: Sequence[int], transport: Transport) -> tuple[bytes, set[int]]:
    openings = [(donor, _numbers(0, 0)) for donor in donors]
    transport.exchange(donors, receives=openings)
    header = packing.empty(int(openings[0][1][0]))
    if len(header):
        transport.exchange(donors[:1], receives=[(donors[0], header)])
    return header.numpy().tobytes(), {int(opening[1]) for _, opening in openings}


def _receive_pieces(
    device: torch.device, donors: Sequence[int], pieces: Sequence[_Piece], transport: Transport
) -> None:
    """The donors take turns, so that piece `at` comes from `donors[at % len(donors)]`."""
    checksums: Checksums[int] = Checksums()
    for start in range(0, len(pieces), len(donors)):
        incoming, packed = {}, []
        for at, piece in enumerate(pieces[start : start + len(donors)], start):
            data = _in_place(piece, device)
            if data is None:
                data = packing.empty(packing.packed_size(piece), device)
                packed.append((piece, data))
            incoming[at] = data
        receives = list(zip(donors, incoming.values(), strict=False))
        transport.exchange(donors[: len(receives)], receives=receives)
        checksums.add(incoming, background=True)
        for piece, data in packed:
            copy_all(piece, packing.unpack(data, piece))
    theirs = [(donor, _numbers(0)) for donor in donors]
    transport.exchange(donors, receives=theirs)
    found = checksums.read()
    for turn, (donor, expected) in enumerate(theirs):
        own = [found[at] for at in range(turn, len(pieces), len(donors))]
        if packing.checksum(own) != int(expected):
            raise GroupError(f"a piece of state from member {donor} failed its checksum")


def _pieces(tensors: Sequence[Tensor], device: torch.device) -> list[_Piece]:
    """Large blocks travel alone, so that they need no copy, and small ones together."""
    limit = PIECE_BYTES[device.type]
    pieces: list[_Piece] = []
    small: _Piece = []
    room = 0
    for tensor in tensors:
        for block in packing.blocks(tensor, limit):
            if block.nbytes >= limit // 8:
                pieces.append([block])
                continue
            if block.nbytes > room:
                small, room = [], limit
                pieces.append(small)
            small.append(block)
            room -= block.nbytes
    return pieces


def _in_place(piece: _Piece, device: torch.device) -> Tensor | None:
    """The piece's own memory, if that is just what packing it would give."""
    block = piece[0]
    fits = len(piece) == 1 and block.device == device and is_dense(block)
    return packing.as_bytes(block) if fits else None


def _layout(tensors: Sequence[Tensor]) -> int:
    return packing.checksum([(tensor.dtype, tuple(tensor.shape)) for tensor in tensors])


def _numbers(*values: int) -> Tensor:
    return torch.tensor(values, dtype=torch.int64, device="cpu")
