"""Solves one block, stage by stage, so that its output stays close to the float model's.

Two streams of activations pass through: the exact one of the float model, and that of the model as quantized so far.
Each stage first moves its weights towards those that would make up for the difference, and is then rounded.
"""

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from woqtool.base.errors import InputError
from woqtool.calibration.job import Job
from woqtool.calibration.network import Multiplier
from woqtool.calibration.products import Gram
from woqtool.calibration.stages import Stage
from woqtool.calibration.workspace import Store
from woqtool.engines.torch.blocks import answering
from woqtool.methods.gptq.exact_block import ExactBlock
from woqtool.methods.gptq.hessians import load_hessian
from woqtool.methods.gptq.solver import Solver, is_usable
from woqtool.quant.grid import Weight

# The constants below were tuned on SmolLM2-135M's KL on held-out calibration text, at int3.
CORRECTION = 0.85  # the fraction of the way to the weights that best make up for earlier error
# Every token attends to the first of its window. In the residual stream that token's large norm already gives it
# weight, but in a normalized input it needs this factor.
FIRST_TOKEN_GAIN = 5.0
# A correction is limited to this fraction of the layer's norm. A weak layer would otherwise become mostly correction,
# which no audit can distinguish from damage.
MOST_CORRECTION = 0.75


@dataclass
class Streams:
    """A block's input for each window, in the float model and in the model as quantized so far."""

    exact: Store
    quantized: Store


class _StageReached(Exception):
    """Ends a block's forward pass once a stage's input is known."""


