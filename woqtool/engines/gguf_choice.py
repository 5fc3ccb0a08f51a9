"""Chooses and loads a GGUF's engine. What the native engine doesn't know goes to llama.cpp, with a notice."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property

from woqtool.base.errors import InputError, Lacking, Unsupported
from woqtool.base.progress import notice
from woqtool.engines.choice import open_weights, require_context, require_decoder, require_no_kv_dtype
from woqtool.engines.interface import Engine
from woqtool.engines.llama_cpp.engine import LlamaCppEngine
from woqtool.engines.native.gguf_weights import GgufWeights
from woqtool.runtime.options import RuntimeOptions
from woqtool.runtime.versions import require_llama_cpp
from woqtool.storage.gguf.reader import GgufFile
from woqtool.storage.gguf.vocabulary import GgufTokenizer


class _ChattingLlamaCpp(LlamaCppEngine):
    """llama.cpp, with a tokenizer that can keep a message's text from becoming special tokens."""

    @cached_property
    def tokenizer(self) -> GgufTokenizer:
        with suppress(Unsupported):
            if not self._vocabulary.unknown_keys:
                return self._vocabulary.rebuilt()
        return super().tokenizer.for_chats(self._vocabulary)


def load_gguf_engine(file: GgufFile, options: RuntimeOptions, for_generation: bool = False) -> Engine:
    """The engine `auto` is the native one here. `for_generation` maps its panels from the cache."""
    if options.engine == "transformers":
        raise InputError(f"transformers can't run {file.label}. Its --engine is: auto, native, llama.cpp, torch.")
    if options.engine in ("auto", "native") and (weights := _native_weights(file, options)):
        require_context(options, weights.config.context, file.label)
        return open_weights(weights, options.resolve(), options.context, for_generation)
    require_no_kv_dtype(options, file.label)
    if options.engine != "auto" and options.device != "cpu":
        raise InputError(f"{options.engine} runs a GGUF on the CPU. Leave out --device.")
    file.verify()
    threads = options.resolve().threads
    engine: Engine
    if options.engine == "torch":
        engine = _decoded(file, threads)
    else:
        engine = (_ChattingLlamaCpp if for_generation else LlamaCppEngine)(file, threads)
    require_context(options, engine.max_context, file.label)
    return engine


@contextmanager
def known_to(engine: str, label: str) -> Iterator[None]:
    """Turns a feature that the named engine lacks into a refusal."""
    try:
        yield
    except Unsupported as lack:
        raise InputError(
            f"The {engine} engine can't run {label}: it doesn't know {lack}. Use --engine llama.cpp."
        ) from None


def _native_weights(file: GgufFile, options: RuntimeOptions) -> GgufWeights | None:
    """Returns None, after a notice, if llama.cpp is to run the file instead."""
    with known_to("native", file.label):
        try:
            weights = GgufWeights(file, options.device)
            require_decoder(weights.config, options)
            return weights
        except Unsupported as lack:
            if options.engine == "native":
                raise
            try:
                require_llama_cpp()
            except Lacking:
                raise InputError(
                    f"The native engine can't run {file.label}: it doesn't know {lack}. "
                    "Run `pip install llama-cpp-python`, and woq will run the file on llama.cpp."
                ) from None
            where = "" if options.device == "cpu" else " on the CPU"
            notice(f"llama.cpp runs this model{where}, since the native engine doesn't know {lack}.")
            return None


def _decoded(file: GgufFile, threads: int) -> Engine:
    from woqtool.engines.torch.decoded_gguf import DecodedEngine

    with known_to("torch", file.label):
        engine = DecodedEngine.of_file(file, threads)
        engine.tokenizer  # noqa: B018 (it may be unknown too)
    return engine
