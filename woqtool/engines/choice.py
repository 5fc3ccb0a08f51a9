"""Chooses and loads an engine. torch is imported only for the torch engine."""

from typing import TYPE_CHECKING

from woqtool.base.errors import InputError, Unsupported
from woqtool.base.progress import notice
from woqtool.engines.interface import Engine
from woqtool.engines.native.config import read_decoder_config
from woqtool.engines.native.cpu import NativeEngine
from woqtool.engines.native.sycl import DeviceEngine
from woqtool.families.specs import DecoderConfig
from woqtool.runtime.options import Runtime, RuntimeOptions
from woqtool.storage.checkpoint.format import RESOLVED_TOKENIZER
from woqtool.storage.checkpoint.reader import Checkpoint

if TYPE_CHECKING:
    from woqtool.engines.torch.engine import TorchEngine
    from woqtool.sources.source import SourceModel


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
        if options.device != "cpu" and (feature := config.beyond_plain_attention()):
            raise Unsupported(f"{feature} on a SYCL device")
        return config
    except Unsupported as lack:
        if options.engine == "native":
            raise InputError(f"The native engine doesn't know {lack}. Use --engine torch.") from None
        where = "" if options.device == "cpu" else f", with only its linears on {options.device}"
        notice(f"The torch engine runs this model{where}, since the native engine doesn't know {lack}.")
        return None


def open_native(checkpoint: Checkpoint, config: DecoderConfig, runtime: Runtime, context: int | None) -> NativeEngine:
    if runtime.device == "cpu":
        return NativeEngine(checkpoint, config, runtime)
    return DeviceEngine(checkpoint, config, runtime, context)


def load_checkpoint_engine(checkpoint: Checkpoint, options: RuntimeOptions) -> "NativeEngine | TorchEngine":
    if config := native_config(checkpoint, options):
        require_context(options, config.context, str(checkpoint.path))
        return open_native(checkpoint, config, options.resolve(), options.context)
    require_no_kv_dtype(options, str(checkpoint.path))
    from woqtool.engines.torch.engine import TorchEngine

    engine = TorchEngine.of_checkpoint(checkpoint, options.resolve())
    require_context(options, engine.max_context, engine.label)
    return engine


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
