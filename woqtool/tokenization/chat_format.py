"""Builds a prompt in which only the chat template writes marks (tokens such as `<|im_end|>`). marks.py explains how."""

import re
from bisect import bisect_left
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from woqtool.base.errors import InputError, first_line
from woqtool.base.text import json_in
from woqtool.tokenization.chat import Message, chat_templates, render_chat, text_of
from woqtool.tokenization.history import REASONING_KEYS, history_style
from woqtool.tokenization.interface import Tokenizer, added_prefix, added_tokens, prompt_tokens, require_room
from woqtool.tokenization.marks import Marks, new_tag, without_tags
from woqtool.tokenization.reply_formats import THINK, ReplyFormat, reply_format, written_sample
from woqtool.tokenization.samples import CONVERSATION

THINKING_CONDITION = re.compile(r"\{%-?\s*(el)?if [^%\"']*(?<![.\w])thinking\b")


class TemplateRefusal(InputError):
    """A conversation on which the chat template fails."""


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    variables: Mapping[str, Any]  # the template's variables, including `tools`
    goes_on: bool = False  # whether the last message is the start of an answer, which the model is to continue


@dataclass(frozen=True)
class ChatPrompt:
    text: str
    tokens: list[int]


class ChatFormat:
    """What a model's chat template reveals: its marks, the format of its replies, and the form of earlier turns."""

    def __init__(
        self, tokenizer: Tokenizer, files: Mapping[str, bytes], stop_tokens: Collection[int], forces_bos: bool = False
    ) -> None:
        """With `forces_bos`, a prompt starts with the tokenizer's BOS, even if the template writes none."""
        self._tokenizer = tokenizer
        self._start = tokenizer.decode(added_prefix(tokenizer)) if forces_bos else ""
        self.source = "\n".join(chat_templates(files).values())
        settings = json_in(files, "tokenizer_config.json")
        self.replies = reply_format(tokenizer, self.source, settings.get("response_template"))
        self._history = history_style(tokenizer, self.source, self.replies)
        self.special = {token: entry.content for token, entry in added_tokens(tokenizer).items() if entry.special}
        # Special tokens in an earlier answer become text, except the marks of reasoning, which templates look for.
        not_reasoning = {text for text in self.special.values() if text not in "".join(self.replies.thought or ())}
        self.marks = Marks(tokenizer, _template_text(tokenizer, self.source, self.replies), stop_tokens, not_reasoning)

    def is_shown(self, token: int) -> bool:
        """Whether the reply's parser gets this token's text. It gets only the special tokens that it looks for."""
        return token not in self.special or self.replies.mentions(self.special[token])

    def has_variable(self, name: str) -> bool:
        return name.isidentifier() and re.search(rf"\b{name}\b", self.source) is not None

    def thinking_switch(self, is_on: bool) -> dict[str, bool]:
        """Returns the variable that turns reasoning on or off, or nothing if the template has none."""
        if self.has_variable("enable_thinking"):
            return {"enable_thinking": is_on}
        return {"thinking": is_on} if THINKING_CONDITION.search(self.source) else {}

    def prompt(self, conversation: Conversation, context: int | None) -> ChatPrompt:
        """Returns the prompt. Its tokens are transformers' own, except that a mark that a message spells stays text."""
        tag = new_tag()
        try:
            text = self._render(self._tagged(conversation, ""))
            plain = ChatPrompt(text, prompt_tokens(self._tokenizer, text, False, context))
        except TemplateRefusal:  # The template may have refused a mark in a message, which tagging will hide from it.
            plain = None
        text, tags = without_tags(self._render(self._tagged(conversation, tag)), tag)
        if plain and text == plain.text and not tags:
            return plain
        if not plain:  # `prompt_tokens` has not yet validated the text.
            prompt_tokens(self._tokenizer, text, False, context)
        safe = self.marks.encode(text, tags)
        if plain and not safe.has_quoted_marks and self.marks.among(safe.tokens) == self.marks.among(plain.tokens):
            return plain
        require_room(safe.tokens, context)
        return ChatPrompt(text, safe.tokens)

    def message_ends(self, conversation: Conversation, prompt: ChatPrompt) -> list[int]:
        """Returns, in order, the lengths of the prompt's prefixes that a later request may share. Each message but the
        assistant's gives two: up to the last mark before its end, and up to its end."""
        tag, end = new_tag(), new_tag()
        tagged = self._tagged(conversation, tag)
        messages = [
            {**message, "content": words + end + message["content"][len(words) :]}
            if message["role"] != "assistant" and (words := message["content"].rstrip())
            else message
            for message in tagged.messages
        ]
        try:
            written = self._render(Conversation(messages, tagged.variables, tagged.goes_on))
        except TemplateRefusal:
            return []
        encoded = self.marks.encode(*without_tags(written.replace(end, ""), tag))
        if encoded.tokens != prompt.tokens or not encoded.starts:
            return []
        ends = [bisect_left(encoded.starts, at) for at in without_tags(written.replace(tag, ""), end)[1]]
        marks = [place + 1 for place, token in enumerate(prompt.tokens) if token in self.marks.texts]
        return sorted({*ends, *(marks[before - 1] for at in ends if (before := bisect_left(marks, at)))})

    def _tagged(self, conversation: Conversation, tag: str) -> Conversation:
        """Joins each message's parts and tags its text. An empty tag leaves the text as it is."""
        try:
            messages = [self._tagged_message(message, tag) for message in conversation.messages]
            variables = {name: self.marks.tagged(value, tag) for name, value in conversation.variables.items()}
        except RecursionError as error:
            raise InputError("A message or a tool is nested too deeply. Flatten it.") from error
        except (TypeError, ValueError) as error:
            raise InputError(f"A message can't be read: {error}.") from error
        return Conversation(messages, variables, conversation.goes_on)

    def _tagged_message(self, message: Message, tag: str) -> Message:
        content = text_of(message.get("content"))
        has_reasoning = any(message.get(key) for key in REASONING_KEYS)
        has_inline_reasoning = message["role"] == "assistant" and content.startswith(THINK[0]) and not has_reasoning
        # `Generator` returns reasoning between THINK's tags, even if the model has other marks for it.
        if has_inline_reasoning and self.replies.thought not in (None, THINK):
            reasoning, _, answer = content.removeprefix(THINK[0]).partition(THINK[1])
            message = {**message, "reasoning_content": reasoning.strip()}
            content = answer.lstrip()
        return self.marks.tagged_message({**message, "content": content}, tag)

    def _render(self, conversation: Conversation) -> str:
        if self.source and not re.search(r"\{[{%]", self.source):
            raise InputError(
                f"The chat template is no Jinja, but only {self.source[:40]!r}. Give the model its real one."
            )
        messages = self._history.adapted(conversation.messages)
        options = {"add_generation_prompt": not conversation.goes_on, "continue_final_message": conversation.goes_on}
        options |= conversation.variables
        try:
            text = render_chat(self._tokenizer, messages, null_content=self._history.null_content, **options)
        except Exception as error:
            raise TemplateRefusal(f"The chat template refuses this conversation: {first_line(error)}.") from error
        return self._start + text.removeprefix(self._start)


