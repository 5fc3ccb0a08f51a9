"""A model's small files, as transformers' config, tokenizer and generation settings. No code in them is run.
transformers is imported where it is used, because its config classes import torch. See resolver.py."""

import codecs
import copy
import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from woqtool.base.advice import quantized_refusal, take_declaration
from woqtool.base.errors import InputError, WoqError, first_line
from woqtool.base.overrides import overridden
from woqtool.base.progress import notice
from woqtool.base.text import json_in, parse_json, to_json
from woqtool.families import rope
from woqtool.families.config_keys import unknown_keys
from woqtool.families.decoder import MAX_LAYERS
from woqtool.families.table import FAMILIES
from woqtool.locations.limits import FILE_NAME
from woqtool.locations.model_files import CONFIG, VOCABULARY_FILES, matching
from woqtool.sources.tokenizer import VARIED_TEXT, load_tokenizer
from woqtool.storage.checkpoint import format as fmt
from woqtool.tokenization.chat import chat_templates

MAX_CONFIG_BYTES = 10_000_000
MAX_CONFIG_DEPTH = 16
SEES_AHEAD = ("cpmant", "xlnet")  # transformers lists these as causal, yet a position attends to later ones.
OTHER_HEADS = ("Classification", "QuestionAnswering")
LAYER_COUNT_KEYS = (
    "num_hidden_layers",
    "n_layer",
    "n_layers",
    "num_layers",
    "decoder_layers",
    "num_blocks",
    "depth",
)


