"""A checkpoint's tokenizer and chat template, without transformers."""

import json
import re
from datetime import datetime
from typing import Any, NoReturn

import tokenizers

from woqtool.checkpoint import format as fmt
from woqtool.checkpoint.reader import Checkpoint
from woqtool.engine.interface import Tokens
from woqtool.errors import InputError, first_line

RESOLVED_TOKENIZER = fmt.RESOLVED + "tokenizer.json"
SPECIAL_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")


class EmbeddedTokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        if RESOLVED_TOKENIZER not in checkpoint.extents:
            raise InputError(f"{checkpoint.path} has no tokenizer files. Save the tokenizer beside the float model.")
        text = checkpoint.read(RESOLVED_TOKENIZER).tobytes()
        try:
            self._backend = tokenizers.Tokenizer.from_buffer(text)
        except Exception as error:
            raise InputError(f"The tokenizer of {checkpoint.path} can't be read: {first_line(error)}.") from error
        self._backend.no_truncation()
        self._backend.no_padding()
        settings = checkpoint.json_file(fmt.FILES + "special_tokens_map.json") | checkpoint.json_file(
            fmt.FILES + "tokenizer_config.json"
        )
        config = checkpoint.json_file(fmt.RESOLVED + "config.json")
        self._special = {name: self._special_token(name, settings, config) for name in SPECIAL_TOKENS}
        self.bos_token_id, self.eos_token_id = (
            self._backend.token_to_id(token) if (token := self._special[name]) else None for name in SPECIAL_TOKENS[:2]
        )
        self.chat_template: Any = settings.get("chat_template")
        if isinstance(self.chat_template, list):
            self.chat_template = {entry["name"]: entry["template"] for entry in self.chat_template}.get("default")
        if (name := fmt.FILES + "chat_template.jinja") in checkpoint.extents:
            self.chat_template = checkpoint.read(name).tobytes().decode("utf-8-sig")

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._backend.encode(text, add_special_tokens=add_special_tokens).ids

    def decode(self, token_ids: Tokens, skip_special_tokens: bool = False) -> str:
        return self._backend.decode(list(token_ids), skip_special_tokens=skip_special_tokens)

    def apply_chat_template(
        self, conversation: Any, *, tokenize: bool, add_generation_prompt: bool, continue_final_message: bool
    ) -> str:
        """In Jinja's sandbox, with the helpers that transformers gives templates."""
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        def refuse(message: str) -> NoReturn:
            raise ValueError(message)

        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        environment.globals |= {"raise_exception": refuse, "strftime_now": datetime.now().strftime}
        # The `generation` tag only marks the assistant's words, for training.
        source = re.sub(
            r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})",
            lambda m: m[1] + ("endif" if m[2] else "if true"),
            self.chat_template,
        )
        special = {name: token for name, token in self._special.items() if token}
        text = environment.from_string(source).render(
            messages=conversation, tools=None, documents=None, add_generation_prompt=add_generation_prompt, **special
        )
        if continue_final_message:
            last = conversation[-1]["content"]
            last = last if last in text else last.strip()
            text = text[: text.rindex(last) + len(last)]
        return text

    def _special_token(self, name: str, settings: dict[str, Any], config: dict[str, Any]) -> str | None:
        """A file that doesn't name BOS or EOS relies on its tokenizer class's, which the config has by number."""
        if name in settings:
            value = settings[name]
            return value.get("content") if isinstance(value, dict) else value
        number = config.get(f"{name}_id") if name in SPECIAL_TOKENS[:2] else None
        return self._backend.id_to_token(number) if isinstance(number, int) and number >= 0 else None