class BlockSolver:
    def __init__(self, job: Job, exact: ExactBlock, streams: Streams, fixed: Mapping[str, Multiplier]) -> None:
        """`fixed` holds the quantized weights from outside the blocks."""
        self._job, self._network, self._exact, self._streams = job, job.network, exact, streams
        self._device = job.network.device
        self._length = job.windows.shape[1]
        self._weights: dict[str, Multiplier] = dict(fixed)
        self._written: list[tuple[Stage, Store]] = []  # the outputs of the stages that add to the residual stream
        self.solved: dict[str, Weight] = {}
        self.unreached: list[str] = []  # the layers that got no signal, and were rounded plainly
        self.damped: list[str] = []  # the layers whose Hessian needed extra damping

    def solve(self, known: Mapping[str, Weight] | None = None) -> None:
        """Solves the block, or takes its `known` weights."""
        for name, weight in (known or {}).items():
            self._accept(name, weight)
        for stage in self._exact.anatomy.stages_for(self._job.layers):
            self._solve_stage(stage, self._exact.targets[stage.names[0]], known is None)
        if known is None and (names := self._wanted(self._exact.anatomy.irregular)):
            self._solve_irregular(names)

    def advance(self, replaced: Mapping[str, Weight] | None = None) -> float:
        """Advances the quantized stream, with any `replaced` weights. Returns its relative error on held-out text."""
        for name, weight in (replaced or {}).items():
            self._accept(name, weight)
        stream = self._streams.quantized
        for batch in self._exact.batches:
            if self._written and replaced is None:  # The block's output is its input plus those stages' outputs.
                stream.set_batch(batch, self._residual(batch))
            else:
                with self._network.using(self._weights):
                    stream.set_batch(batch, self._run_quantized(batch))
        self._network.release()
        errors = [
            relative_squared_error(stream.get(window, self._device), self._streams.exact.get(window, self._device))
            for window in self._job.held_out or self._job.training
        ]
        return float(torch.stack(errors).mean().sqrt())

    def _run_quantized(self, batch: list[int]) -> Tensor:
        return self._network.blocks.run(self._exact.index, self._streams.quantized.get_batch(batch, self._device))

    def _wanted(self, names: list[str]) -> list[str]:
        return [name for name in names if name in self._job.layers]

    def _accept(self, name: str, weight: Weight) -> None:
        self.solved[name] = weight
        self._weights[name] = self._network.stored(name, weight)

    def _residual(self, batch: list[int]) -> Tensor:
        """Returns the quantized residual stream after the stages that are done."""
        residual = self._streams.quantized.get_batch(batch, self._device)
        for stage, outputs in self._written:
            residual = residual.add(outputs.get(batch[0], self._device), alpha=stage.gain)
        return residual

    def _input_of(self, stage: Stage, batch: list[int]) -> Tensor:
        reached = []

        def watch(name: str, x: Tensor, bias: Tensor | None) -> Tensor:
            if name == stage.names[0]:
                reached.append(x)
                raise _StageReached
            return self._network.apply(name, x, bias)

        with ExitStack() as shortcuts, self._network.using(self._weights, watch), suppress(_StageReached):
            for done, outputs in self._written:
                if done.owner is not None:
                    value = outputs.get(batch[0], self._device).clone()
                    shortcuts.enter_context(answering(done.owner, value, done.owner_extras))
            self._run_quantized(batch)
        return reached[0]

    def _solve_stage(self, stage: Stage, targets: Store, unsolved: bool) -> None:
        network, products = self._network, self._network.products
        names = self._wanted(stage.names) if unsolved else []
        inputs = Store(self._job.workspace)
        gram, cross = Gram(network.sites[stage.names[0]].k, products), None
        for batch in self._exact.batches:
            fitted = bool(names) and batch in self._exact.training
            if not fitted and not stage.gain:
                continue
            x = self._input_of(stage, batch)
            if stage.gain:
                inputs[batch[0]] = x
            if not fitted:
                continue
            target = targets.get(batch[0], self._device)
            if stage.gain:
                target = (target - self._residual(batch)).flatten(0, 1).div_(stage.gain)
                target -= network.apply(stage.names[0], x, stage.bias)
            else:
                x, target = x.clone(), target - x
                x[:: self._length] *= FIRST_TOKEN_GAIN
                target[:: self._length] *= FIRST_TOKEN_GAIN
            cross = products.multiply(target.T, gram.add(x), cross)
        if names:
            self._solve(names, gram, cross, outputs_given=bool(stage.gain))
        if stage.gain:
            outputs = Store(self._job.workspace)
            with network.using(self._weights):
                for batch in self._exact.batches:
                    out = network.apply(stage.names[0], inputs.get(batch[0], self._device), stage.bias)
                    outputs[batch[0]] = out.view(len(batch), self._length, -1)
            self._written.append((stage, outputs))

    def _solve_irregular(self, names: list[str]) -> None:
        """Solves linears such as experts. The two streams send them different tokens, so they get no correction."""
        network = self._network
        grams = {name: Gram(network.sites[name].k, network.products) for name in names}

        def watch(name: str, x: Tensor, bias: Tensor | None) -> Tensor:
            if name in grams:
                grams[name].add(x)
            return network.apply(name, x, bias)

        with network.using(self._weights, watch):
            for batch in self._exact.training:
                self._run_quantized(batch)
        for name in names:
            self._solve([name], grams.pop(name), None, outputs_given=False)

    def _solve(self, names: list[str], gram: Gram, cross: Tensor | None, outputs_given: bool) -> None:
        """Corrects and quantizes layers that share the inputs X. `cross` is T^T X, where T is what the float layer's
        outputs lack if `outputs_given`, and otherwise the exact inputs minus X."""
        job, network = self._job, self._network
        hessian = gram.hessian()
        if not hessian.diagonal().isfinite().all() or (cross is not None and not cross.isfinite().all()):
            raise InputError(f"The inputs of {names[0]} overflow on the calibration text. Check the source model.")
        if not is_usable(hessian):
            self.unreached += names
            for name in names:
                self._accept(name, network.round(job.layers[name]))
            return
        solver = Solver(hessian, gram.tokens, network.products, job.is_quick)
        for name in names:
            weights, grid = network.original(name), job.layers[name].grid
            if cross is not None:
                pull = cross if outputs_given else network.products.multiply(weights, cross.T)
                change = solver.divide(pull, grid).mul_(CORRECTION)
                weights = weights + _limited(change, MOST_CORRECTION * float(weights.norm()))
            output_hessian = None if job.is_quick else load_hessian(job, name)[0]
            self._accept(name, solver.solve(weights, grid, output_hessian))
        self.damped += names if solver.extra_damping else []


def _limited(change: Tensor, most: float) -> Tensor:
    size = float(change.norm())
    return change if size <= most else change * (most / size)


def relative_squared_error(hidden: Tensor, exact: Tensor) -> Tensor:
    """Returns the mean over tokens of the squared error divided by the squared norm."""
    return ((hidden - exact).square().sum(-1) / (exact.square().sum(-1) + 1e-30)).mean()
