from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests import oracles
from woqtool.calibration.products import Gram, Products
from woqtool.methods.gptq.solver import ANY_ORDER, DampedHessian, Solver
from woqtool.quant.floats import to_float32
from woqtool.quant.scheme import TRIALS_AND_SWEEPS, Scheme
from woqtool.runtime.hardware import usable_isas
from woqtool.runtime.options import RuntimeOptions


def products(isa=None, threads=2, as_on_a_gpu=False):
    made = Products(RuntimeOptions(isa=isa, threads=threads).resolve(), torch.device("cpu"))
    made.on_device = as_on_a_gpu
    return made


def correlated(rows, width, seed):
    random = torch.Generator().manual_seed(seed)
    mixing = torch.randn(width, width, generator=random) * torch.linspace(0.02, 1, width)[:, None] ** 2
    return torch.randn(rows, width, generator=random) @ mixing


def cost(values, weights, x, gradients=None):
    error = (torch.as_tensor(values).double() - weights.double()) @ x.double().T
    return float((error if gradients is None else gradients.double() @ error).square().sum())


@given(st.integers(1, 90), st.integers(1, 90), st.integers(1, 600), st.booleans(), st.booleans(), st.integers(0, 99))
def test_products_match_float64_for_any_shape_and_strides(m, n, k, flip_a, flip_b, seed):
    random = np.random.default_rng(seed)
    sides = [random.standard_normal((rows, k)) * 10.0 ** random.integers(-8, 8, (rows, 1)) for rows in (m, n)]
    sides[0][:, 0] *= 300  # an outlier channel
    a, b = (torch.tensor(side, dtype=torch.float32) for side in sides)
    a, b = (side.T.contiguous().T if flip else side for side, flip in ((a, flip_a), (b, flip_b)))
    tolerance = 1e-4 * torch.outer(a.double().norm(dim=1), b.double().norm(dim=1))
    for isa in usable_isas():
        result = products(isa).multiply(a, b)
        assert ((result - a.double() @ b.double().T).abs() <= tolerance).all()
    assert torch.equal(result, products(threads=3).multiply(a, b))


def test_the_largest_dot_products_do_not_overflow():
    x = torch.cat([torch.full((16, 512), 3.0), -torch.eye(512)[:16]])
    gram = Gram(32, products())
    gram.add(x.T)
    gram.add(x.T)
    assert oracles.relative_error(gram.hessian(), 2 * x @ x.T) < 1e-3


@pytest.mark.parametrize("grid", ["asym", "full", "restricted"])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_the_solver_beats_plain_rounding_with_scales_as_stored(bits, grid):
    weights, x = torch.randn(37, 100, generator=torch.Generator().manual_seed(bits)), correlated(2000, 100, 1)
    inputs = x.T @ x, len(x)
    for scale_dtype, group_size in [("bf16", 32), ("fp16", 64), ("fp32", 100)]:
        scheme = Scheme(bits, group_size, grid != "asym", scale_dtype, grid)
        plain = oracles.values(
            *oracles.round_to_nearest(weights.numpy(), bits, group_size, grid, scale_dtype), group_size
        )
        for isa in usable_isas():
            weight = Solver(*inputs, products(isa)).solve(weights, scheme)
            assert cost(weight.dequantize(), weights, x) < 0.5 * cost(plain, weights, x)
            assert weight.zero_points().max() < 2**bits
            if grid == "restricted":
                assert weight.codes().min() > 0 and to_float32(weight.scales).min() > 0


@pytest.mark.parametrize("grid", ["asym", "full", "restricted"])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_the_search_in_torch_is_as_good_as_the_native_one(bits, grid, monkeypatch):
    monkeypatch.setattr("woqtool.methods.gptq.device_search.RUN_ELEMENTS", 12_000)
    weights, x = torch.randn(130, 150, generator=torch.Generator().manual_seed(bits)), correlated(2000, 150, 1)
    solvers = [Solver(x.T @ x, len(x), products(as_on_a_gpu=on_gpu)) for on_gpu in (False, True)]
    x = torch.linalg.cholesky(DampedHessian.of_inputs(x.T @ x, len(x), products()).matrix).T  # as both see it
    for scale_dtype, group_size in [("bf16", 32), ("fp32", 150)]:
        scheme = Scheme(bits, group_size, grid != "asym", scale_dtype, grid)
        native, ported = (solver.solve(weights, scheme) for solver in solvers)
        assert cost(ported.dequantize(), weights, x) < 1.02 * cost(native.dequantize(), weights, x)
        assert grid != "restricted" or ported.codes().min() > 0


