"""The rest of the `kernel` stage: do the native engine's attention, RoPE, norms and activations match transformers'?

transformers runs the same packed linears, and each of its steps is fed the native engine's own input to that step.
So an error shows where it is made, and nowhere after.
"""

from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch

from woqtool.audit.finding import Finding
from woqtool.audit.tokens import decoded_count, token_error
from woqtool.engines.choice import open_native
from woqtool.engines.native.cpu import NativeEngine
from woqtool.engines.torch.loading import load_checkpoint
from woqtool.families.specs import DecoderConfig
from woqtool.quant.grid import Floats
from woqtool.runtime.options import Runtime
from woqtool.sources.assets import Assets
from woqtool.storage.checkpoint.reader import Checkpoint

# The tolerance is relative to a step's output. A 16-bit KV cache, and the occasional activation that rounds the other
# way, stay under a third of the larger tolerance.
TOLERANCE = {True: 1e-3, False: 3e-2}  # by whether the compute is fp32
CACHE_TOLERANCE = {"fp32": 0, "fp16": 3e-2, "int8": 0.1}  # only attention reads the cache
ATTENTION = "attention, with its norms and RoPE,"


def findings(checkpoint: Checkpoint, config: DecoderConfig, runtime: Runtime, tokens: list[int]) -> list[Finding]:
    decoded = decoded_count(tokens)
    steps, hidden, logits = _trace(open_native(checkpoint, config, runtime, len(tokens)), tokens, decoded)
    model = load_checkpoint(checkpoint, Assets(checkpoint.files(), str(checkpoint.path)), runtime)
    errors: dict[tuple[str, str], float] = {}

    def compare(name: str, what: str, actual: Floats, expected: torch.Tensor, before: Floats | float = 0) -> None:
        errors[name, what] = token_error(actual - before, expected.numpy().reshape(actual.shape) - before, decoded)

    def force(name: str, what: str | None, actual: Floats, _: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        if what:
            compare(name, what, actual, arguments[0])
        return (torch.from_numpy(actual).view(arguments[0].shape), *arguments[1:])

    def after_layer(name: str, actual: Floats, before: Floats, _: Any, __: Any, output: torch.Tensor) -> torch.Tensor:
        compare(name, "MLP, norms and residual sums", actual, output, before)
        return torch.from_numpy(actual).view(output.shape)

    with ExitStack() as hooks, torch.no_grad():
        first = partial(force, config.embedding.name, "embedding and positions", steps[0])
        hooks.enter_context(model.get_submodule(config.layers[0].name).register_forward_pre_hook(first))
        for index, layer in enumerate(config.layers):
            before, attended, after = steps[2 * index : 2 * index + 3]
            block, projection = layer.name, layer.mixer.out.name
            attention = partial(force, projection.rpartition(".")[0], ATTENTION, attended)
            hooks.enter_context(model.get_submodule(projection).register_forward_pre_hook(attention))
            whole_layer = partial(after_layer, block, after, before)
            hooks.enter_context(model.get_submodule(block).register_forward_hook(whole_layer))
        norm = (config.final_norm and config.final_norm.name) or config.embedding.name
        last = partial(force, norm, "final norm", hidden)
        hooks.enter_context(model.get_output_embeddings().register_forward_pre_hook(last))
        expected = model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0, -len(logits) :]
        compare((config.head or config.embedding).name, "logits", logits, expected)
    tolerance = TOLERANCE[runtime.compute == "fp32"]
    in_attention = max(tolerance, CACHE_TOLERANCE[runtime.kv_cache])
    message = "The native engine's {} came out {:.1%} from transformers', on its input. Try --engine torch."
    return [
        Finding(name, "kernel", message.format(what, error))
        for (name, what), error in errors.items()
        if not error <= (in_attention if what == ATTENTION else tolerance)
    ]


def _trace(engine: NativeEngine, tokens: list[int], decoded: int) -> tuple[list[Floats], Floats, Floats]:
    """Returns the traced steps as [tokens, width] each, the head's input, and the last tokens' logits."""
    cache = engine.decoder.new_cache(len(tokens))
    cache.is_long = engine.is_long(len(tokens))
    calls = []
    for part in (tokens[:-decoded], *([token] for token in tokens[-decoded:])):
        hidden = np.empty((len(part), engine.decoder.head_shape[1]), np.float32)
        seen = engine.decoder.forward([(cache, part, len(part))], hidden, traced=True)
        calls.append([*(values.reshape(len(part), -1) for values in seen), hidden])
    *steps, hidden = (np.concatenate(step) for step in zip(*calls, strict=True))
    return steps, hidden, engine.logits(hidden[-2 * decoded :])
