"""Faults for the gate to catch, injected from outside: the product has no switch for them."""

import secrets
from dataclasses import replace

import numpy as np

from tests import oracles
from woqtool.base import cache
from woqtool.pipeline import write
from woqtool.quant.floats import BF16
from woqtool.quant.scheme import Scheme
from woqtool.runtime.matrix import Matrix


def zeros_off_by_one(weight):
    return weight if weight.zeros is None else replace(weight, zeros=(weight.zeros + 1) & 2**weight.grid.bits - 1)


def scales_shifted(weight):
    return replace(weight, scales=np.roll(weight.scales, 1, axis=1))


def nibbles_swapped(weight):
    return replace(
        weight, packed=oracles.pack(weight.codes().reshape(weight.n, -1, 2)[..., ::-1].reshape(weight.n, -1), 4)
    )


def zeros_ignored(weight):
    return replace(weight, zeros=None)


def bf16_read_as_fp16(weight):
    if weight.scales.dtype != BF16:
        return weight
    return replace(weight, grid=replace(weight.grid, scale_dtype="fp16"), scales=weight.scales.view(np.float16))


def short_group_dropped(weight):
    scales = weight.scales.copy()
    scales[:, weight.k // weight.grid.group_size :] = 0
    return replace(weight, scales=scales)


def new_build(monkeypatch):
    """A real change to the code would change the build's id."""
    build = secrets.token_hex(8)
    monkeypatch.setattr(cache, "build_id", lambda: build)


def break_quantizer(monkeypatch, fault, layer=None):
    """`fault` changes a quantized weight, or is "transposed"."""
    healthy, quantized = Scheme.round, write.SourceValues.quantized

    def faulty(scheme, name, rows, *rest):
        if layer not in (None, name.removesuffix(".weight")):
            return healthy(scheme, name, rows, *rest)
        if fault == "transposed":
            return healthy(scheme, name, rows.T, *rest)
        return fault(healthy(scheme, name, rows, *rest))

    def while_writing(*arguments):  # The audit's own rounding stays healthy.
        with monkeypatch.context() as patch:
            patch.setattr(Scheme, "round", faulty)
            return list(quantized(*arguments))

    monkeypatch.setattr(write.SourceValues, "quantized", while_writing)
    new_build(monkeypatch)


def break_kernel(monkeypatch, fault, when=lambda isa, compute: True):
    healthy = Matrix.__init__

    def faulty(self, weight, isa, compute, team):
        healthy(self, fault(weight) if when(isa, compute) else weight, isa, compute, team)

    monkeypatch.setattr(Matrix, "__init__", faulty)
    new_build(monkeypatch)
