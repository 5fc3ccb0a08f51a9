"""Writes the Modelfile of a shipped GGUF, and lists where Ollama will still differ from the source model."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from woqtool.engines.sampling import Sampling
from woqtool.formats.ollama.template import template_commands
from woqtool.storage.gguf.sampling import settings_in_effect
from woqtool.tokenization.embedded import EmbeddedTokenizer
from woqtool.tokenization.interface import stop_tokens
from woqtool.tokenization.samples import QUESTION, try_render

VERSION = "0.24"  # the release of Ollama that these facts are from
# Ollama runs these architectures on its own engine, and the rest on llama.cpp. The two engines sample differently.
OWN_ENGINE = (
    *("deepseek2", "gemma3", "gemma3n", "gemma4", "gpt-oss", "laguna", "lfm2", "lfm2moe", "llama4", "mistral3"),
    *("nemotron_h", "nemotron_h_moe", "olmo3", "qwen3", "qwen35", "qwen35moe", "qwen3moe", "qwen3next", "qwen3vl"),
)
# For these architectures, Ollama ignores any template, and writes the prompt with a renderer of its own.
BUILT_IN = ("gemma4", "laguna", "nemotron_h", "nemotron_h_moe")
GEMMA_4_PROMPTS = {  # by Ollama's renderer, the prompt for QUESTION with thinking off
    "gemma4-small": "<bos><|turn>user\nGo.<turn|>\n<|turn>model\n",
    "gemma4-large": "<bos><|turn>user\nGo.<turn|>\n<|turn>model\n<|channel>thought\n<channel|>",
}
GEMMA_4_SYSTEM = re.compile(r"<\|turn>system\n(.+?)<turn\|>\n", re.DOTALL)
WHOLE_CONTEXT = 1 << 17  # transformers penalizes every earlier token, and Ollama by default only the last 64.
# The settings of a generation config that no Modelfile can give, in the order in which the model card names them.
NOT_IN_OLLAMA = (
    *("num_beams", "typical_p", "encoder_repetition_penalty", "no_repeat_ngram_size", "min_new_tokens"),
    *("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "suppress_tokens", "begin_suppress_tokens", "bad_words_ids"),
    *("sequence_bias", "top_h"),
)


@dataclass(frozen=True)
class Modelfile:
    text: str
    differences: list[str]  # sentences for the model card, on where Ollama differs from the source


def modelfile(
    file_names: Sequence[str],
    architecture: str,
    tokenizer: EmbeddedTokenizer,
    generation: Mapping[str, Any],
    added_tokens: Sequence[int],
) -> Modelfile:
    """`tokenizer` and the `generation` config are the source's. The GGUF starts every text with `added_tokens`."""
    notes = []  # Each section adds the ways in which Ollama will differ.
    if len(file_names) > 1:
        notes.append(
            "A split GGUF doesn't load. Join its parts, and name the result in the Modelfile's one FROM line. "
            f"This joins them: llama-gguf-split --merge {file_names[0]} whole.gguf"
        )
    sections = [
        "\n".join(f"FROM ./{name}" for name in file_names),
        _sampling(generation, architecture, notes),
        _stops(tokenizer, generation, notes),
        _prompt(tokenizer, architecture, tokenizer.decode(added_tokens), notes),
    ]
    return Modelfile("\n\n".join(filter(None, sections)) + "\n", [f"In Ollama {VERSION}: {note}" for note in notes])


def _sampling(generation: Mapping[str, Any], architecture: str, notes: list[str]) -> str:
    """Sets every parameter, since Ollama's defaults differ and a request may raise a greedy model's temperature."""
    sampling = Sampling.from_transformers({"do_sample": True}, generation)
    temperature = sampling.temperature if generation.get("do_sample") else 0
    settings = {
        "temperature": temperature,
        "top_k": sampling.top_k or 0,
        "top_p": sampling.top_p,
        "min_p": sampling.min_p,
        "repeat_penalty": sampling.repetition_penalty,
    }
    settings |= {"repeat_last_n": WHOLE_CONTEXT} if sampling.repetition_penalty != 1 else {}
    if architecture in OWN_ENGINE and sampling.repetition_penalty != 1:
        notes.append("The source's repetition penalty is not applied to this architecture.")
    if architecture not in OWN_ENGINE and temperature not in (0, 1) and (sampling.top_p < 1 or sampling.min_p):
        notes.append("top_p and min_p are applied before the temperature, where transformers applies them after it.")
    if others := settings_in_effect(generation, NOT_IN_OLLAMA):
        notes.append(f"The source's generation config also sets {', '.join(others)}, which is not applied.")
    return "\n".join(f"PARAMETER {name} {value}" for name, value in settings.items())


def _stops(tokenizer: EmbeddedTokenizer, generation: Mapping[str, Any], notes: list[str]) -> str:
    tokens = sorted(stop_tokens(generation.get("eos_token_id"), tokenizer))
    strings = generation.get("stop_strings") or []
    stops = [*(tokenizer.decode([token]) for token in tokens), *([strings] if isinstance(strings, str) else strings)]
    lines = []
    for stop in filter(None, dict.fromkeys(stops)):
        if value := _quoted_value(stop):
            lines.append(f"PARAMETER stop {value}")
        else:
            notes.append(f"The stop text {stop!r} can't be written in a Modelfile.")
    return "\n".join(lines)


def _quoted_value(text: str) -> str | None:
    """Returns a text in quotes, or None: a Modelfile has no escape for closing quotes or an unprintable character."""
    if '"""' in text or text.endswith('"') or not text.replace("\n", "").replace("\t", "").isprintable():
        return None
    return f'"""{text}"""' if '"' in text else f'"{text}"'


def _prompt(tokenizer: EmbeddedTokenizer, architecture: str, added: str, notes: list[str]) -> str:
    if not tokenizer.chat_template:
        return "TEMPLATE {{ .Prompt }}"
    question = try_render(tokenizer, [QUESTION]) or ""  # `template_commands` reports a template that refuses it.
    if architecture in BUILT_IN:
        return _built_in(architecture, question, notes)
    commands = template_commands(tokenizer, added, notes)
    notes.append("Messages of one role that follow each other are joined into one, except for the results of tools.")
    notes += [] if question.startswith(added) else [f"Every prompt starts with {added}, which the source's doesn't."]
    return commands


def _built_in(architecture: str, question: str, notes: list[str]) -> str:
    """Names the renderer that gives `question`, the source's prompt for QUESTION. Ollama would otherwise choose between
    Gemma 4's two renderers by the model's name and size."""
    notes.append(
        "The prompt for this architecture comes from a renderer of Ollama's own, whatever the chat template says. "
        "It has the model think unless a request switches that off."
    )
    lines = []
    default = GEMMA_4_SYSTEM.search(question)  # A fine-tune may have a default system prompt.
    if default and (value := _quoted_value(default[1])):
        lines.append(f"SYSTEM {value}")
        question = question.replace(default[0], "", 1)
    if renderer := next((name for name, prompt in GEMMA_4_PROMPTS.items() if prompt == question), None):
        return "\n".join([f"RENDERER {renderer}", "PARSER gemma4", *lines])
    notes += ["This model's prompt is not that one."] if architecture == "gemma4" else []
    return ""
