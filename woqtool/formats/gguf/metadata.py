"""What a GGUF says of its model: its settings, its sampling defaults and its tokenizer."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import gguf

from woqtool.checkpoint import format as fmt
from woqtool.checkpoint.reader import Checkpoint
from woqtool.engine.tokenizer import EmbeddedTokenizer
from woqtool.formats.contents import Contents
from woqtool.formats.gguf.settings import GgufModel, describe
from woqtool.formats.gguf.tokenizer import add_tokenizer
from woqtool.text import parse_json

# From a generation config's key to GGUF's general.sampling.*, and its type there.
SAMPLING: dict[str, tuple[str, type]] = {
    "temperature": ("temp", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "repetition_penalty": ("penalty_repeat", float),
}


@dataclass(frozen=True)
class Description:
    name: str
    config: dict[str, Any]  # resolved
    generation: dict[str, Any]
    tokenizer_file: dict[str, Any]
    tokenizer: EmbeddedTokenizer

    @classmethod
    def of_checkpoint(cls, checkpoint: Checkpoint) -> "Description":
        resolved = Contents.of(checkpoint).resolved
        generation = checkpoint.json_file(fmt.FILES + "generation_config.json")
        tokenizer = EmbeddedTokenizer.of(checkpoint)
        return cls(checkpoint.source_name, resolved("config.json"), generation, resolved("tokenizer.json"), tokenizer)

    @classmethod
    def of_files(cls, name: str, embedded: Mapping[str, bytes]) -> "Description":
        """From the files that a checkpoint would embed."""
        files, resolved = (
            {key.removeprefix(prefix): data for key, data in embedded.items() if key.startswith(prefix)}
            for prefix in (fmt.FILES, fmt.RESOLVED)
        )
        generation = parse_json(files.get("generation_config.json", b"{}"), f"generation_config.json of {name}")
        config, described = (parse_json(resolved.get(key, b"{}"), key) for key in ("config.json", "tokenizer.json"))
        return cls(name, config, generation, described, EmbeddedTokenizer(name, files, resolved))

    @cached_property
    def described(self) -> GgufModel:
        return describe(self.config)

    def writer(self, file_type: str, vocabulary: int) -> Any:
        """A GGUFWriter that has every key, and no file."""
        architecture = self.described.architecture.name
        writer = gguf.GGUFWriter(None, architecture)
        writer.add_name(self.name)
        writer.add_file_type(gguf.LlamaFileType[file_type])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in self.described.settings.items():
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(f"{architecture}.{key}", value, kind)
        for key, (theirs, convert) in SAMPLING.items():
            if type(value := self.generation.get(key)) in (int, float):
                getattr(writer, f"add_sampling_{theirs}")(convert(value))
        stops: Any = (self.generation or {**self.described.config, **self.config}).get("eos_token_id")
        add_tokenizer(
            writer, self.tokenizer_file, self.tokenizer, vocabulary, stops if type(stops) is list else [stops]
        )
        return writer
