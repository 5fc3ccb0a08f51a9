"""GGUF's grids, against the gguf package."""

import ctypes

import gguf
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import woqtool
from tests import oracles
from tests.ggufs import needs_bindings
from woqtool.quant.distance import Distance
from woqtool.quant.gguf import codecs
from woqtool.quant.gguf.blocks import BlockType, CodebookType
from woqtool.quant.gguf.codebooks import codebook_of
from woqtool.quant.gguf.table import TYPES
from woqtool.quant.gguf.types import LEAST_BITS
from woqtool.runtime.hardware import usable_isas
from woqtool.runtime.options import RuntimeOptions
from woqtool.targets.opening import open_target

PACKED = [name for name in TYPES if TYPES[name].level_count]
CODEBOOKS = [name for name in TYPES if isinstance(TYPES[name], CodebookType)]


def rounded(weights, name, isa=None, threads=2):
    runtime = RuntimeOptions(isa=isa, threads=threads).resolve()
    return TYPES[name].round("it", weights, runtime.isa, runtime.team())


@pytest.mark.parametrize("name", PACKED)
@settings(max_examples=12)
@given(st.integers(1, 40), st.integers(1, 3), st.integers(-9, 3), st.integers(0, 99))
def test_the_gguf_package_decodes_the_same_bits(name, n, blocks, exponent, seed):
    random = np.random.default_rng(seed)
    weights = (random.standard_t(3, (n, blocks * TYPES[name].block_size)).clip(-60, 60) * 10.0**exponent).astype("f")
    weights[0, :32], weights[-1, -16:] = 0, np.abs(weights[-1, -16:])
    weight = rounded(weights, name)
    theirs = gguf.dequantize(weight.pack(), gguf.GGMLQuantizationType[name])
    assert np.isfinite(theirs).all() and np.array_equal(theirs, weight.dequantize())


@pytest.mark.parametrize("name", PACKED)
def test_every_isa_finds_the_same_close_codes(name):
    weights = np.random.default_rng(0).standard_normal((37, 512)).astype(np.float32)
    first, *others = (rounded(weights, name, isa, 1 + index % 3) for index, isa in enumerate(usable_isas()))
    assert all(np.array_equal(first.pack(), other.pack()) for other in others)
    error = np.linalg.norm(first.dequantize() - weights)
    assert error < 1.15 * 2 ** (1 - TYPES[name].bits) * np.linalg.norm(weights)
    if name[-2:] in ("_0", "_1"):  # which the package can round too
        kind = gguf.GGMLQuantizationType[name]
        assert error <= 1.001 * np.linalg.norm(gguf.dequantize(gguf.quantize(weights, kind), kind) - weights)


@pytest.mark.parametrize("name", CODEBOOKS)
def test_a_codebooks_entry_is_the_nearest_at_the_chosen_scale(name):
    kind, weights = TYPES[name], np.random.default_rng(0).standard_normal((5, 256)).astype(np.float32)
    weight, codebook = rounded(weights, name), codebook_of(name).astype(np.float64)
    scales = (weight.steps * kind.unit * weight.multiples).repeat(kind.group_size, axis=1)
    aims = (weights / scales * np.sign(weight.levels)).reshape(-1, 1, codebook.shape[1])
    found = np.square(aims[:, 0] - np.abs(weight.levels).reshape(len(aims), -1)).sum(1)
    assert (found <= 1.001 * np.square(aims - codebook).sum(2).min(1)).all()
    wrong_signs = (np.sign(weight.levels) != np.sign(weights)).reshape(-1, 8).sum(1)
    assert wrong_signs.max() == kind.has_parity


@pytest.mark.parametrize("name", [name for name in CODEBOOKS if TYPES[name].bits >= LEAST_BITS])
def test_the_audit_allows_for_the_outliers_that_a_codebook_clips(name):
    weights = np.random.default_rng(0).standard_normal((16, 512)).astype(np.float32)
    weights[:, ::32] *= 50
    values = rounded(weights, name).dequantize()
    for factor in (1, 0.1):
        (distance := Distance(TYPES[name])).add(weights, factor * values)
        assert (TYPES[name].beyond_rounding(distance) is None) == (factor == 1)


@pytest.mark.peers
@needs_bindings
@pytest.mark.parametrize("name", CODEBOOKS)
def test_a_codebooks_search_beats_llama_cpps(name):
    import llama_cpp

    weights, kind = (
        np.random.default_rng(0).standard_normal((16, 512)).astype(np.float32),
        gguf.GGMLQuantizationType[name],
    )
    theirs, importance = np.empty_like(rounded(weights, name).pack()), np.ones(512, np.float32)
    source, target, imatrix = (ctypes.c_void_p(array.ctypes.data) for array in (weights, theirs, importance))
    llama_cpp.llama_cpp._lib.ggml_quantize_chunk(
        kind.value, source, target, *map(ctypes.c_int64, (0, 16, 512)), imatrix
    )
    errors = [np.linalg.norm(x - weights) for x in (rounded(weights, name).dequantize(), gguf.dequantize(theirs, kind))]
    assert errors[0] < errors[1]


def test_one_row_and_its_codec_make_a_type(wide, monkeypatch):
    """The example of docs/contributing.md, from the plan to the audit."""

    def tq2_0(b):
        return [codecs._weave(b.codes, 2, 32), codecs._fp16(b.steps)]

    row = BlockType("TQ2_0", 256, 66, 32, levels=range(-1, 2), codec=tq2_0, fallback="Q4_0")
    monkeypatch.setitem(TYPES, "Q2_K", row)  # The option's choices were read from the table at import.
    path = woqtool.quantize(wide, gguf_type="Q2_K").path
    tensor = next(x for x in gguf.GGUFReader(path).tensors if x.name == "blk.0.ffn_up.weight")
    source = safetensors.numpy.load_file(wide / "model.safetensors")["model.layers.0.mlp.up_proj.weight"]
    assert tensor.tensor_type == gguf.GGMLQuantizationType.TQ2_0
    assert 0.3 < oracles.relative_error(gguf.dequantize(tensor.data, tensor.tensor_type), source) < 0.65
    assert open_target(path).audit(open_target(wide).model, RuntimeOptions(engine="torch")).findings == []
