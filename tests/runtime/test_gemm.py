import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import oracles
from woqtool import _native
from woqtool.quant.floats import FLOAT_TYPES
from woqtool.quant.scheme import BITS, Scheme
from woqtool.quant.weight import QuantizedWeight
from woqtool.runtime import options as runtime
from woqtool.runtime.hardware import usable_isas
from woqtool.runtime.matrix import Matrix

COMPUTES = [compute for compute in runtime.COMPUTES if compute != "auto"]
PATHS = list(itertools.product(usable_isas(), COMPUTES))
ONE, THREE = _native.ThreadTeam(1), _native.ThreadTeam(3)
# m, n, k, group: tiny, GEMV, 2^n +- 1, deep, narrow, tall, per-channel, a long group that no span divides
SHAPES = [
    (1, 1, 1, 32),
    (1, 130, 576, 128),
    (3, 17, 33, 32),
    (8, 47, 127, 64),
    (19, 49, 2100, 96),
    (33, 3, 65, 32),
    (150, 100, 160, 128),
    (5, 16, 1030, 1030),
    (14, 31, 800, 352),
    (97, 33, 1100, 32),
    (100, 17, 700, 96),
    (130, 17, 600, 600),
]


INT8_LIMITS = {2: 126, 3: 124, 4: 120, 8: 127}


