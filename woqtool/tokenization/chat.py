"""Finds a model's chat templates among its files, and renders a conversation with them."""

import functools
import itertools
import json
import math
import re
import sys
from collections.abc import Mapping, Sequence, Sized
from contextlib import suppress
from datetime import date, datetime
from pathlib import PurePosixPath
from types import FrameType
from typing import Any, NoReturn

from woqtool.base.errors import InputError
from woqtool.base.text import json_in
from woqtool.tokenization.interface import Tokenizer

Message = Mapping[str, Any]

# Fixes the date that templates print, since the same settings must give the same checkpoint and score on any day.
FIXED_DATE = {"strftime_now": date(2025, 1, 1).strftime}
GOES_ON = "WOQ_GOES_ON "  # a sentinel at the end of a message that the model is to continue
MAX_TEMPLATE_STEPS = 5_000_000  # Rendering one message takes a few hundred steps.
# The JSON files that may hold a chat template. The tokenizer's file takes precedence over the processor's two.
JSON_HOMES = ("tokenizer_config.json", "chat_template.json", "processor_config.json")


def chat_templates(files: Mapping[str, bytes]) -> dict[str, str]:
    """Returns a model's chat templates by name. The template for an ordinary conversation is named `default`."""
    names = {name: PurePosixPath(name).stem for name in sorted(files) if name.startswith("additional_chat_templates/")}
    if "chat_template.jinja" in files:
        names["chat_template.jinja"] = "default"
    if names:
        return {name: files[file].decode("utf-8-sig").replace("\r\n", "\n") for file, name in names.items()}
    for file in JSON_HOMES:
        if not (found := json_in(files, file).get("chat_template")):
            continue
        try:
            entries = [(entry["name"], entry["template"]) for entry in found] if isinstance(found, list) else found
            return {"default": found} if isinstance(found, str) else dict(entries)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"The chat_template in {file} is neither text nor a list of named ones.") from error
    return {}


def render_chat(tokenizer: Tokenizer, messages: Sequence[Message], **options: Any) -> str:
    """Returns a conversation's prompt. `options` are the template's variables and `apply_chat_template`'s options.

    A tokenizer's template takes each content as text, and a processor's as a list of parts. Given the wrong form, a
    template fails or silently drops the words. So text is tried first, and parts if the last question gets lost. A
    content of None becomes empty text, unless the option `null_content` is set.
    """
    null_content = options.pop("null_content", False)
    as_text, as_parts = list(messages), list(messages)
    for place, message in enumerate(messages):
        if not null_content or message.get("content") is not None:
            content = text_of(message.get("content"))
            as_text[place] = {**message, "content": content}
            as_parts[place] = {**message, "content": [{"type": "text", "text": content}]}
    question = next((turn["content"].strip() for turn in reversed(as_text) if turn.get("role") == "user"), "")

    def rendered_from_parts() -> str | None:
        with suppress(Exception):
            text = _render(tokenizer, as_parts, options)
            return None if "'type': 'text'" in text else text  # The template printed the list itself.
        return None

    try:
        text = _render(tokenizer, as_text, options)
    except Exception:
        if (other := rendered_from_parts()) is None:
            raise
        return other
    if question not in text and (other := rendered_from_parts()) and question in other:
        return other
    return text


def _render(tokenizer: Tokenizer, messages: Sequence[Message], options: Mapping[str, Any]) -> str:
    """Renders as transformers' `apply_chat_template` does, but with woq's own Jinja, so that every engine gets the same
    prompt. transformers would also replace a variable that is a function, such as `FIXED_DATE`'s, with text."""
    found = getattr(tokenizer, "chat_templates", tokenizer.chat_template) or {}
    templates = {"default": found} if isinstance(found, str) else found
    template = templates["tool_use" if options.get("tools") and "tool_use" in templates else "default"]
    variables = {"add_generation_prompt": False, **tokenizer.special_tokens_map, **options}
    if not variables.get("continue_final_message"):
        return _run_template(template, messages, variables)
    last = messages[-1]["content"]
    marked = last + GOES_ON if isinstance(last, str) else [*last[:-1], {**last[-1], "text": last[-1]["text"] + GOES_ON}]
    text = _run_template(template, [*messages[:-1], {**messages[-1], "content": marked}], variables)
    start = text[: text.rindex(GOES_ON.strip())]
    return start if GOES_ON in text else start.rstrip()  # A lost space shows that the template trims messages.


def _run_template(template: str, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
    """Renders with a limit on the steps, since Jinja's sandbox limits what a template may touch, but not its time."""
    compiled = _compile(template)
    steps = itertools.count()

    def count_step(frame: FrameType, *_: object) -> Any:
        if next(steps) > MAX_TEMPLATE_STEPS:
            raise ValueError(f"it takes more than the limit of {MAX_TEMPLATE_STEPS:,} steps")
        return count_step if frame.f_code.co_filename == "<template>" else None

    earlier_trace = sys.gettrace()
    sys.settrace(count_step)
    try:
        return compiled.render({"messages": messages, "tools": None, "documents": None, **variables})
    finally:
        sys.settrace(earlier_trace)


@functools.lru_cache(4)
def _compile(template: str) -> Any:
    """Compiles a template in Jinja's sandbox, with the helpers that transformers gives to templates."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    environment.globals |= {"raise_exception": refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    # The `generation` tag only marks the assistant's words for training, so a condition that is true replaces it.
    source = re.sub(
        r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})", lambda m: m[1] + ("endif" if m[2] else "if true"), template
    )
    environment.intercepted_binops = frozenset(("*", "**"))
    environment.binop_table |= {"*": _limited_product, "**": math.pow}
    return environment.from_string(source)


def _limited_product(a: Any, b: Any) -> Any:
    if math.prod(len(x) if isinstance(x, Sized) else abs(x) for x in (a, b)) > MAX_TEMPLATE_STEPS:
        raise ValueError(f"it multiplies past the limit of {MAX_TEMPLATE_STEPS:,}")
    return a * b


def text_of(content: Any) -> str:
    """Returns a message's content as one text. Raises ValueError for a part that isn't text, such as an image."""
    if isinstance(content, list):
        if other := next((part for part in content if not isinstance(part, Mapping) or "text" not in part), None):
            raise ValueError(f"woq takes only text, and a message has {str(other)[:60]}")
        return "".join(part["text"] or "" for part in content)
    return "" if content is None else str(content)
