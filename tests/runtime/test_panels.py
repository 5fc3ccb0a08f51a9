"""GGUF's types on the kernels, against the gguf package's decoding and float64, and panels that are saved."""

import gc
import itertools
import json

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants
from hypothesis import given
from hypothesis import strategies as st

from tests import oracles
from woqtool import _native
from woqtool.quant.scheme import Scheme
from woqtool.runtime.hardware import usable_isas
from woqtool.runtime.matrix import COMPUTE_TYPES, TWO_TERMS, Matrix
from woqtool.runtime.panels import FLOAT_DTYPES, GGUF_TYPES, map_panels, pack_gguf

KINDS = sorted(GGUF_TYPES - set(FLOAT_DTYPES))
ONE, THREE = _native.ThreadTeam(1), _native.ThreadTeam(3)


def sizes(kind):
    return GGML_QUANT_SIZES[GGMLQuantizationType[kind]]


def decoded(kind, rows):
    with np.errstate(all="ignore"):
        return quants.dequantize(rows, GGMLQuantizationType[kind])


def random_rows(kind, n, blocks, random):
    """Returns random bytes. A block is drawn again until its weights are of a size that no sum overflows on."""
    drawn = np.empty((0, sizes(kind)[1]), np.uint8)
    while len(drawn) < n * blocks:
        more = random.integers(0, 256, (4 * n * blocks, drawn.shape[1]), np.uint8)
        largest = np.abs(decoded(kind, more)).max(axis=1)
        drawn = np.concatenate([drawn, more[(largest > 1e-2) & (largest < 1e3)]])
    return drawn[: n * blocks].reshape(n, -1)


def multiply(matrix, x, isa, compute, team=THREE):
    out = np.empty((len(x), matrix.shape[0]), np.float32)
    matrix.multiply(x, None, out, isa, compute, team)
    return out


def read_rows(matrix):
    out = np.empty(matrix.shape, np.float32)
    matrix.read_rows(np.arange(len(out)), out, ONE)
    return out


def rounded_activations(x, compute, kind):
    if compute != "int8":
        return x.astype(oracles.TYPES[compute]).astype(np.float64)
    blocks = x.reshape(len(x), -1, min(sizes(kind)[0], 128))
    limit = 120 if kind in ("Q4_0", "Q4_1", "Q4_K") else 127
    largest = np.abs(blocks).max(axis=2, keepdims=True)
    return (np.rint(blocks * (np.float32(limit) / largest)) * largest.astype(np.float64) / limit).reshape(x.shape)


def check_product(kind, m, n, blocks, seed):
    random = np.random.default_rng(seed)
    rows = random_rows(kind, n, blocks, random)
    values, matrix = decoded(kind, rows).astype(np.float64), pack_gguf(kind, rows, THREE)
    x = (random.normal(size=(m, values.shape[1])) * 10 ** random.uniform(-2, 2, (m, 1))).astype(np.float32)
    reach = np.abs(values).reshape(n, blocks, -1).max(axis=2).repeat(sizes(kind)[0], axis=1)
    for compute in COMPUTE_TYPES:
        rounded = rounded_activations(x, compute, kind)
        expected = multiply(matrix, x, "scalar", compute)
        assert (np.abs(expected - rounded @ values.T) <= 2.0**-19 * (np.abs(rounded) @ reach.T)).all()
        for isa in usable_isas()[1:]:
            if compute == "bf16" and kind in ("Q4_0", "Q8_0"):  # The bf16 instructions round in their own ways.
                error = np.abs(multiply(matrix, x, isa, compute) - expected)
                assert (error <= 2.0**-19 * (np.abs(rounded) @ reach.T)).all()
                continue
            np.testing.assert_array_equal(multiply(matrix, x, isa, compute), expected, f"{isa} {compute}")
            np.testing.assert_array_equal(multiply(matrix, x[-1:], isa, compute, ONE), expected[-1:])


@pytest.mark.parametrize("kind", KINDS)
def test_any_bytes_decode_to_the_gguf_packages_values(kind):
    rows = np.random.default_rng(0).integers(0, 256, (333, 5 * sizes(kind)[1]), np.uint8)
    np.testing.assert_array_equal(read_rows(pack_gguf(kind, rows, THREE)), decoded(kind, rows))


@pytest.mark.parametrize("kind", KINDS)
def test_every_path_matches_float64_with_the_same_bits(kind):
    deep = 1280 // sizes(kind)[0] + 1
    for m, n, blocks in [
        *((m, 33 + 7 * m, 2) for m in (*range(1, 12), *range(17, 23))),
        (2, 1, deep),
        (21, 50, deep),
        (100, 17, 1),
    ]:
        check_product(kind, m, n, blocks, seed=m)


@given(st.sampled_from(KINDS), st.integers(1, 30), st.integers(1, 120), st.integers(1, 4))
def test_any_shape_matches_float64(kind, m, n, blocks):
    check_product(kind, m, n, blocks, seed=n)


