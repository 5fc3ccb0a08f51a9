"""The metadata that woq writes in a GGUF: the model's hyperparameters, sampling defaults and tokenizer."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import gguf

from woqtool.base.progress import notice
from woqtool.base.text import json_in
from woqtool.families.config_keys import language_model
from woqtool.storage.checkpoint import format as fmt
from woqtool.storage.checkpoint.reader import Checkpoint
from woqtool.storage.gguf.mtp import with_mtp
from woqtool.storage.gguf.sampling import sampling_keys, sampling_limits
from woqtool.storage.gguf.settings import GgufModel, describe
from woqtool.storage.gguf.token_keys import SourceVocabulary
from woqtool.storage.gguf.token_limits import other_limits, splitting_limits
from woqtool.tokenization.embedded import EmbeddedTokenizer


@dataclass(frozen=True)
class Description:
    name: str
    config: dict[str, Any]  # as transformers resolved it
    generation: dict[str, Any]
    tokenizer_file: dict[str, Any]
    tokenizer: EmbeddedTokenizer
    licence: str | None = None
    base_model: str | None = None  # its id on the Hub
    has_mtp: bool = False  # whether the file has a block for multi-token prediction
    _token_keys: dict[int, dict[str, Any]] = field(default_factory=dict)  # by the number of the embedding's rows

    @classmethod
    def of_checkpoint(cls, checkpoint: Checkpoint) -> "Description":
        resolved = checkpoint.resolved
        generation = checkpoint.json_file(fmt.FILES + "generation_config.json")
        tokenizer = checkpoint.tokenizer()
        return cls(checkpoint.source_name, resolved("config.json"), generation, resolved("tokenizer.json"), tokenizer)

    @classmethod
    def of_files(cls, name: str, embedded: Mapping[str, bytes]) -> "Description":
        """Describes a model from its published and resolved files, under the names that a checkpoint gives them."""
        files, resolved = (
            {key.removeprefix(prefix): data for key, data in embedded.items() if key.startswith(prefix)}
            for prefix in (fmt.FILES, fmt.RESOLVED)
        )
        generation = json_in(files, "generation_config.json", name)
        config, described = json_in(resolved, "config.json"), json_in(resolved, "tokenizer.json")
        return cls(name, config, generation, described, EmbeddedTokenizer(name, files, resolved))

    @cached_property
    def described(self) -> GgufModel:
        return describe(self.config)

    @cached_property
    def stops(self) -> list[int]:
        """The tokens that end an answer: the tokenizer's EOS, and then those of the generation config."""
        homes = (self.generation, self.config, language_model(self.config))
        stated: Any = next((home["eos_token_id"] for home in homes if home.get("eos_token_id") is not None), [])
        stops = [self.tokenizer.eos_token_id, *(stated if isinstance(stated, list) else [stated])]
        return list(dict.fromkeys(token for token in stops if type(token) is int and token >= 0))

    def vocabulary(self, architecture: str, size: int) -> SourceVocabulary:
        return SourceVocabulary(self.name, architecture, self.tokenizer_file, self.tokenizer, size, self.stops)

    def writer(self, file_type: str, vocabulary: int) -> Any:
        """Returns a GGUFWriter that has every key, and no file. `vocabulary` is the number of the embedding's rows."""
        architecture = self.described.architecture.name
        writer = gguf.GGUFWriter(None, architecture)
        writer.add_file_type(gguf.LlamaFileType[file_type])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        if self.licence:
            writer.add_license(self.licence)
        if self.base_model:
            writer.add_base_model_count(1)
            writer.add_base_model_name(0, self.base_model.partition("/")[2])
            writer.add_base_model_organization(0, self.base_model.partition("/")[0])
            writer.add_base_model_repo_url(0, f"https://huggingface.co/{self.base_model}")
        settings = with_mtp(self.described.settings) if self.has_mtp else self.described.settings
        add_keys(writer, {f"{architecture}.{key}": value for key, value in settings.items()})
        for key, value in sampling_keys(self.generation).items():  # These keys' integers are signed.
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        if vocabulary not in self._token_keys:
            source = self.vocabulary(architecture, vocabulary)
            self._token_keys[vocabulary] = source.keys
            splitting = [limit.notice for limit in splitting_limits(source)]
            for message in (*other_limits(source), *splitting, *sampling_limits(self.generation)):
                notice(message)
        add_keys(writer, self._token_keys[vocabulary])
        return writer


def add_keys(writer: Any, keys: Mapping[str, Any]) -> None:
    for key, value in keys.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
