"""Lossless coding of one chunk.

Sign and exponent bytes repeat and low mantissa bytes do not, so each byte position (a plane) is
entropy-coded on its own. A delta first subtracts the base, taking the numbers as integers.
"""

import struct
import threading
from typing import TypeAlias

import numpy as np
import numpy.typing as npt
import zstandard

from ..errors import DamagedError
from .format import CHUNK_BYTES, DELTA, PLANES, RAW

Bytes: TypeAlias = npt.NDArray[np.uint8]

SMALLEST_CODED = 256
_BLOCK_BYTES = 256 << 10  # The passes over so much stay in the processor's own cache.
WORTH_DECODING = 0.9  # A plane that shrinks less is stored as it is: restores are bound by zstd.

# These turn off the search for matches, which finds none in numbers, and leave Huffman coding.
_ENTROPY_ONLY = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, hash_log=6, min_match=7, window_log=17, target_length=0
)


class Codec(threading.local):
    """Each thread that uses it gets zstandard contexts and scratch memory of its own."""

    def __init__(self) -> None:
        self._compressor = zstandard.ZstdCompressor(compression_params=_ENTROPY_ONLY)
        self._decompressor = zstandard.ZstdDecompressor()
        self._words = np.empty(CHUNK_BYTES, np.uint8)
        self._spare = np.empty(CHUNK_BYTES, np.uint8)

    def encode(self, raw: Bytes, width: int, base: Bytes | None = None) -> tuple[int, memoryview]:
        """Code `raw`, made of numbers `width` bytes wide. Gives the codec that it chose."""
        size = len(raw)
        if size < SMALLEST_CODED:
            return RAW, raw.data
        source = raw if base is None else self._subtract(raw, base, width)
        count = size // width
        planes: list[bytes | memoryview] = []
        for index, plane in enumerate(self._spare[:size].reshape(width, count)):
            # A narrowing cast from a view that starts at this byte is twice as fast as a stride.
            shifted = source[index : index + size - width].view(f"<u{width}")
            np.copyto(plane[:-1], shifted, casting="unsafe")
            plane[-1] = source[size - width + index]
            packed = self._compressor.compress(plane.data)
            planes.append(packed if len(packed) < count * WORTH_DECODING else plane.data)
        coded = b"".join([struct.pack(f"<{width}I", *map(len, planes)), *planes])
        if len(coded) >= size:
            return RAW, raw.data
        return PLANES if base is None else DELTA, memoryview(coded)

    def decode(self, codec: int, data: memoryview, width: int, out: Bytes) -> None:
        """Decode into `out`, which must hold the base if the codec is `DELTA`."""
        size = len(out)
        if codec == RAW:
            if len(data) != size:
                raise DamagedError("a chunk has the wrong length")
            out[:] = np.frombuffer(data, np.uint8)
            return
        planes, step = self._planes(data, width, size // width), _BLOCK_BYTES // width
        for start in range(0, size // width, step):
            block = out[start * width :][:_BLOCK_BYTES]
            words = block if codec == PLANES else self._words[: len(block)]
            self._merge([plane[start : start + step] for plane in planes], words)
            if codec == DELTA:
                self._add(words, block, width)

    def _merge(self, planes: list[Bytes], words: Bytes) -> None:
        """Widening a plane and merging it at its byte offset is faster than a stride."""
        for index, plane in enumerate(planes):
            widened = self._spare[: len(words)] if index else words
            np.copyto(widened.view(f"<u{len(planes)}"), plane)
            if index:
                np.bitwise_or(words[index:], widened[:-index], out=words[index:])

    def _planes(self, data: memoryview, width: int, count: int) -> list[Bytes]:
        planes = []
        start = 4 * width
        try:
            for length in struct.unpack_from(f"<{width}I", data):
                plane: bytes | memoryview = data[start : start + length]
                start += length
                # The frame states its own size, which must not decide how much is allocated.
                if length != count and zstandard.frame_content_size(plane) == count:
                    plane = self._decompressor.decompress(plane)
                if len(plane) != count:
                    raise DamagedError("a chunk has the wrong length")
                planes.append(np.frombuffer(plane, np.uint8))
        except (struct.error, zstandard.ZstdError) as error:
            raise DamagedError(f"a chunk cannot be decoded: {error}") from None
        return planes

    def _subtract(self, raw: Bytes, base: Bytes, width: int) -> Bytes:
        """Zigzag the differences, so that small ones of either sign have zero high bytes."""
        kind = f"<i{width}"
        words, signs = self._words[: len(raw)].view(kind), self._spare[: len(raw)].view(kind)
        np.subtract(raw.view(kind), base.view(kind), out=words)
        np.right_shift(words, 8 * width - 1, out=signs)
        np.add(words, words, out=words)
        np.bitwise_xor(words, signs, out=words)
        return self._words[: len(raw)]

    def _add(self, zigzag: Bytes, base: Bytes, width: int) -> None:
        kind = f"<u{width}"
        words, signs = zigzag.view(kind), self._spare[: len(base)].view(kind)
        np.bitwise_and(words, 1, out=signs)
        np.negative(signs, out=signs)
        np.right_shift(words, 1, out=words)
        np.bitwise_xor(words, signs, out=words)
        np.add(base.view(kind), words, out=base.view(kind))
