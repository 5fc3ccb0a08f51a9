"""Checks an ISA's kernels against the scalar ones, in a few hundredths of a second."""

import functools
import itertools

import numpy as np

from woqtool import _native
from woqtool.engine.matrix import COMPUTE_TYPES, Matrix
from woqtool.quant.floats import FLOAT_TYPES
from woqtool.quant.rounding import round_to_nearest
from woqtool.quant.scheme import BITS, Scheme

N, K = 53, 600  # ragged, and deeper than a slab
ROWS = (1, 7, 39)  # both paths, with whole and partial tiles
TOLERANCE = 1e-4  # of the largest output: far above the order of sums, and far below any wrong term


@functools.cache
def disagreement(isa: str) -> str | None:
    """What an ISA gets wrong, or None."""
    executor = _native.Executor(1)
    random = np.random.default_rng(0)
    source, x = random.standard_normal((N, K), np.float32), random.standard_normal((max(ROWS), K), np.float32)
    cases = zip(itertools.product(BITS, (False, True)), itertools.cycle(FLOAT_TYPES), itertools.cycle((32, 128, 96)))
    for (bits, symmetric), scale_dtype, group_size in cases:
        scheme = Scheme(bits, group_size, symmetric, scale_dtype)
        weight, own = (round_to_nearest("", source, scheme, "full", name, executor) for name in ("scalar", isa))
        if not np.array_equal(weight.dequantize(), own.dequantize()):
            return f"rounding to int{bits} {scheme.name}"
        for compute in COMPUTE_TYPES:
            expected = Matrix(weight, "scalar", compute, executor).multiply(x)
            matrix = Matrix(weight, isa, compute, executor)
            for rows in ROWS:
                if not np.abs(matrix.multiply(x[:rows]) - expected[:rows]).max() <= TOLERANCE * np.abs(expected).max():
                    return f"int{bits} {scheme.name} in {compute} compute, at M = {rows}"
    return None