@given(st.integers(1, 200), st.sampled_from([32, 64, 256]), st.sampled_from([2, 4]), st.booleans(), st.integers(0, 99))
def test_a_sweep_never_raises_the_loss_for_any_width_and_group(k, group_size, bits, as_on_a_gpu, seed):
    weights, x = torch.randn(5, k, generator=torch.Generator().manual_seed(seed)), correlated(600, k, seed)
    hessian = DampedHessian.of_inputs(x.T @ x, len(x), products()).matrix.double()
    solver = Solver(x.T @ x, len(x), products(as_on_a_gpu=as_on_a_gpu))
    scheme, losses = Scheme(bits, group_size, False, "fp32"), []
    for sweeps in (0, 1, 3):
        with mock.patch.dict(TRIALS_AND_SWEEPS, full=(2, sweeps)):
            errors = torch.tensor(solver.solve(weights, scheme).dequantize()).double() - weights
        losses.append((errors @ hessian * errors).sum(1))
    assert (torch.stack(losses).diff(dim=0) <= 1e-4 * losses[0] + 1e-9).all()


def test_the_native_search_refuses_an_order_that_splits_a_group():
    x = correlated(500, 80, 0)
    solver = Solver(x.T @ x, len(x), products())
    with pytest.raises(ValueError, match="keep groups whole"):
        solver._search_rows(x[:4], Scheme(4, 32, False, "bf16"), solver._damped(x.T @ x, ANY_ORDER).feedback)


def test_rows_make_up_for_each_other_where_the_output_says_how():
    weights, x, gradients = torch.randn(256, 64), correlated(2000, 64, 1), correlated(2000, 256, 2)
    solver, grid = Solver(x.T @ x, len(x), products()), Scheme(3, 32, False, "bf16")
    apart, together = (solver.solve(weights, grid, g).dequantize() for g in (None, gradients.T @ gradients))
    assert cost(together, weights, x, gradients) < 0.85 * cost(apart, weights, x, gradients)


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("scale_dtype", ["fp16", "bf16"])
def test_degenerate_groups_and_inputs(symmetric, scale_dtype, as_on_a_gpu):
    """Groups that are zero, constant, of one sign or tiny, under inputs that are dead or copies of each other."""
    noise = torch.rand(64, generator=torch.Generator().manual_seed(0))
    weights = torch.stack([0 * noise, 0 * noise + 0.37, noise, -noise, 1e-30 * noise, 6e4 * noise])
    x = correlated(3, 64, 0)
    x[:, 5], x[:, 6] = 0, x[:, 7]
    solver = Solver(x.T @ x, len(x), products(as_on_a_gpu=as_on_a_gpu))
    weight = solver.solve(weights, Scheme(4, 32, symmetric, scale_dtype))
    scales = to_float32(weight.scales)
    assert solver.extra_damping and np.isfinite(scales).all() and (scales != 0).all()
    errors = np.abs(weight.dequantize() - weights.numpy()).max(axis=1)
    assert (errors <= [0, 0.01, 0.25, 0.25, 1e-7, 1.5e4]).all()


@pytest.mark.parametrize("k", [40, 256, 700])
def test_a_hessian_is_factored_and_inverted_however_its_channels_differ(k):
    random = torch.Generator().manual_seed(k)
    sizes = 10 ** (6 * torch.rand(k, generator=random) - 3)
    x, values = correlated(1500, k, 0) * sizes, torch.randn(7, k, generator=random) * sizes
    hessian = DampedHessian.of_inputs(x.T @ x, len(x), products())
    matrix, feedback = hessian.matrix.double(), hessian.feedback
    scales = matrix.diagonal().sqrt()
    expected = torch.linalg.solve(matrix, values.double(), left=False) / hessian.unit
    assert oracles.relative_error(hessian.divide(values) * scales, expected * scales) < 1e-3
    places, shares = feedback.order.argsort(), feedback.shares.double()
    rebuilt = (shares.T * feedback.pivots @ shares)[places][:, places]
    assert ((rebuilt - matrix).abs() < 1e-3 * torch.outer(scales, scales)).all()
    assert torch.equal(shares, shares.tril()) and (shares.diagonal() == 1).all()


def test_a_matrix_that_is_not_positive_definite_is_damped_until_it_is():
    hessian = torch.eye(600)
    hessian[0, 599] = hessian[599, 0] = 3
    damped = DampedHessian(hessian, 0.1, 0.01, products())
    assert damped.extra_damping and (damped.feedback.pivots > 0).all()
