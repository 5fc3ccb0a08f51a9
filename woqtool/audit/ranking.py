"""Each healthy layer's share of the loss, estimated from one sweep of real text through the float model."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from woqtool.audit.finding import HealthyLayer
from woqtool.calibration.network import Network
from woqtool.calibration.products import Products
from woqtool.calibration.sensitivity import Observer, sweep
from woqtool.engines.choice import load_float_engine
from woqtool.engines.interface import Engine
from woqtool.engines.torch.engine import RESIDENT_REFERENCE_BYTES
from woqtool.engines.torch.loading import fp32_bytes
from woqtool.evaluation.divergence import Passage, Reference, measure
from woqtool.evaluation.fidelity import default_text, make_windows
from woqtool.quant.grid import Floats, Rows
from woqtool.runtime.options import RuntimeOptions
from woqtool.sources.source import SourceModel

WINDOW_TOKENS = 64
WINDOWS = 8  # A large model gets half as many, since every layer's inputs and gradients are held at once.


class _Use(NamedTuple):
    inputs: Tensor  # [m, k], or an embedding's m row numbers
    gradient: Tensor  # [m, n], or [m, k] for an embedding; in bf16, since the head's is as large as the logits
    effects: Tensor  # [m]: the gradient's dot product with the change that the layer's error makes in its output


class Ranking:
    """Estimates each layer's KL. Layers get the float model's activations, so a fault in one never affects the next."""

    def __init__(self, source: SourceModel) -> None:
        self._source, self._windows = source, _spread_windows(source)
        self._uses: dict[str, list[_Use]] = defaultdict(list)
        self._healthy: list[tuple[str, float, float]] = []  # (name, relative error, KL)
        # The scalar ISA leaves the products to torch, so a faulty kernel can't spoil the activations that test it.
        products = Products(RuntimeOptions(isa="scalar", threads=1).resolve(), torch.device("cpu"))
        network = Network(source, products, len(self._windows[0]), streamed=True)
        windows = dict(enumerate(torch.tensor(self._windows).split(1)))
        sweep(network, windows, [Observer(self._record, ends=network.sites)], "Probing")

    def inputs(self, site: str) -> Floats | None:
        """Returns a layer's real activations. An embedding has none, nor has a layer that the text never reaches."""
        real = [use.inputs for use in self._uses[site] if use.inputs.is_floating_point()]
        return torch.cat(real).numpy() if real else None

    def add(self, site: str, rows: Rows, error: Floats) -> None:
        """Adds the effect of the error in some of a layer's rows."""
        change = torch.from_numpy(np.ascontiguousarray(error))
        for inputs, gradient, effects in self._uses[site]:
            if inputs.is_floating_point():
                effects += ((gradient[:, rows].float() @ change) * inputs).sum(1)
            else:
                assert isinstance(rows, slice)
                here = (inputs >= rows.start) & (inputs < rows.stop)
                effects[here] = (gradient[here] * change[inputs[here] - rows.start]).sum(1)

    def keep(self, sites: Sequence[str], name: str, relative_error: float) -> None:
        """Ranks a healthy tensor under its name in the file. If two tensors share `sites`, the first gets the loss."""
        loss = sum(float(use.effects.square().sum()) / 2 for site in sites for use in self._uses.pop(site, []))
        self._healthy.append((name, relative_error, loss / sum(map(len, self._windows))))

    def layers(self, engine: Engine | None, options: RuntimeOptions) -> list[HealthyLayer]:
        """Returns the healthy layers, the costliest first. Each is estimated alone and to second order, so their sum
        can be far from the model's KL. If there is an engine, they are scaled to add up to the KL that it has."""
        whole = estimated = sum(kl for _, _, kl in self._healthy) or 1
        if engine:
            reference = Reference(load_float_engine(self._source, options, batches_only=True))
            passages = [Passage(window, window, len(window)) for window in self._windows]
            whole = float(measure("Measuring", passages, engine, reference, None).kl.mean())
        ranked = sorted(self._healthy, key=lambda layer: -layer[2])
        return [HealthyLayer(name, error, whole * kl / estimated, kl / estimated) for name, error, kl in ranked]

    def _record(self, site: str, inputs: Tensor, gradient: Tensor) -> None:
        for use in self._uses[site]:
            if torch.equal(use.inputs, inputs):  # The sweep runs a layer that feeds every block once for each block.
                use.gradient.add_(gradient)
                return
        self._uses[site].append(_Use(inputs, gradient.bfloat16(), torch.zeros(len(inputs))))


def _spread_windows(source: SourceModel) -> list[list[int]]:
    """Returns windows of one length from all over the default text."""
    count = WINDOWS // 2 if fp32_bytes(source.specs.values()) > RESIDENT_REFERENCE_BYTES else WINDOWS
    size = min(WINDOW_TOKENS, source.assets.max_context or WINDOW_TOKENS)
    windows = make_windows(default_text(), source.assets.tokenizer, size, None)[:-1]
    return windows[:: max(1, len(windows) // count)][:count]
