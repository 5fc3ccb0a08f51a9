"""Chooses and loads an engine. torch is imported only for the torch engine."""

from typing import TYPE_CHECKING

from woqtool.base.errors import InputError, Unsupported
from woqtool.base.progress import notice
from woqtool.engines.interface import Engine
from woqtool.engines.native.config import read_decoder_config
from woqtool.engines.native.cpu import NativeEngine
from woqtool.engines.native.sycl import DeviceEngine
from woqtool.engines.native.weights import CheckpointWeights, Weights
from woqtool.families.specs import DecoderConfig
from woqtool.runtime.options import Runtime, RuntimeOptions
from woqtool.storage.checkpoint.format import RESOLVED_TOKENIZER
from woqtool.storage.checkpoint.reader import Checkpoint

if TYPE_CHECKING:
    from woqtool.engines.torch.engine import TorchEngine
    from woqtool.sources.source import SourceModel
    from woqtool.storage.gguf.reader import GgufFile


def native_config(checkpoint: Checkpoint, options: RuntimeOptions) -> DecoderConfig | None:
    """Returns the native engine's config for the checkpoint, or None if the torch engine is to run it."""
    if options.engine == "torch":
        return None
    if options.engine not in ("auto", "native"):
        raise InputError(
            f"{options.engine} can't run {checkpoint.path}. Leave out --engine, or use `woq export` first."
        )
    try:
        if RESOLVED_TOKENIZER not in checkpoint.extents and "tokenizer_config.json" in checkpoint.file_names():
            raise Unsupported("a tokenizer that only transformers can run")
        config = read_decoder_config(checkpoint)
        require_decoder(config, options)
        return config
    except Unsupported as lack:
        if options.engine == "native":
            raise InputError(f"The native engine doesn't know {lack}. Use --engine torch.") from None
        where = "" if options.device == "cpu" else f", with only its linears on {options.device}"
        notice(f"The torch engine runs this model{where}, since the native engine doesn't know {lack}.")
        return None


def require_decoder(config: DecoderConfig, options: RuntimeOptions) -> None:
    if options.device != "cpu" and (feature := config.beyond_plain_attention()):
        raise Unsupported(f"{feature} on a SYCL device")


def open_weights(weights: Weights, runtime: Runtime, context: int | None, caches_panels: bool = False) -> NativeEngine:
    if runtime.device == "cpu":
        return NativeEngine(weights, runtime, caches_panels)
    return DeviceEngine(weights, runtime, context)


def open_native(checkpoint: Checkpoint, config: DecoderConfig, runtime: Runtime, context: int | None) -> NativeEngine:
    return open_weights(CheckpointWeights(checkpoint, config), runtime, context)


def load_checkpoint_engine(
    checkpoint: Checkpoint, options: RuntimeOptions, for_generation: bool = False
) -> "NativeEngine | TorchEngine":
    """`for_generation` maps the native engine's panels from the cache. Evaluation always reads the file itself."""
    if config := native_config(checkpoint, options):
        require_context(options, config.context, str(checkpoint.path))
        return open_weights(CheckpointWeights(checkpoint, config), options.resolve(), options.context, for_generation)
    require_no_kv_dtype(options, str(checkpoint.path))
    from woqtool.engines.torch.engine import TorchEngine

    engine = TorchEngine.of_checkpoint(checkpoint, options.resolve())
    require_context(options, engine.max_context, engine.label)
    return engine


def load_for_generation(file: "Checkpoint | GgufFile", options: RuntimeOptions) -> Engine:
    """Loads a model of either format as `generate`, `chat`, `serve` and `bench model` run it."""
    if isinstance(file, Checkpoint):
        return load_checkpoint_engine(file, options, for_generation=True)
    from woqtool.engines.gguf_choice import load_gguf_engine

    return load_gguf_engine(file, options, for_generation=True)


def load_float_engine(source: "SourceModel", options: RuntimeOptions, batches_only: bool = False) -> Engine:
    from woqtool.engines.torch.engine import TorchEngine

    require_context(options, source.assets.max_context, source.label)
    return TorchEngine.of_float(source, options.resolve().threads, batches_only)


def require_no_kv_dtype(options: RuntimeOptions, label: str) -> None:
    if options.kv_dtype != "auto":
        raise InputError(f"--kv-dtype is for the native engine, which won't run {label}. Leave it out.")


def require_context(options: RuntimeOptions, limit: int | None, label: str) -> None:
    if options.context and limit and options.context > limit:
        raise InputError(f"--context is {options.context}, and {label} takes at most {limit} tokens.")
