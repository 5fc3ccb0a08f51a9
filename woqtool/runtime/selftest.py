"""Checks an ISA's or a device's kernels against the scalar ones. An ISA takes about a fifth of a second."""

import functools
import itertools

import numpy as np
from numpy.typing import NDArray

from woqtool import _native
from woqtool.base.errors import MachineError
from woqtool.quant.floats import FLOAT_TYPES
from woqtool.quant.scheme import BITS, Scheme
from woqtool.runtime import sycl
from woqtool.runtime.device_matrix import DeviceMatrix
from woqtool.runtime.matrix import COMPUTE_TYPES, TWO_TERMS, Matrix
from woqtool.runtime.records import record

N, K = 53, 600  # Neither fills whole tiles, and K spans more than one of the kernels' cache blocks (slabs).
ROWS = (1, 7, 39, 99)  # These values of m reach every kernel path, with whole and partial tiles.
TOLERANCE = 1e-4  # relative to the largest output: far above the noise of summation order, far below a wrong term
CACHE_TOLERANCE = 5e-3  # looser, since the last bit of an fp32 value can change how the KV cache rounds it to fp16
CACHES = {"fp32": "fp32", "fp16": "fp16", "bf16": "int8"}  # the KV cache's type to test with each type of weights
# One GGUF type for each tile body, with the bytes of 256 weights.
GGUF_BYTES = {"Q2_K": 84, "Q3_K": 110, "Q4_K": 144, "Q5_K": 176, "Q5_0": 176, "Q6_K": 210, "IQ4_XS": 136, "IQ2_S": 82}
IQ2_MAGNITUDES = (8, 25, 43)


@functools.cache
def disagreement(isa: str) -> str | None:
    """Describes the first case in which an ISA disagrees with the scalar kernels, or returns None."""
    team = _native.ThreadTeam(1)
    random = np.random.default_rng(0)
    source, x = random.standard_normal((N, K), np.float32), random.standard_normal((max(ROWS), K), np.float32)
    cases = zip(itertools.product(BITS, (False, True)), itertools.cycle(FLOAT_TYPES), itertools.cycle((32, 128, 96)))
    for (bits, symmetric), scale_dtype, group_size in cases:
        scheme = Scheme(bits, group_size, symmetric, scale_dtype)
        weight, own = (scheme.round("", source, name, team) for name in ("scalar", isa))
        if not np.array_equal(weight.dequantize(), own.dequantize()):
            return f"rounding to int{bits} {scheme.name}"
        for compute in (*COMPUTE_TYPES, TWO_TERMS):
            expected = Matrix(weight, "scalar", compute, team).multiply(x)
            matrix = Matrix(weight, isa, compute, team)
            for rows in ROWS:
                if not np.abs(matrix.multiply(x[:rows]) - expected[:rows]).max() <= TOLERANCE * np.abs(expected).max():
                    return f"int{bits} {scheme.name} in {compute} compute, at M = {rows}"
    if case := _gguf_disagreement(isa):
        return case
    if _native.has_product(isa):
        out, expected = np.empty((len(x), N), np.float32), x @ source.T
        left, right = (_native.Operand(side, isa, team) for side in (x, np.asfortranarray(source)))
        left.multiply(right, out, False, False, team)
        if not np.abs(out - expected).max() <= CACHE_TOLERANCE * np.abs(expected).max():
            return "calibration's 16-bit product"
    for dtype, activation in zip(itertools.cycle(FLOAT_TYPES), _native.Activation):
        expected, actual = (_decoded(name, dtype, activation) for name in ("scalar", isa))
        if not np.abs(actual - expected).max() <= CACHE_TOLERANCE * np.abs(expected).max():
            return f"a decoder layer with {dtype} weights and {activation.name}"
    return None


def device_disagreement(name: str) -> str | None:
    """Describes the first matrix product that a SYCL device gets wrong, or returns None. `woq diagnose --device` checks
    the other operations."""
    team, random = _native.ThreadTeam(1), np.random.default_rng(0)
    source, x = random.standard_normal((N, K), np.float32), random.standard_normal((max(ROWS), K), np.float32)
    try:
        for bits, symmetric, scale_dtype in zip(BITS, itertools.cycle((False, True)), itertools.cycle(FLOAT_TYPES)):
            weight = Scheme(bits, 96, symmetric, scale_dtype).round("", source, "scalar", team)
            matrix, expected = DeviceMatrix(weight, sycl.open_device(name), "fp32"), x @ weight.dequantize().T
            for rows in ROWS:
                if not np.abs(matrix.multiply(x[:rows]) - expected[:rows]).max() <= TOLERANCE * np.abs(expected).max():
                    return f"int{bits} {weight.grid.name}, at M = {rows}"
    except MachineError as error:
        return str(error)
    return None


def _gguf_disagreement(isa: str) -> str | None:
    """GGUF's types give the same bits on every ISA. A few of these random blocks have scales that aren't finite."""
    team, random = _native.ThreadTeam(1), np.random.default_rng(0)
    x = random.standard_normal((13, 512), np.float32)
    for kind, size in GGUF_BYTES.items():
        codebook = random.choice(np.array(IQ2_MAGNITUDES, np.uint8), _native.CODEBOOK_SIZES[kind])
        matrix = _native.pack_blocks(kind, random.integers(0, 256, (N, 2 * size), np.uint8), codebook, team)
        for compute in COMPUTE_TYPES:
            expected, actual = np.empty((2, len(x), N), np.float32)
            matrix.multiply(x, None, expected, "scalar", compute, team)
            for rows in (1, 7, len(x)):
                matrix.multiply(x[:rows], None, actual[:rows], isa, compute, team)
                finite = np.isfinite(expected[:rows])
                if not np.array_equal(actual[:rows][finite], expected[:rows][finite]):
                    return f"{kind} in {compute} compute, at M = {rows}"
    return None


def _decoded(isa: str, dtype: str, activation: _native.Activation) -> NDArray[np.float32]:
    """Returns the output of a small decoder layer with float weights, which runs attention, norms and an activation."""
    random, team, width, tokens = np.random.default_rng(1), _native.ThreadTeam(1), 48, 140

    def linear(outputs: int) -> _native.Linear:
        values = 0.2 * random.standard_normal((outputs, width), np.float32)
        stored = values.view(np.uint16)[:, 1::2] if dtype == "bf16" else values.astype(FLOAT_TYPES[dtype])
        dense = _native.DenseMatrix(np.ascontiguousarray(stored).view(np.uint8), dtype, team)
        return _native.Linear([(None, dense, None)], isa, "fp32")

    weight, bias = random.standard_normal((2, width), np.float32)
    norm, table = _native.Norm(weight, bias, 1e-5, True), linear(tokens)
    attention = record(_native, "Attention", heads=record(_native, "Heads", queries=2, keys=1, size=width // 2))
    attention.score_scale = 0.2
    mixer = {"mixer_norm": norm, "mixer_in": linear(2 * width), "mixer": attention, "mixer_out": linear(width)}
    layer = record(_native, "Layer", **mixer, mlp=record(_native, "Mlp", up=linear(2 * width), down=linear(width)))
    model = record(_native, "Model", width=width, activation=activation, embedding=table, layers=[layer], head=table)
    decoder = _native.Decoder(model, isa, team, CACHES[dtype])
    cache, hidden = decoder.new_cache(tokens), np.empty((tokens, width), np.float32)
    decoder.forward([(cache, range(tokens - 1), tokens - 1)], hidden[:-1])
    decoder.forward([(cache, [0], 1)], hidden[-1:])
    return hidden
