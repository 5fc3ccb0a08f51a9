"""What a GGUF says of its model: its settings, its sampling defaults and its tokenizer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import gguf

from woqtool.checkpoint import format as fmt
from woqtool.checkpoint.reader import Checkpoint
from woqtool.engine import rope
from woqtool.engine.config_keys import Config
from woqtool.engine.tokenizer import EmbeddedTokenizer
from woqtool.formats.contents import Contents
from woqtool.formats.gguf.architectures import architecture_of, read_settings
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

    def writer(self, file_type: str, vocabulary: int) -> Any:
        """A GGUFWriter that has every key, and no file."""
        writer = gguf.GGUFWriter(None, architecture_of(self.config).name)
        writer.add_name(self.name)
        writer.add_file_type(gguf.LlamaFileType[file_type])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        _add_settings(writer, self.config)
        for key, (theirs, kind) in SAMPLING.items():
            if type(value := self.generation.get(key)) in (int, float):
                getattr(writer, f"add_sampling_{theirs}")(kind(value))
        stops: Any = (self.generation or self.config).get("eos_token_id")
        add_tokenizer(
            writer, self.tokenizer_file, self.tokenizer, vocabulary, stops if type(stops) is list else [stops]
        )
        return writer


def model_keys(config: Config) -> dict[str, Any]:
    """The architecture and its settings, as they would be read back."""
    writer = gguf.GGUFWriter(None, architecture_of(config).name)
    _add_settings(writer, config)
    return {key: entry.value for key, entry in writer.kv_data[0].items()}


def _add_settings(writer: Any, config: Config) -> None:
    settings, rotary = read_settings(config, architecture_of(config)), config.get("rope_parameters") or {}
    for name, value in settings.items():
        getattr(writer, f"add_{name}")(float(value) if name.endswith("_eps") else value)
    if rotary:
        writer.add_rope_dimension_count(settings["key_length"])
        writer.add_rope_freq_base(float(rotary["rope_theta"]))
    if rotary.get("rope_type") in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rotary["rope_type"]))
        writer.add_rope_scaling_factor(float(rotary["factor"]))
    if rotary.get("rope_type") == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rotary[rope.ORIGINAL])
