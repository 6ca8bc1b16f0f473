"""The stored records, as docs/checkpoint-format.md defines them. They must open for ever."""

import math
import re
from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
import xxhash

from ..errors import CheckpointError, DamagedError
from ..state.layout import DTYPES, Node, TensorInfo

T = TypeVar("T")

FORMAT = 1
CHUNK_BYTES = 1 << 20
MAX_MANIFEST_BYTES = 1 << 30
MAX_RANKS = 1 << 20
MAX_STEP = 10**18 - 1

IMPORTED = "imported"  # In `meta`: another tool wrote the state, and chose its names.

RAW, PLANES, DELTA = range(3)

Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_STEP)]
FileId = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{12}\Z")]
_NAME = re.compile(r"step-(\d{9,18})\.branch-(\d{1,9})-([\w-]{1,64})", re.ASCII)


class Branch(msgspec.Struct, frozen=True):
    """One run of history. A higher serial means a later branch."""

    name: str
    serial: int
    parent: str | None
    parent_step: int


class Name(NamedTuple):
    """Identifies a state. Of two, the greater is the newer."""

    serial: int
    branch: str
    step: int

    def __str__(self) -> str:
        return f"step-{self.step:09d}.branch-{self.serial}-{self.branch}"

    @classmethod
    def of(cls, branch: Branch, step: int) -> "Name":
        return cls(branch.serial, branch.name, step)

    @classmethod
    def parse(cls, text: str) -> "Name | None":
        match = _NAME.fullmatch(text)
        name = match and cls(int(match[2]), match[3], int(match[1]))
        return name if name and str(name) == text else None


class File(msgspec.Struct, frozen=True, gc=False):
    checkpoint: str
    size: Count


class Extent(msgspec.Struct, frozen=True, array_like=True, gc=False):
    file: FileId
    offset: Count
    length: Annotated[int, msgspec.Meta(ge=1, le=CHUNK_BYTES + 64)]
    codec: Annotated[int, msgspec.Meta(ge=RAW, le=DELTA)]


class Chunk(msgspec.Struct, frozen=True, array_like=True, gc=False):
    digest: str
    data: Extent
    base: Extent | None = None

    def extents(self) -> tuple[Extent, ...]:
        return (self.data,) if self.base is None else (self.data, self.base)


class Piece(msgspec.Struct, omit_defaults=True):
    """A box of a tensor. `ranks` lists those that held these very bytes, unless all did."""

    offset: tuple[Count, ...]
    shape: tuple[Count, ...]
    chunks: list[Chunk]
    ranks: list[Count] | None = None


class Stored(msgspec.Struct):
    tensor: TensorInfo
    pieces: list[Piece]

    def sizes(self, piece: Piece) -> Iterator[tuple[Chunk, int]]:
        """Each chunk of a piece, with its size when decoded."""
        nbytes = self.tensor.bytes_in(piece.shape)
        for index, chunk in enumerate(piece.chunks):
            yield chunk, min(CHUNK_BYTES, nbytes - index * CHUNK_BYTES)


class Entry(msgspec.Struct, omit_defaults=True):
    name: str
    value: Node
    ranks: list[Count] | None = None


class Manifest(msgspec.Struct):
    format: int
    step: Count
    branch: Branch
    size: Annotated[int, msgspec.Meta(ge=1, le=MAX_RANKS)]
    created: float
    meta: dict[str, Any]
    files: dict[FileId, File]
    entries: list[Entry]
    tensors: list[Stored]
    non_finite: list[str] | None = None  # The weights that are not finite. None: nobody looked.

    @property
    def name(self) -> Name:
        return Name.of(self.branch, self.step)


class _Versioned(msgspec.Struct):
    format: int


def digest(data: Any) -> str:
    hasher = xxhash.xxh3_128()
    hasher.update(data)  # In xxhash 3, only this call lets other threads run meanwhile.
    return hasher.hexdigest()


def seal(record: object) -> bytes:
    """A line with the checksum of the rest, which is JSON."""
    body = msgspec.json.encode(record)
    return digest(body).encode() + b"\n" + body


def unseal(data: bytes, kind: type[T]) -> T:
    body = memoryview(data)[33:]
    if data[:33] != digest(body).encode() + b"\n":
        raise DamagedError("its manifest does not match its checksum")
    try:
        return msgspec.json.decode(body, type=kind)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise DamagedError(f"its manifest is malformed: {error}") from None


def parse_manifest(data: bytes) -> Manifest:
    """Decode untrusted bytes. What comes back is safe to allocate from and to read by."""
    version = unseal(data, _Versioned).format
    if version != FORMAT:
        raise CheckpointError(
            f"the checkpoint has format {version} and this release reads format {FORMAT}; "
            "upgrade paft"
        )
    manifest = unseal(data, Manifest)
    for file in manifest.files.values():
        _require(Name.parse(file.checkpoint) is not None, "a file lies outside the checkpoints")
    for entry in manifest.entries:
        _check_ranks(entry.ranks, manifest)
    for stored in manifest.tensors:
        _check_tensor(stored, manifest)
    return manifest


def _check_tensor(stored: Stored, manifest: Manifest) -> None:
    info = stored.tensor
    about = f"the tensor {info.name!r}"
    _require(info.dtype in DTYPES, f"{about} has an unknown type")
    _require(_possible(info.shape), f"{about} has an impossible shape")
    axes = [dim for dim in info.split or () if dim is not None]
    _require(all(0 <= dim < len(info.shape) for dim in axes), f"{about} is split impossibly")
    for piece in stored.pieces:
        _check_ranks(piece.ranks, manifest)
        _require(_possible(piece.shape), f"{about} has an impossible piece")
        nbytes = info.bytes_in(piece.shape)
        inside = len(piece.offset) == len(piece.shape) == len(info.shape) and all(
            start + size <= limit
            for start, size, limit in zip(piece.offset, piece.shape, info.shape, strict=True)
        )
        _require(inside or not nbytes, f"{about} has a piece outside it")
        _require(len(piece.chunks) == -(-nbytes // CHUNK_BYTES), f"{about} lacks chunks")
        for chunk in piece.chunks:
            coded = (chunk.data.codec == DELTA) == (chunk.base is not None)
            _require(coded and chunk.extents()[-1].codec != DELTA, f"{about} has a bad base")
            for extent in chunk.extents():
                file = manifest.files.get(extent.file)
                within = file is not None and extent.offset + extent.length <= file.size
                _require(within, f"{about} has a chunk outside its file")


def _possible(shape: tuple[int, ...]) -> bool:
    return (
        len(shape) <= 64
        and all(size >= 0 for size in shape)
        and math.prod(size or 1 for size in shape) < 1 << 56
    )


def _check_ranks(ranks: list[int] | None, manifest: Manifest) -> None:
    _require(ranks is None or max(ranks, default=MAX_RANKS) < manifest.size, "it names bad ranks")


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise DamagedError(f"its manifest is malformed: {problem}")
