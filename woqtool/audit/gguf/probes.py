"""The texts on which a GGUF's tokenizer is compared with its source's."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from woqtool.audit.differences import CONVERSATION
from woqtool.evaluation.fidelity import default_text
from woqtool.storage.gguf.token_keys import BYTE_TOKENS, SourceVocabulary
from woqtool.storage.gguf.tokenizer import SENTENCEPIECE
from woqtool.storage.gguf.vocabulary import ADDED, Vocabulary, bytes_of_piece
from woqtool.tokenization.chat import FIXED_DATE, render_chat
from woqtool.tokenization.interface import Tokenizer

# Each is short, so that a difference in one doesn't hide a difference in another.
AWKWARD_TEXTS = (
    *("Hello", " Hello", "  Hello", "Hello ", " ", "\n", "\n\n\n", "\t\t", "a\r\nb\r\n", "a \n b", "a\u00a0b\u3000c"),
    *("def f(x):\n    if x:\n        return [x**2]  # ok\n\n", "\tfor (;;) {\n\t\ti++;\n\t}\n", f"a{' ' * 40}b"),
    *("I'M sure they've PAID, isn't it?", "camelCaseName HTTPServer snake_case", "a/b//c\n/d", "<b>x</b> a<<b <"),
    *("1", "12", "1234", "1234567", "$1,234,567.89", "20260101x", "3.14e-10", "½ ² ٣٤٥", "!!!???...---===```"),
    *("Größe naïve İstanbul ÉCOLE", "cafe\u0301", "ﬁne \u212b", "Tiếng Việt rất đẹp", "Привет, Мир!", "Ελλάδα"),
    *("你好。世界", "こんにちはカタカナ", "안녕하세요", "مرحبا بالعالم", "नमस्ते दुनिया", "สวัสดีครับ"),
    *("🙂👍🏽", "👩\u200d👩\u200d👧", "a\u200bb\ufeffc", "\x07\x1b[0m\x7f", "\U00020000\ue000"),
)
WORDS_IN_A_TEXT = 500
MARK = re.compile(r"[<\[].{3,}[>\]]")
FILLER = re.compile(r"[<\[].{3,}\d\|?[>\]]")  # how converters spell a row that has no token, such as [PAD32001]

_SYSTEM = {"role": "system", "content": "Be brief."}
_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name."}}}
_TOOL = {"type": "function", "function": {"name": "weather", "description": "Looks it up.", "parameters": _PARAMETERS}}
_CALL = {"id": "123456789", "type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
_THOUGHT = dict.fromkeys(("reasoning_content", "thinking"), "I should look.")
_TOOL_USE = [
    {"role": "user", "content": "Is it raining in Oslo?"},
    {"role": "assistant", "content": "", "tool_calls": [_CALL], **_THOUGHT},
    {"role": "tool", "content": '{"rain": true}', "tool_call_id": _CALL["id"], "name": "weather"},
]


def plain_chats(tokenizer: Tokenizer) -> list[str]:
    """Returns the prompts that the template writes for conversations without tools or reasoning."""
    conversations = (CONVERSATION[:1], CONVERSATION, [_SYSTEM, *CONVERSATION])
    return [text for messages in conversations for text in _rendered(tokenizer, messages)]


def tool_chats(tokenizer: Tokenizer) -> list[str]:
    return _rendered(tokenizer, _TOOL_USE, tools=[_TOOL], enable_thinking=True)


def _rendered(tokenizer: Tokenizer, messages: list[Any], **variables: Any) -> list[str]:
    with suppress(Exception):  # a model may have no template, and a template may refuse a role
        return [render_chat(tokenizer, messages, add_generation_prompt=True, **variables, **FIXED_DATE)]
    return []


def everyday_texts(tokenizer: Tokenizer) -> list[str]:
    """Returns prose, code and chats, for which other ids are never a matter of llama.cpp's own habits."""
    return [*plain_chats(tokenizer), *tool_chats(tokenizer), *filter(None, default_text().split("\n\n"))]


def vocabulary_texts(source: SourceVocabulary, file: Vocabulary) -> Iterator[str]:
    """Yields texts that hold every token of the source, any word that only the file takes for a token, and any
    merges that it orders otherwise."""
    for number in source.added:
        if number < source.size:
            yield from (form.format(source.spelling(number)) for form in ("a{}b", "a {0} b{0}\n\nc"))
    for number, (token, kind) in enumerate(zip(file.tokens, file.types, strict=True)):
        if kind in ADDED and number not in source.texts and not FILLER.fullmatch(token):
            yield f"a{token}b"
    pieces = [text for number, text in sorted(source.texts.items()) if number not in source.added]
    is_byte_level = source.kind != SENTENCEPIECE
    pieces += _contested(source, file) if file.model == "llama" and not is_byte_level else []
    words = [bytes_of_piece(x, is_byte_level).decode(errors="ignore") for x in pieces if x not in BYTE_TOKENS]
    for start in range(0, len(words), WORDS_IN_A_TEXT):
        yield "\n".join(words[start : start + WORDS_IN_A_TEXT])


def _contested(source: SourceVocabulary, file: Vocabulary) -> Iterator[str]:
    """Yields texts in which two merges want the same piece, and the file's scores don't favour the source's first."""
    weakest: dict[tuple[str, bool], tuple[float, str]] = {}  # of the merges so far, by a piece and its side in them
    for left, _, right in (merge.partition(" ") for merge in source.merges):
        if (token := left + right) not in file.numbers:
            continue
        entry = file.scores[file.numbers[token]], token
        if (before := weakest.get((left, True))) and before[0] < entry[0]:
            yield before[1] + right
        if (after := weakest.get((right, False))) and after[0] <= entry[0]:  # the left one wins a tie
            yield left + after[1]
        for place in ((left, False), (right, True)):
            weakest[place] = min(weakest.get(place, entry), entry)