@pytest.mark.parametrize("kind", KINDS)
def test_two_terms_of_int8_keep_what_an_outlier_would_swamp(kind):
    random = np.random.default_rng(0)
    rows = random_rows(kind, 40, 512 // sizes(kind)[0], random)
    matrix, x = pack_gguf(kind, rows, ONE), random.standard_normal((3, 512), np.float32)
    x[:, 5] *= 100
    exact = x.astype(np.float64) @ decoded(kind, rows).T
    one, two = (np.linalg.norm(multiply(matrix, x, usable_isas()[-1], name) - exact) for name in ("int8", TWO_TERMS))
    assert two < one / 30


@pytest.mark.parametrize("kind", ["Q4_K", "Q6_K", "IQ4_NL"])
def test_nan_stays_in_its_row_and_zeros_give_zeros(kind):
    random = np.random.default_rng(0)
    matrix = pack_gguf(kind, random_rows(kind, 20, 256 // sizes(kind)[0], random), ONE)
    x = random.standard_normal((4, 256), np.float32)
    x[0, 69], x[1, 3], x[2] = np.nan, np.inf, 0
    for isa, compute in itertools.product(usable_isas(), COMPUTE_TYPES):
        out = multiply(matrix, x, isa, compute)
        assert not np.isfinite(out[:2]).any()
        assert not out[2].any()
        assert np.isfinite(out[3]).all()


@pytest.mark.parametrize("kind", KINDS)
def test_panels_are_about_as_large_as_the_file(kind):
    limit = {"IQ3_S": 1.22, "IQ2_S": 1.3, "IQ3_XXS": 1.37, "IQ2_XS": 1.44, "IQ2_XXS": 1.61}.get(kind, 1.06)
    rows = np.zeros((32, 4 * sizes(kind)[1]), np.uint8)
    assert pack_gguf(kind, rows, ONE).nbytes <= limit * rows.nbytes


def test_a_bad_type_shape_or_codebook_is_refused():
    for kind, shape, message in [
        ("IQ1_S", (4, 50), "no GGUF type IQ1_S"),
        ("Q4_K", (4, 143), "whole blocks"),
        ("Q4_K", (2, 72), "whole blocks"),
        ("Q4_K", (0, 144), "whole blocks"),
        ("Q4_K", (4, 0), "sides"),
        ("F32", (4, 6), "whole floats"),
    ]:
        with pytest.raises(ValueError, match=message):
            pack_gguf(kind, np.zeros(shape, np.uint8), ONE)
    for codebook, message in [(np.full(8191, 8, np.uint8), "wrong size"), (np.full(8192, 9, np.uint8), "lacks")]:
        with pytest.raises(ValueError, match=message):
            _native.pack_blocks("IQ2_S", np.zeros((1, 82), np.uint8), codebook, ONE)


def saved_and_mapped(matrix, path):
    path.write_bytes(matrix.panels)
    return map_panels(json.loads(json.dumps(matrix.form)), np.memmap(path, np.uint8, "r"))


def test_mapped_panels_give_the_same_bits_without_a_copy(tmp_path):
    random = np.random.default_rng(0)
    source = random.standard_normal((37, 600), np.float32)
    schemes = Scheme(3, 96, False, "fp32"), Scheme(4, 32, True, "bf16"), Scheme(8, 600, False, "fp16")
    matrices = [Matrix(scheme.round("", source, "scalar", ONE), "scalar", "fp32", ONE).packed for scheme in schemes]
    matrices += [pack_gguf(kind, random_rows(kind, 37, 2, random), ONE) for kind in KINDS]
    for index, matrix in enumerate(matrices):
        mapped = saved_and_mapped(matrix, tmp_path / str(index))
        x = random.standard_normal((11, matrix.shape[1]), np.float32)
        np.testing.assert_array_equal(*(multiply(one, x, usable_isas()[-1], "int8") for one in (mapped, matrix)))
        np.testing.assert_array_equal(read_rows(mapped), read_rows(matrix))
        assert np.shares_memory(map_panels(matrix.form, matrix.panels).panels, matrix.panels)


@pytest.mark.parametrize("kind", FLOAT_DTYPES)
def test_mapped_floats_keep_their_panels_and_type(kind, tmp_path):
    values = np.arange(20 * 6).reshape(20, 6).astype(oracles.TYPES[FLOAT_DTYPES[kind]])
    mapped = saved_and_mapped(pack_gguf(kind, values.view(np.uint8), ONE), tmp_path / "panels")
    assert isinstance(mapped, _native.DenseMatrix)
    assert mapped.shape == (20, 6)
    panels = mapped.panels
    del mapped
    gc.collect()
    assert not panels.flags.writeable
    np.testing.assert_array_equal(
        panels.view(values.dtype).reshape(2, 6, 16).swapaxes(1, 2).reshape(32, 6)[:20], values
    )


@given(st.sampled_from(["F16", "Q8_0", "Q4_K"]), st.integers(0, 6), st.integers(-3, 40) | st.integers())
def test_a_damaged_form_is_refused_or_fits_its_panels(kind, field, value):
    matrix = pack_gguf(kind, np.zeros((17, 2 * sizes(kind)[1]), np.uint8), ONE)
    form = matrix.form
    for bad_form, panels in [(form[1:], matrix.panels), (form, matrix.panels[1:]), (None, matrix.panels)]:
        with pytest.raises(ValueError, match="saved"):
            map_panels(bad_form, panels)
    form[field] = value
    try:
        mapped = map_panels(form, matrix.panels)
    except ValueError:
        return
    assert mapped.nbytes == matrix.nbytes
