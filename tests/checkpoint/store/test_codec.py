import numpy as np
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from paft.checkpoint.errors import DamagedError
from paft.checkpoint.store.codec import Codec
from paft.checkpoint.store.format import CHUNK_BYTES, DELTA, PLANES, RAW

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
widths = st.sampled_from([1, 2, 4, 8])


def numbers(seed, count, width, spread):
    """Integers that wrap around zero, so that differences overflow in both directions."""
    rng = np.random.default_rng(seed)
    values = rng.integers(-(1 << spread), 1 << spread, count, dtype=np.int64)
    return values.astype(f"<i{width}").view(np.uint8)


def decoded(codec, data, width, size, base):
    out = base.copy() if codec == DELTA else np.empty(size, np.uint8)
    Codec().decode(codec, memoryview(bytes(data)), width, out)
    return out


@seeded
@given(widths, st.integers(1, 3000), st.integers(0, 63), st.none() | st.integers(0, 63))
def test_any_chunk_comes_back_exactly_and_never_grows(width, count, spread, base_spread):
    raw = numbers(0, count, width, spread)
    base = None if base_spread is None else numbers(1, count, width, base_spread)
    codec, data = Codec().encode(raw, width, base)
    assert len(data) <= len(raw)
    assert np.array_equal(decoded(codec, data, width, len(raw), base), raw)


@pytest.mark.parametrize("width", [1, 2, 4, 8])
@pytest.mark.parametrize("size", [CHUNK_BYTES, CHUNK_BYTES // 2 + 8])
def test_so_does_a_chunk_that_is_decoded_in_several_blocks(width, size):
    raw, base = (numbers(seed, size // width, width, 3) for seed in (0, 1))
    for expected, against in (PLANES, None), (DELTA, base):
        codec, data = Codec().encode(raw, width, against)
        assert codec == expected and np.array_equal(decoded(codec, data, width, size, base), raw)


def test_weights_shrink_and_a_small_update_shrinks_more():
    rng = np.random.default_rng(0)
    base = rng.normal(size=CHUNK_BYTES // 4).astype(np.float32)
    later = base + rng.normal(scale=1e-4, size=len(base)).astype(np.float32)
    whole = Codec().encode(later.view(np.uint8), 4)
    delta = Codec().encode(later.view(np.uint8), 4, base.view(np.uint8))
    assert whole[0] == PLANES and len(whole[1]) < 0.85 * CHUNK_BYTES
    assert delta[0] == DELTA and len(delta[1]) < 0.55 * CHUNK_BYTES
    assert Codec().encode(numbers(0, 4096, 8, 63), 8)[0] == RAW


@seeded
@given(widths, st.integers(0, 10_000), st.binary(max_size=8), st.booleans())
def test_damaged_bytes_decode_to_something_or_are_reported(width, at, garbage, cut):
    raw = numbers(0, 1000, width, 3)
    codec, data = Codec().encode(raw, width)
    data, at = bytes(data), at % len(data)
    data = data[:at] + garbage + (b"" if cut else data[at + len(garbage) :])
    try:
        assert len(decoded(codec, data, width, len(raw), None)) == len(raw)
    except DamagedError as error:
        assert "a chunk" in str(error)


def test_a_frame_cannot_choose_how_much_is_allocated():
    bomb = zstandard.compress(bytes(1 << 24))
    with pytest.raises(DamagedError, match="wrong length"):
        decoded(PLANES, len(bomb).to_bytes(4, "little") + bomb, 1, 4096, None)
