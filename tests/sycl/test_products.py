import itertools
from dataclasses import replace

import numpy as np
import pytest

from tests import oracles
from woqtool.base.errors import MachineError
from woqtool.quant.floats import from_float32, to_float32
from woqtool.quant.scheme import BITS, Scheme
from woqtool.quant.weight import from_codes
from woqtool.runtime import device_matrix, sycl
from woqtool.runtime.device_matrix import DeviceMatrix
from woqtool.runtime.matrix import rounded_activations

SHAPES = [(1, 1, 32), (33, 100, 64), (70, 1000, 96), (129, 257, 257), (64, 128, 32)]  # n, k, group size
ROWS = (1, 5, 7, 150)


def random_weight(random, n, k, scheme):
    """And its values in float64. Scales have both signs, and codes and zero points reach both ends."""
    groups, top = (n, scheme.groups(k)), 2**scheme.bits
    codes = random.integers(top, size=(n, k), dtype=np.uint8)
    zeros = (
        np.full(groups, top // 2, np.uint8) if scheme.symmetric else random.integers(top, size=groups, dtype=np.uint8)
    )
    scales = (0.01 * random.standard_normal(groups)).astype(oracles.TYPES[scheme.scale_dtype])
    return from_codes(scheme, codes, scales.astype(np.float32), zeros), oracles.values(
        codes, scales, zeros, scheme.group_size
    )


def assert_product(actual, x, values):
    tolerance = 1e-5 * np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(values, axis=1))
    assert (np.abs(actual - x.astype(np.float64) @ values.T) <= tolerance).all()


@pytest.mark.parametrize("bits", BITS)
def test_gemv_gemm_and_lookup_match_float64(device, sub_group, bits):
    random = np.random.default_rng(bits)
    for symmetric, scale_dtype, (n, k, group_size) in itertools.product((False, True), oracles.TYPES, SHAPES):
        weight, values = random_weight(random, n, k, Scheme(bits, group_size, symmetric, scale_dtype))
        matrix = DeviceMatrix(weight, sycl.open_device(device), "fp32")
        for rows in ROWS:
            x = random.standard_normal((rows, k), np.float32)
            assert_product(matrix.multiply(x), x, values)
        indices = random.integers(n, size=9)
        np.testing.assert_array_equal(matrix.rows(indices), values[indices].astype(np.float32))


@pytest.mark.parametrize("dtype", oracles.TYPES)
def test_float_weights_with_a_bias(device, sub_group, dtype):
    random, opened = np.random.default_rng(0), sycl.open_device(device)
    values, bias = from_float32(random.standard_normal((45, 77), np.float32), dtype), np.arange(45, dtype=np.float32)
    linear = sycl.library().Linear(opened.handle, device_matrix.upload_dense(opened, values, bias), "fp32")
    for rows in ROWS:
        x, out = random.standard_normal((rows, 77), np.float32), np.empty((rows, 45), np.float32)
        opened.scratch.multiply(linear, x, out)
        assert_product(out - bias, x, to_float32(values).astype(np.float64))


@pytest.mark.parametrize("compute", ["int8", "bf16"])
def test_activations_are_rounded_as_on_the_cpu(device, compute):
    random = np.random.default_rng(0)
    weight, values = random_weight(random, 40, 100, Scheme(4, 32, False, "bf16"))
    x = random.standard_normal((9, 100), np.float32)
    actual = DeviceMatrix(weight, sycl.open_device(device), compute).multiply(x)
    assert_product(actual, rounded_activations(x, compute, 4), values)


def test_a_weight_is_split_to_respect_the_largest_allocation(device):
    random, small = np.random.default_rng(0), replace(sycl.open_device(device), largest_allocation=5000)
    weight, values = random_weight(random, 200, 128, Scheme(4, 32, False, "bf16"))
    before = small.handle.counts().allocations
    matrix, x = DeviceMatrix(weight, small, "fp32"), random.standard_normal((8, 128), np.float32)
    assert small.handle.counts().allocations - before == 3 * 4  # 64 rows at a time
    assert_product(matrix.multiply(x), x, values)
    np.testing.assert_array_equal(matrix.rows(np.arange(200)), values.astype(np.float32))


def test_an_asynchronous_error_reaches_python_and_the_device_goes_on(device):
    random, opened = np.random.default_rng(0), sycl.open_device(device)
    weight, values = random_weight(random, 32, 32, Scheme(4, 32, True, "fp32"))
    matrix, x = DeviceMatrix(weight, opened, "fp32"), random.standard_normal((1, 32), np.float32)
    opened.handle.queue_failure()
    with pytest.raises(MachineError, match="on purpose"):
        matrix.multiply(x)
    assert_product(matrix.multiply(x), x, values)
    with pytest.raises(ValueError):
        matrix.rows(np.array([32]))