class RecordedChats:
    """Encodes a data file's conversations so that their text can't become marks. Unlike in `ChatFormat`, messages reach
    the template as they are, and an assistant's text may hold reasoning and calls as the model writes them."""

    def __init__(self, tokenizer: Tokenizer, stop_tokens: Collection[int] = ()) -> None:
        source = str(tokenizer.chat_template)
        text = _template_text(tokenizer, source, reply_format(tokenizer, source, None))
        self._marks = Marks(tokenizer, text, stop_tokens, ())

    def escaped_tokens(
        self, write: Callable[[list[Message], Any], str], messages: Sequence[Message], tools: Any
    ) -> list[int] | None:
        """Returns the tokens of the text that `write` renders, or None if no message or tool spells a mark."""
        tag = new_tag()
        tagged = [self._marks.tagged_message(message, tag) for message in messages]
        text, tags = without_tags(write(tagged, self._marks.tagged(tools, tag)), tag)
        return encoded.tokens if tags and (encoded := self._marks.encode(text, tags)).has_quoted_marks else None


def _template_text(tokenizer: Tokenizer, source: str, replies: ReplyFormat) -> str:
    """Returns the template's source and samples of its output, which together show the marks that it writes."""
    chats = (CONVERSATION, [{"role": "system", "content": "Help."}, *CONVERSATION])
    return "\n".join([source, replies.sample, *(written_sample(tokenizer, chat) for chat in chats)])