class Product:
    def __init__(self, m, n, k, group_size, bits=4, symmetric=False, scale_dtype="bf16", seed=0):
        random = np.random.default_rng(seed)
        groups = -(-k // group_size)
        codes = random.integers(0, 2**bits, (n, k), np.uint8)
        zeros = np.full((n, groups), 2 ** (bits - 1), np.uint8)
        if not symmetric:
            zeros = random.choice([0, 2**bits - 1, *range(2**bits)], (n, groups)).astype(np.uint8)
        scales = random.normal(size=(n, groups)).astype(oracles.TYPES[scale_dtype])
        scheme = Scheme(bits, group_size, symmetric, scale_dtype)
        stored = scales.view(FLOAT_TYPES[scale_dtype])
        self.weight = QuantizedWeight(scheme, k, oracles.pack(codes, bits), stored, None if symmetric else zeros)
        self.matrix = Matrix(self.weight, "scalar", "fp32", THREE)
        self.values = oracles.values(codes, scales, zeros, group_size)
        self.reach = oracles.values(codes, np.abs(scales), -zeros.astype(int), group_size)  # (code + zero) * |scale|
        self.x = (random.normal(size=(m, k)) * 10 ** random.uniform(-2, 2, (m, 1))).astype(np.float32)
        self.bias = random.normal(size=n).astype(np.float32)

    def run(self, isa, compute, team=THREE, rows=slice(None)):
        return Matrix(self.weight, isa, compute, team).multiply(self.x[rows], self.bias)

    def check(self, isa, compute):
        """The oracle rounds activations as the compute type is documented to, so all that is left is the error of
        fp32 sums: at most one rounding of the largest possible partial sum for each term."""
        x = rounded_activations(self.x, compute, self.weight.grid.bits)
        tolerance = (x.shape[1] + 8) * 2.0**-24 * (np.abs(x) @ self.reach.T + np.abs(self.bias))
        assert (np.abs(self.run(isa, compute) - (x @ self.values.T + self.bias)) <= tolerance).all()


def rounded_activations(x, compute, bits):
    if compute != "int8":
        return x.astype(oracles.TYPES[compute]).astype(np.float64)
    blocks = np.pad(x, ((0, 0), (0, -x.shape[1] % 32))).reshape(len(x), -1, 32)
    largest = np.abs(blocks).max(axis=2, keepdims=True)
    codes = np.rint(blocks * (np.float32(INT8_LIMITS[bits]) / largest))
    return (codes * largest.astype(np.float64) / INT8_LIMITS[bits]).reshape(len(x), -1)[:, : x.shape[1]]


@pytest.mark.parametrize(
    ("bits", "symmetric", "scale_dtype"), list(itertools.product(BITS, (False, True), FLOAT_TYPES))
)
def test_every_path_matches_float64(bits, symmetric, scale_dtype):
    for shape in SHAPES:
        product = Product(*shape, bits, symmetric, scale_dtype)
        for isa, compute in PATHS:
            product.check(isa, compute)


@given(
    st.integers(1, 40),
    st.integers(1, 120),
    st.integers(1, 700),
    st.integers(1, 12),
    st.sampled_from(BITS),
    st.booleans(),
)
def test_any_shape_matches_float64(m, n, k, group_steps, bits, symmetric):
    product = Product(m, n, k, 32 * group_steps, bits, symmetric, seed=m)
    for isa, compute in PATHS:
        product.check(isa, compute)


@pytest.mark.parametrize("bits", BITS)
def test_two_terms_of_int8_keep_what_an_outlier_would_swamp(bits):
    for shape in SHAPES[1:]:
        product = Product(*shape, bits)
        product.x[:, 5] *= 100
        exact = product.x.astype(np.float64) @ product.values.T + product.bias
        two = product.run("scalar", "int8x2")
        assert np.linalg.norm(two - exact) < np.linalg.norm(product.run("scalar", "int8") - exact) / 30
        for isa in usable_isas():
            np.testing.assert_array_equal(product.run(isa, "int8x2"), two)
            np.testing.assert_array_equal(product.run(isa, "int8x2", ONE, slice(1)), two[:1])


@pytest.mark.parametrize(("isa", "compute"), PATHS)
@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize("m", [2, 20])
def test_extreme_codes_give_exact_integers(isa, compute, bits, m):
    top = 2**bits - 1
    codes = np.repeat(np.array([[top], [0]], np.uint8), 256, axis=1)
    zeros = np.array([[0], [top]], np.uint8)
    weight = QuantizedWeight(
        Scheme(bits, 256, False, "fp32"), 256, oracles.pack(codes, bits), np.ones((2, 1), "f"), zeros
    )
    x = np.tile(np.array([[INT8_LIMITS[bits]], [-INT8_LIMITS[bits]]], np.float32), (m // 2, 256))
    out = Matrix(weight, isa, compute, ONE).multiply(x)
    np.testing.assert_array_equal(out, x[:, :1] * 256 * np.array([top, -top]))


@pytest.mark.parametrize(("isa", "compute"), PATHS)
def test_a_row_depends_on_neither_threads_nor_batch(isa, compute):
    product = Product(1100, 100, 200, 64)
    expected = product.run(isa, compute, ONE)
    for team in (THREE, _native.ThreadTeam(7), _native.ThreadTeam(2, borrow_openmp=True)):
        np.testing.assert_array_equal(product.run(isa, compute, team), expected)
    for rows in (slice(0, 1), slice(1090, 1096), slice(100, 120)):
        np.testing.assert_array_equal(product.run(isa, compute, rows=rows), expected[rows])


@pytest.mark.parametrize(("isa", "compute"), PATHS)
def test_nan_stays_in_its_row_and_zero_rows_give_the_bias(isa, compute):
    product = Product(4, 20, 70, 32)
    product.x[0, 69], product.x[1, 3], product.x[2] = np.nan, np.inf, 0
    out = product.run(isa, compute)
    assert not np.isfinite(out[:2]).any()
    np.testing.assert_array_equal(out[2], product.bias)
    assert np.isfinite(out[3]).all()


@pytest.mark.parametrize("bits", BITS)
def test_weights_stay_packed_and_rows_read_back_exactly(bits):
    product = Product(1, 64, 1000, 128, bits)
    assert product.matrix.packed.nbytes <= 64 * 1024 * (bits + 24 / 128) / 8
    rows = np.array([63, 0, 17, 17])
    np.testing.assert_array_equal(product.matrix.rows(rows), product.values[rows])
    np.testing.assert_array_equal(product.weight.dequantize(), product.values)
    with pytest.raises(IndexError, match="no row 64"):
        product.matrix.rows(np.array([0, 1, 64, 2]))


def test_wrong_shapes_types_and_strides_are_refused():
    product = Product(4, 20, 64, 32)
    for x, error in [
        (product.x[:, :32].copy(), ValueError),
        (product.x.astype("d"), TypeError),
        (product.x[::2], TypeError),
    ]:
        with pytest.raises(error):
            product.matrix.multiply(x)
    with pytest.raises(ValueError, match="bias"):
        product.matrix.multiply(product.x, product.bias[:5])
    with pytest.raises(ValueError, match="packed"):
        Matrix(replace(product.weight, k=128), "scalar", "fp32", ONE)
    assert product.matrix.multiply(product.x[:0]).shape == (0, 20)


def test_several_python_threads_may_call_at_once():
    product = Product(20, 200, 256, 64)
    expected = product.run(usable_isas()[-1], "int8", ONE)
    with ThreadPoolExecutor(4) as callers:
        for out in callers.map(lambda _: product.run(usable_isas()[-1], "int8"), range(100)):
            np.testing.assert_array_equal(out, expected)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_under_torch_its_own_openmp_is_borrowed():
    assert _native.openmp_available()
    assert "omp" not in subprocess.run(["ldd", _native.__file__], capture_output=True, text=True, check=True).stdout
