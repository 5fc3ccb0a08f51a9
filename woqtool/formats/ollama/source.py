"""Finds out what a model's Jinja chat template does, by rendering probes with it."""

import re
from dataclasses import replace
from datetime import date
from functools import cached_property
from typing import Any

from woqtool.formats.ollama.probes import Chat, Habits, Probes
from woqtool.formats.ollama.turns import MODES
from woqtool.tokenization.embedded import EmbeddedTokenizer
from woqtool.tokenization.samples import try_render

PROBE_DAY = date(2041, 11, 23)  # a date that no template holds by chance
MAX_SWITCHES = 3
QUOTED = r"""["']([^\s"'\\{}]{3,30})["']"""
# A string literal that a template searches for, with `in`, `split` or `replace`.
SEARCHED_TEXT = re.compile(rf"{QUOTED}\s+(?:not\s+)?in\s|(?:split|replace)\({QUOTED}")


class SourceTemplate:
    def __init__(self, tokenizer: EmbeddedTokenizer, added: str) -> None:
        """`added` is the text of the token that Ollama puts before every prompt, which a template must not repeat."""
        self._tokenizer, self._added = tokenizer, added
        self.text = "\n".join(tokenizer.chat_templates.values())
        self._searched_texts = dict.fromkeys(found[1] or found[2] for found in SEARCHED_TEXT.finditer(self.text))
        self.probes = Probes(seed=0)
        self.question = Chat(self.probes.messages("u"))
        self.date_forms: dict[str, None] = {}  # the formats of `strftime` that the template has asked for so far

    def render(self, chat: Chat, day: date = PROBE_DAY, **variables: Any) -> str | None:
        """Returns the prompt, or None if the template refuses the chat. If the last message is the assistant's, the
        prompt ends with its text, since Ollama has the model continue such a message."""

        def today(form: str) -> str:
            self.date_forms[form] = None
            return day.strftime(form)

        last = chat.messages[-1]
        is_open = last["role"] == "assistant"
        variables = {"tools": list(chat.tools) or None, **MODES.get(chat.mode or "", {}), **variables}
        variables |= {"add_generation_prompt": not is_open, "strftime_now": today}
        if (text := try_render(self._tokenizer, chat.messages, **variables)) is None:
            return None
        if is_open:
            start, found, rest = text.rpartition(last["content"].strip())
            ending = last["content"].removeprefix(last["content"].rstrip())
            text = start + found + (ending if rest.startswith(ending) else "")
        return text.removeprefix(self._added)

    def ask(self, **changes: Any) -> str | None:
        """Returns the prompt for a lone question, with these `tools` or this `mode`."""
        return self.render(replace(self.question, **changes))

    @cached_property
    def modes(self) -> list[str]:
        """The values of a request's `think` that change the prompt."""
        return [mode for mode in MODES if self.ask(mode=mode) not in (self.ask(), None)]

    @cached_property
    def habits(self) -> Habits:
        switches = [text for text in self._searched_texts if self._reacts_to(text, "su", 0)][:MAX_SWITCHES]
        closing = (text for text in self._searched_texts if text.startswith("</") and self._reacts_to(text, "uau", 1))
        tags = next((("<" + text.removeprefix("</"), text) for text in closing), None)
        messages = self.probes.messages("up")
        prompt = self.render(Chat(messages)) or ""
        printed = [call["function"]["name"] in prompt for call in messages[1]["tool_calls"][:2]]
        return Habits(switches, tags, printed == [True, False], self._pairs_by_id())

    def other_edits(self) -> list[str]:
        """Returns the texts that the template reacts to in a question or an answer, apart from the tags of thinking."""
        texts = [text for text in self._searched_texts if text not in (self.habits.inline_tags or ())]
        return [text for text in texts if self._reacts_to(text, "uau", 1) or self._reacts_to(text, "u", 0)]

    def _reacts_to(self, text: str, shape: str, place: int) -> bool:
        """Whether this text, in the message at index `place`, changes the prompt beyond simply appearing in it."""
        messages, word = self.probes.messages(shape), self.probes.word()

        def prompt(content: str) -> str | None:
            return self.render(Chat([m | {"content": content} if n == place else m for n, m in enumerate(messages)]))

        plain, marked = prompt(word + word), prompt(word + text + word)
        return plain is not None and marked not in (None, plain.replace(word + word, word + text + word))

    def _pairs_by_id(self) -> bool:
        """Whether changing a result's id does more than change the printed id."""
        *start, result = self.probes.messages("uc")
        own, other = result["tool_call_id"], self.probes.word()
        usual, changed = (self.render(Chat([*start, result | {"tool_call_id": name}])) for name in (own, other))
        return usual != (changed and changed.replace(other, own))
