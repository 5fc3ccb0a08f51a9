import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import oracles
from woqtool import _native
from woqtool.base.errors import InputError
from woqtool.quant import packing
from woqtool.quant.floats import FLOAT_TYPES, to_float32
from woqtool.quant.scheme import BITS, Scheme, resolve_group_size
from woqtool.runtime.hardware import usable_isas

GRIDS = ("asym", "full", "restricted")


def rounded(weights, bits=4, group_size=32, grid="asym", scale_dtype="bf16", isa=None, threads=1):
    scheme = Scheme(bits, group_size, grid != "asym", scale_dtype, grid)
    return scheme.round("the.layer", weights, isa or usable_isas()[-1], _native.ThreadTeam(threads))


@pytest.mark.parametrize(
    ("bits", "count", "words"),
    [
        (2, 16, "e4e4e4e4"),
        (3, 32, "88fac688 c688fac6 fac688fa"),
        (4, 16, "76543210 fedcba98"),
        (8, 8, "03020100 07060504"),
    ],
)
def test_the_published_bit_patterns(bits, count, words):
    codes = (np.arange(count, dtype=np.uint8) & 2**bits - 1)[None]
    assert " ".join(f"{word:08x}" for word in packing.pack(codes, bits).view(np.uint32)[0]) == words


@given(st.sampled_from(BITS), st.integers(1, 5), st.integers(1, 130), st.integers(0, 99))
def test_packing_is_one_bit_stream_and_inverts(bits, rows, count, seed):
    codes = np.random.default_rng(seed).integers(0, 2**bits, (rows, count), np.uint8)
    packed = packing.pack(codes, bits)
    np.testing.assert_array_equal(packed, oracles.pack(codes, bits))
    np.testing.assert_array_equal(packing.unpack(packed, bits, count), codes)


@pytest.mark.parametrize(("bits", "grid", "scale_dtype"), list(itertools.product(BITS, GRIDS, FLOAT_TYPES)))
def test_native_bytes_are_numpys_on_every_isa_and_thread_count(bits, grid, scale_dtype):
    random = np.random.default_rng(bits)
    shapes = [(1, 1, 32), (33, 97, 32), (50, 576, 128), (7, 100, 100), (40, 64, 256)]
    for (n, k, group_size), weight_dtype in itertools.product(shapes, FLOAT_TYPES):
        weights = random.normal(size=(n, k)) * 10 ** random.uniform(-3, 1, (n, 1))
        weights[1::3] = np.round(random.normal(size=weights[1::3].shape) * 4) / 4  # ties, in codes and extremes
        weights = weights.astype(oracles.TYPES[weight_dtype])
        codes, scales, zeros = oracles.round_to_nearest(weights, bits, group_size, grid, scale_dtype)
        usable = scales.astype(np.float32).all(axis=1)  # the oracle has no rule for a scale of zero
        for isa, threads in itertools.product(usable_isas(), (1, 3)):
            ours = rounded(weights.view(FLOAT_TYPES[weight_dtype]), bits, group_size, grid, scale_dtype, isa, threads)
            assert ours.packed[usable].tobytes() == oracles.pack(codes, bits)[usable].tobytes()
            assert ours.scales[usable].tobytes() == scales[usable].tobytes()
            np.testing.assert_array_equal(ours.zero_points()[usable], zeros[usable])


@pytest.mark.parametrize(("bits", "grid", "scale_dtype"), list(itertools.product(BITS, GRIDS, FLOAT_TYPES)))
def test_degenerate_groups_have_finite_scales_and_right_values(bits, grid, scale_dtype):
    ramp = np.linspace(0.5, 1, 32)
    weights = np.array(
        [0 * ramp, 0 * ramp + 0.75, 0 * ramp - 0.75, ramp, -ramp, 1e-12 * ramp, -1e-44 * ramp], np.float32
    )
    weight = rounded(weights, bits, 32, grid, scale_dtype)
    scales = to_float32(weight.scales)
    assert np.isfinite(scales).all() and scales.all()
    values = weight.dequantize()
    assert not values[0].any()
    np.testing.assert_allclose(values[1:3], weights[1:3], rtol=2**-8)
    assert (np.abs(values - weights) <= np.abs(scales) / 2 + np.abs(weights) * 2**-8).all()
    if grid == "asym" and (bits, scale_dtype) != (8, "bf16"):  # where the scale is coarser than the codes
        assert weight.zeros[3:5, 0].tolist() == [0, 2**bits - 1]


@pytest.mark.parametrize("isa", usable_isas())
@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_a_weight_that_is_not_finite_is_named(isa, bad, dtype):
    weights = np.ones((40, 70), oracles.TYPES[dtype])
    weights[39, 69] = bad
    with pytest.raises(InputError, match=r"the\.layer holds NaN or infinity"):
        rounded(weights.view(FLOAT_TYPES[dtype]), isa=isa)


def test_a_scale_too_large_for_fp16_is_named():
    weights = np.full((1, 32), 1e7, np.float32)
    with pytest.raises(InputError, match=r"the\.layer .* fp16.*--scale-dtype bf16"):
        rounded(weights, scale_dtype="fp16")
    np.testing.assert_allclose(rounded(weights).dequantize(), weights, rtol=2**-8)


@pytest.mark.parametrize(
    ("requested", "k", "size"),
    [
        ("auto", 768, 128),
        ("auto", 576, 64),
        ("auto", 96, 32),
        ("auto", 100, 32),
        (128, 576, 128),
        ("channel", 100, 100),
    ],
)
def test_group_sizes(requested, k, size):
    assert resolve_group_size(requested, k) == size