class Assets:
    """Raises InputError for a config that isn't of a causal language model that transformers implements itself."""

    def __init__(self, files: Mapping[str, bytes], label: str) -> None:
        self.files = files
        self.label = label
        self.class_name = self._choose_class()

    @cached_property
    def config(self) -> Any:
        import transformers

        if declared := take_declaration(copy.deepcopy(self._raw)):
            raise quantized_refusal(self.label, declared)
        model_type = self._raw.get("model_type")
        if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
            if "auto_map" in self._raw:
                raise self._remote_code()
            raise InputError(
                f"transformers {transformers.__version__} doesn't know the model type {model_type!r} of "
                f"{self.label}. Check its {CONFIG}, or upgrade transformers."
            )
        with self._unpacked(CONFIG) as folder:
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        config.name_or_path = ""
        if config.model_type == "rwkv":  # RWKV would rescale its weights in place, which fp32 doesn't need.
            config.rescale_every = 0
        return config

    @cached_property
    def text_config(self) -> Any:
        return self.config.get_text_config()

    @cached_property
    def model_class(self) -> Any:
        import transformers
        from transformers.utils import import_utils

        # Importing GPT-Neo makes transformers look for a flash-attention kernel on the Hub, and load it.
        with overridden(import_utils, "is_flash_attn_kernel_fallback_available", lambda *_, **__: False):
            return getattr(transformers, self.class_name)

    @property
    def has_tokenizer(self) -> bool:
        return bool(matching(self.files, VOCABULARY_FILES))

    @cached_property
    def tokenizer(self) -> Any:
        """transformers' tokenizer, made to give the published one's ids, with the chat template from any file."""
        return self._tokenizer[0]

    def tokenizer_files(self) -> dict[str, bytes]:
        """Returns the files that an export must add or replace for stock transformers to give woq's ids and prompts."""
        if not self.has_tokenizer:
            return {}
        tokenizer, corrected = self._tokenizer
        if not corrected:
            return {}
        settings = json_in(self.files, "tokenizer_config.json")
        settings |= tokenizer.special_tokens_map | {"tokenizer_class": "PreTrainedTokenizerFast"}
        files = {"tokenizer.json": tokenizer.backend_tokenizer.to_str(), "tokenizer_config.json": to_json(settings)}
        for name, template in chat_templates(self.files).items():
            files["chat_template.jinja" if name == "default" else f"additional_chat_templates/{name}.jinja"] = template
        written = {name: text.encode() for name, text in files.items() if FILE_NAME.fullmatch(name)}
        stock = self.stock_tokenizer(written)  # For some model types, AutoTokenizer insists on its own class.
        if stock.encode(VARIED_TEXT) != tokenizer.encode(VARIED_TEXT):
            notice(
                f"AutoTokenizer makes a {type(stock).__name__} of this export, which splits text otherwise than the "
                "published tokenizer.json. Load it with PreTrainedTokenizerFast."
            )
        return written

    def stock_tokenizer(self, more_files: Mapping[str, bytes] | None = None) -> Any:
        import transformers

        with self._unpacked("the tokenizer", more_files) as folder:
            return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False)

    @cached_property
    def _tokenizer(self) -> tuple[Any, bool]:
        """The tokenizer, and whether it differs from the one that stock transformers makes."""
        if not self.has_tokenizer:  # transformers would make an empty tokenizer.
            raise InputError(f"{self.label} has no tokenizer files. Save the tokenizer beside the float model.")
        with self._unpacked("the tokenizer") as folder:
            return load_tokenizer(Path(folder), self.config, self.files)

    def generation_config(self) -> Any | None:
        import transformers

        if "generation_config.json" not in self.files:
            return None
        with self._unpacked("generation_config.json") as folder:
            return transformers.GenerationConfig.from_pretrained(folder)

    def sampling_config(self) -> dict[str, Any]:
        """Returns the generation settings that transformers gives the loaded model, apart from its own defaults."""
        import transformers

        config = self.generation_config() or transformers.GenerationConfig.from_model_config(self.config)
        return config.to_diff_dict()

    @cached_property
    def config_with_defaults(self) -> dict[str, Any]:
        return json.loads(self.config.to_json_string(use_diff=False))

    @cached_property
    def resolved_config(self) -> dict[str, Any]:
        """The config with its defaults filled in, without unknown keys that prove to change nothing."""
        config = self.config_with_defaults
        if (family := FAMILIES.get(config["model_type"])) and not unknown_keys(config, family.known_keys):
            return config
        from woqtool.sources.idle_keys import without_idle_keys  # This imports torch.

        return without_idle_keys(config, type(self.config), self.model_class)

    @cached_property
    def resolved_tokenizer(self) -> bytes | None:
        """The tokenizer as one tokenizer.json, or None if the `tokenizers` library can't represent it."""
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        return backend.to_str().encode() if backend else None

    def note_fp32(self) -> None:
        """Does nothing: transformers sets the config's dtype to fp32 when it builds the model. See ChildAssets."""

    def embedded(self) -> dict[str, bytes]:
        """Returns the files that a checkpoint stores, by tensor name: the source's own, and the resolved config and
        tokenizer for readers without transformers."""
        files = {fmt.FILES + name: data for name, data in self.files.items()}
        files[fmt.RESOLVED + CONFIG] = f"{json.dumps(self.resolved_config, indent=2, sort_keys=True)}\n".encode()
        if self.has_tokenizer and self.resolved_tokenizer:
            files[fmt.RESOLVED + "tokenizer.json"] = self.resolved_tokenizer
        return files

    @property
    def max_context(self) -> int | None:
        keys = ("max_position_embeddings", "n_positions", "max_seq_len", "n_ctx")
        stated = next((value for key in keys if (value := getattr(self.text_config, key, None)) and value > 0), None)
        return stated and rope.context(getattr(self.text_config, "rope_parameters", None), stated)

    @property
    def kv_values(self) -> int:
        """The approximate number of values that one token adds to the KV cache."""
        config = self.text_config
        if config.is_heterogeneous:
            return sum(map(_layer_kv_values, config.per_layer_config))
        return _layer_kv_values(config) * getattr(config, "num_hidden_layers", 32)

    @contextmanager
    def _unpacked(self, what: str, more: Mapping[str, bytes] | None = None) -> Iterator[str]:
        """Yields a temporary folder of the files, since transformers reads only folders. Byte order marks, which it
        can't parse, are removed. An error in the block becomes an InputError about `what`."""
        with tempfile.TemporaryDirectory(prefix="woq-") as folder:
            for name, data in {**self.files, **(more or {}), CONFIG: json.dumps(self._raw).encode()}.items():
                path = Path(folder, name)
                path.parent.mkdir(exist_ok=True)
                path.write_bytes(data.removeprefix(codecs.BOM_UTF8))
            try:
                yield folder
            except WoqError:
                raise
            except Exception as error:
                reason = first_line(error).replace(folder, self.label)
                raise InputError(f"transformers can't load {what} of {self.label}: {reason}.") from error

    @cached_property
    def _raw(self) -> dict[str, Any]:
        """The config as JSON, once it is safe to give to transformers."""
        text = self.files.get(CONFIG, b"")
        if len(text) > MAX_CONFIG_BYTES:
            raise InputError(f"{CONFIG} of {self.label} is over the limit of {MAX_CONFIG_BYTES:,} bytes.")
        return self._without_code(parse_json(text, f"{CONFIG} of {self.label}"))

    def _without_code(self, config: dict[str, Any], depth: int = 0) -> dict[str, Any]:
        """Drops the keys by which a config can make transformers download and run a kernel, and checks sizes."""
        if depth > MAX_CONFIG_DEPTH:
            raise InputError(f"{CONFIG} of {self.label} is nested deeper than the limit of {MAX_CONFIG_DEPTH}.")
        for key in LAYER_COUNT_KEYS:
            if isinstance(config.get(key), int) and config[key] > MAX_LAYERS:
                raise InputError(f"{CONFIG} of {self.label} sets {key} to {config[key]}; the limit is {MAX_LAYERS}.")
        return {
            key: self._without_code(value, depth + 1) if isinstance(value, dict) else value
            for key, value in config.items()
            if "_implementation" not in key and key not in ("use_kernels", "kernel_config", "configuration_files")
        }

    def _remote_code(self) -> InputError:
        return InputError(
            f"{self.label} asks for remote code (auto_map in its {CONFIG}), which woq never runs. "
            "Use a version of the model that transformers supports itself."
        )

    def _choose_class(self) -> str:
        """Returns the name of transformers' class for the model. Raises unless it is a causal language model."""
        from transformers.models.auto.modeling_auto import (
            MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
            MODEL_FOR_MASKED_LM_MAPPING_NAMES,
            MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
        )

        config, model_type = self.config, self.config.model_type
        name = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type)
        if self.text_config is not config:  # A multimodal model needs the class that has its towers too.
            name = MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES.get(model_type, name)
        saved_as = str((config.architectures or [model_type])[0])
        other_head = "For" in saved_as and not saved_as.endswith(("CausalLM", "ConditionalGeneration"))
        is_decoder = getattr(config, "is_decoder", False) or getattr(config, "causal", False)
        encoder = model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not is_decoder
        sees_ahead = encoder or model_type in SEES_AHEAD or getattr(config, "is_encoder_decoder", False)
        if name is None or other_head or sees_ahead:
            raise InputError(
                f"{self.label} is a {saved_as}, not a causal language model. "
                "Give a decoder-only model, such as GPT-2 or Llama."
            )
        auto_map = self._raw.get("auto_map")
        if isinstance(auto_map, dict):  # Code for other heads, such as a classifier's, is never needed.
            auto_map = {key: path for key, path in auto_map.items() if not key.endswith(OTHER_HEADS)}
        if auto_map:
            # Models that transformers has adopted often still point to their old copy of the same class.
            paths = auto_map.values() if isinstance(auto_map, dict) else ()
            if not any(str(path).lower().endswith(f".{name.lower()}") for path in paths):
                raise self._remote_code()
            notice(f"{self.label} offers remote code, which is not run: transformers' own {name} is used.")
        return name


def _layer_kv_values(config: Any) -> int:
    width, heads = getattr(config, "hidden_size", 1024), getattr(config, "num_attention_heads", None) or 1
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    return 2 * kv_heads * (getattr(config, "head_dim", None) or width // heads)
