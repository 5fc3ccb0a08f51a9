"""The `runtime` stage: does another program compute what the file's decoded weights do in torch?"""

from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch

from woqtool.audit.checkpoint.kernels import noise, product
from woqtool.audit.finding import Finding
from woqtool.audit.rounding import matrix_types, rounded_inputs
from woqtool.audit.tokens import DECODED, decoded_count, sample_tokens, token_error
from woqtool.engines.llama_cpp.engine import LlamaCppEngine
from woqtool.engines.torch.blocks import main_output
from woqtool.engines.torch.decoded_gguf import DecodedEngine
from woqtool.engines.torch.engine import TorchEngine
from woqtool.quant.grid import Floats
from woqtool.runtime.options import Runtime
from woqtool.sources.source import SourceModel
from woqtool.storage.checkpoint.reader import Checkpoint
from woqtool.storage.gguf.reader import GgufFile

# llama.cpp rounds a product's inputs to 8 or 16 bits. The audit measures the effect of that rounding in torch, and
# allows llama.cpp NOISE_FACTOR times that error, plus FLOOR for its 16-bit attention.
NOISE_FACTOR, FLOOR = 2.0, 0.01
PRODUCT_TOLERANCE, LOGITS_TOLERANCE = 0.02, 0.1  # The loaders of transformers compute in 16 bits.
SOUND_FILE = "The file itself is sound: upgrade the runtime, or report this to its makers."


def llama_cpp_findings(file: GgufFile, source: SourceModel, threads: int) -> list[Finding]:
    """Compares llama.cpp with torch. Each block gets llama.cpp's input to it, so an error shows where it is made."""
    engine = LlamaCppEngine(file, threads)
    tokens = sample_tokens(source, engine.max_context)
    outputs, traced = engine.call("trace", tokens, decoded_count(tokens))
    logits = engine.logits(engine.hidden([tokens], [len(tokens)]))
    engine.close()

    decoded = DecodedEngine.of_file(file, threads, streamed=True)
    model, has_experts = decoded.model, any(place.experts for place in decoded.places)

    def both(forced: list[Floats]) -> tuple[list[Floats], list[Floats]]:
        exact = _run(model, tokens, forced)
        with rounded_inputs(model, matrix_types(decoded)):
            return exact, _run(model, tokens, forced)

    names = [*(f"blk.{index}" for index in range(len(outputs))), "output"]
    before = [0, *outputs[:-1], 0]  # a block is judged by what it adds
    steps = zip(names, [*outputs, _centred(traced)], *both(outputs), before, strict=True)
    findings = [finding for step in steps for finding in _compare(*step, has_experts)]
    if not findings:  # Tracing changes how llama.cpp fuses its operations, so an untraced run is compared too.
        exact, rounded = both([])
        findings = _compare("logits", _centred(logits), exact[-1], rounded[-1], 0, has_experts, singles=0)
    return findings


def _compare(
    name: str, actual: Floats, exact: Floats, rounded: Floats, before: Any, has_experts: bool, singles: int = DECODED
) -> list[Finding]:
    """Compares one step. A model with experts is judged by its median token, since rounding reroutes a few tokens."""
    average = np.median if has_experts else np.mean
    error, explained = (token_error(values - before, exact - before, singles, average) for values in (actual, rounded))
    if error <= NOISE_FACTOR * explained + FLOOR:
        return []
    message = f"llama.cpp is {error:.1%} from the decoded weights here, and its rounding explains {explained:.1%}."
    return [Finding(name, "runtime", f"{message} {SOUND_FILE}")]


def _centred(logits: Floats) -> Floats:
    return logits - logits.mean(axis=1, keepdims=True)


@torch.no_grad()
def _run(model: Any, tokens: list[int], forced: list[Floats]) -> list[Floats]:
    """Returns each block's output and then the logits. Each block passes its `forced` value on in place of its own."""
    seen: list[Floats] = []

    def force(values: Floats, _: Any, __: Any, output: Any) -> Any:
        seen.append(main_output(output)[0].numpy())
        hidden = torch.tensor(values)[None]
        return (hidden, *output[1:]) if isinstance(output, tuple) else hidden

    blocks = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    with ExitStack() as hooks:
        for block, values in zip(blocks, forced, strict=False):
            hooks.enter_context(block.register_forward_hook(partial(force, values)))
        logits = model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0]
    return [*seen, _centred(logits.numpy())]


@torch.no_grad()
def transformers_findings(
    engine: TorchEngine, checkpoint: Checkpoint, source: SourceModel, runtime: Runtime
) -> list[Finding]:
    """Compares transformers' linears and logits with those of the decoded weights. `checkpoint` is the import of the
    folder that `engine` has loaded, and `runtime` must compute in fp32."""
    tokens = sample_tokens(source, engine.max_context)
    logits = _centred(engine.logits(engine.hidden([tokens], [len(tokens)])))  # some loaders unpack at the first call
    findings = []
    for name, layer in checkpoint.layers.items():
        if layer.role != "embedding" and source.structure.sites[name].expert is None:
            module, x = engine.model.get_submodule(name), noise(layer.k)
            inputs = torch.tensor(x, dtype=engine.model.dtype)
            actual = (module(inputs) - module(torch.zeros_like(inputs))).float().numpy()
            error = token_error(actual, product(x, checkpoint.weight(name).dequantize()))
            if not error <= PRODUCT_TOLERANCE:
                message = f"In transformers it is {error:.1%} from a float product of the stored values."
                findings.append(Finding(name, "runtime", f"{message} {SOUND_FILE}"))
    decoded = TorchEngine.of_checkpoint(checkpoint, runtime)
    error = token_error(logits, _centred(decoded.logits(decoded.hidden([tokens], [len(tokens)]))))
    if not findings and not error <= LOGITS_TOLERANCE:
        message = f"In transformers they are {error:.1%} from those of the decoded weights."
        findings.append(Finding("logits", "runtime", f"{message} {SOUND_FILE}"))
    return findings
