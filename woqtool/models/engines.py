"""Chooses and loads an engine. torch is imported only if it is the one chosen."""

from typing import TYPE_CHECKING

from woqtool.checkpoint.reader import Checkpoint
from woqtool.engine.blueprint import Blueprint, read_blueprint
from woqtool.engine.device_engine import DeviceEngine
from woqtool.engine.families import Unsupported
from woqtool.engine.interface import Engine
from woqtool.engine.native_engine import NativeEngine
from woqtool.engine.runtime import Runtime, RuntimeOptions
from woqtool.engine.tokenizer import RESOLVED_TOKENIZER
from woqtool.errors import InputError
from woqtool.progress import notice

if TYPE_CHECKING:
    from woqtool.models.source import SourceModel


def native_blueprint(checkpoint: Checkpoint, options: RuntimeOptions) -> Blueprint | None:
    """None if the torch engine is to run this checkpoint."""
    if options.engine == "torch":
        return None
    try:
        if RESOLVED_TOKENIZER not in checkpoint.extents and "tokenizer_config.json" in checkpoint.file_names():
            raise Unsupported("a tokenizer that only transformers can run")
        return read_blueprint(checkpoint)
    except Unsupported as feature:
        if options.engine == "native":
            raise InputError(f"The native engine doesn't know {feature}. Use --engine torch.") from None
        where = "" if options.device == "cpu" else f", with only its linears on {options.device}"
        notice(f"The torch engine runs this model{where}, since the native engine doesn't know {feature}.")
        return None


def open_native(checkpoint: Checkpoint, blueprint: Blueprint, runtime: Runtime, context: int | None) -> NativeEngine:
    if runtime.device == "cpu":
        return NativeEngine(checkpoint, blueprint, runtime)
    return DeviceEngine(checkpoint, blueprint, runtime, context)


def load_checkpoint_engine(checkpoint: Checkpoint, options: RuntimeOptions) -> Engine:
    if blueprint := native_blueprint(checkpoint, options):
        _require_context(options, blueprint.context, str(checkpoint.path))
        return open_native(checkpoint, blueprint, options.resolve(), options.context)
    from woqtool.models.torch_engine import TorchEngine

    engine = TorchEngine.of_checkpoint(checkpoint, options.resolve())
    _require_context(options, engine.max_context, engine.label)
    return engine


def load_float_engine(source: "SourceModel", options: RuntimeOptions, batches_only: bool = False) -> Engine:
    from woqtool.models.torch_engine import TorchEngine

    _require_context(options, source.assets.max_context, source.label)
    return TorchEngine.of_float(source, options.resolve().threads, batches_only)


def _require_context(options: RuntimeOptions, limit: int | None, label: str) -> None:
    if options.context and limit and options.context > limit:
        raise InputError(f"--context is {options.context}, and {label} takes at most {limit} tokens.")
