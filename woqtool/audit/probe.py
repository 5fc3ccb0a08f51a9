"""One pass of real text through the float model, for each layer's inputs and for how much its outputs matter."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from woqtool.base.progress import progress
from woqtool.engines.torch.engine import RESIDENT_REFERENCE_BYTES
from woqtool.engines.torch.loading import fp32_bytes, load_float
from woqtool.evaluation.fidelity import default_text, make_windows
from woqtool.sources.source import SourceModel

LOGITS_PER_PASS = 1 << 24
WINDOW_TOKENS = 64
WINDOWS = 8  # half as many for a large model, whose activations are all held at once


@dataclass
class Use:
    """One call of a layer."""

    inputs: torch.Tensor  # [tokens, k]; for an embedding, [tokens] ids
    output_norm: float
    gradient: torch.Tensor | None = None  # [tokens, n]; for an embedding, [tokens, k]

    def keep(self, gradient: torch.Tensor) -> None:
        self.gradient = gradient.reshape(-1, gradient.shape[-1]).bfloat16()  # the head's is as large as the logits


def probe_windows(source: SourceModel, count: int) -> list[list[int]]:
    """Of one length, and from all over the default text."""
    size = min(WINDOW_TOKENS, source.assets.max_context or WINDOW_TOKENS)
    windows = make_windows(default_text(), source.assets.tokenizer, size, None)[:-1]
    return windows[:: max(1, len(windows) // count)][:count]


def probe(source: SourceModel) -> tuple[dict[str, list[Use]], list[list[int]]]:
    """Each site's uses, and the text.

    The gradient is that of the log-probability of tokens drawn from the model itself. Its square is the Fisher
    information, so a change d in a layer's output costs a KL of about (gradient . d)^2 / 2.
    """
    large = fp32_bytes(source.specs.values()) > RESIDENT_REFERENCE_BYTES
    model = load_float(
        source, streamed=large or any(site.expert is not None for site in source.structure.sites.values())
    )
    windows = probe_windows(source, WINDOWS // 2 if large else WINDOWS)
    uses: dict[str, list[Use]] = {name: [] for name in source.structure.sites}

    def record(name: str, _: Any, arguments: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
        x = arguments[0].detach()
        use = Use(x.reshape(-1, x.shape[-1]) if x.is_floating_point() else x.reshape(-1), float(output.detach().norm()))
        uses[name].append(use)
        output = output if output.requires_grad else output.detach().requires_grad_()
        output.register_hook(use.keep)
        return output.clone()  # the model may go on to change it in place

    for site in source.structure.sites.values():
        for name in (site.name, *site.tied):
            model.get_submodule(name).register_forward_hook(partial(record, site.name))
    random, vocabulary = torch.Generator().manual_seed(0), model.get_output_embeddings().weight.shape[0]
    at_once = max(1, LOGITS_PER_PASS // (vocabulary * len(windows[0])))
    with torch.enable_grad(), progress("Probing", len(windows)) as advance:
        for ids in torch.tensor(windows).split(at_once):
            logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits.flatten(0, 1)
            drawn = torch.multinomial(logits.detach().softmax(-1), 1, generator=random)
            torch.nn.functional.cross_entropy(logits, drawn[:, 0], reduction="sum").backward()
            advance(len(ids))
    return uses, windows


class LossEstimate:
    """The KL that one layer's error causes, summed over the probe's tokens. Takes the error in runs of rows."""

    def __init__(self, uses: list[Use]) -> None:
        self._uses = [(use, use.gradient) for use in uses if use.gradient is not None]
        self._effects = [torch.zeros(len(use.inputs)) for use, _ in self._uses]
        self._looked_up = [0.0] * len(self._uses)

    def add(self, rows: Any, source: NDArray[np.float32], error: NDArray[np.float32]) -> None:
        change = torch.from_numpy(np.ascontiguousarray(error))
        for index, ((use, gradient), effect) in enumerate(zip(self._uses, self._effects, strict=True)):
            if use.inputs.is_floating_point():
                effect += ((gradient[:, rows].float() @ change) * use.inputs).sum(1)
            else:
                here = (use.inputs >= rows.start) & (use.inputs < rows.stop)
                local = use.inputs[here] - rows.start
                effect[here] = (gradient[here] * change[local]).sum(1)
                self._looked_up[index] += float(np.square(source[local.numpy()]).sum())

    @property
    def total(self) -> float:
        # Some embeddings scale what they look up.
        gains = [
            use.output_norm**2 / size if size else 1 for (use, _), size in zip(self._uses, self._looked_up, strict=True)
        ]
        return sum(gain * float(effect.square().sum()) / 2 for gain, effect in zip(gains, self._effects, strict=True))
