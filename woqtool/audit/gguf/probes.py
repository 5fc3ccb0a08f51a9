"""The texts on which a GGUF's tokenizer is compared with its source's."""

import re
from collections.abc import Iterator

from woqtool.evaluation.fidelity import default_text
from woqtool.storage.gguf.token_keys import SourceVocabulary
from woqtool.storage.gguf.tokenizer import SENTENCEPIECE
from woqtool.storage.gguf.vocabulary import ADDED, BYTE_TOKENS, Vocabulary, bytes_of_piece
from woqtool.tokenization.chat import FIXED_DATE
from woqtool.tokenization.interface import Tokenizer
from woqtool.tokenization.samples import CONVERSATION, tool, tool_call, tool_exchange, try_render

# The texts are short and separate, since only the first difference in a text is reported.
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
MARK = re.compile(r"[<\[].{3,}[>\]]")  # a token in brackets, such as <unk>
FILLER = re.compile(r"[<\[].{3,}\d\|?[>\]]")  # how converters spell a row that has no token, such as [PAD32001]

_SYSTEM = {"role": "system", "content": "Be brief."}
_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name."}}}
_TOOL = tool("weather", "Looks it up.", _PARAMETERS)
_CALL = tool_call("123456789", "weather", {"city": "Oslo"})
_THOUGHT = dict.fromkeys(("reasoning_content", "thinking"), "I should look.")
_RESULT = {"content": '{"rain": true}', "name": "weather"}
_TOOL_USE = [{"role": "user", "content": "Is it raining in Oslo?"}, *tool_exchange([_CALL], _RESULT, **_THOUGHT)]


def plain_chats(tokenizer: Tokenizer) -> list[str]:
    """Returns the prompts that the template writes for conversations without tools or reasoning."""
    conversations = (CONVERSATION[:1], CONVERSATION, [_SYSTEM, *CONVERSATION])
    return [text for chat in conversations if (text := try_render(tokenizer, chat, **FIXED_DATE)) is not None]


def tool_chats(tokenizer: Tokenizer) -> list[str]:
    """Returns the prompt for a conversation with a tool call and reasoning, unless the template refuses it."""
    text = try_render(tokenizer, _TOOL_USE, tools=[_TOOL], enable_thinking=True, **FIXED_DATE)
    return [] if text is None else [text]


def everyday_texts(tokenizer: Tokenizer) -> list[str]:
    """Returns chats, prose and code. On these texts, an unexplained difference in ids is a finding, not a notice."""
    return [*plain_chats(tokenizer), *tool_chats(tokenizer), *filter(None, default_text().split("\n\n"))]


def vocabulary_texts(source: SourceVocabulary, file: Vocabulary) -> Iterator[str]:
    """Yields texts that hold every token of the source, any word that only the file takes for an added token, and any
    merges that the file orders differently."""
    for number in source.embedded_added:
        yield from (form.format(source.spelling(number)) for form in ("a{}b", "a {0} b{0}\n\nc"))
    for number, (token, kind) in enumerate(zip(file.tokens, file.types, strict=True)):
        if kind in ADDED and number not in source.texts and not FILLER.fullmatch(token):
            yield f"a{token}b"
    pieces = [text for number, text in sorted(source.texts.items()) if number not in source.added]
    is_byte_level = source.kind != SENTENCEPIECE
    pieces += _reordered_merges(source, file) if file.model == "llama" and not is_byte_level else []
    words = [bytes_of_piece(x, is_byte_level).decode(errors="ignore") for x in pieces if x not in BYTE_TOKENS]
    for start in range(0, len(words), WORDS_IN_A_TEXT):
        yield "\n".join(words[start : start + WORDS_IN_A_TEXT])


def _reordered_merges(source: SourceVocabulary, file: Vocabulary) -> Iterator[str]:
    """Yields texts in which two merges compete for a piece, and the file's scores favour the source's later merge."""
    # The score and token of the lowest-scoring merge so far, by a piece and whether it is that merge's right half.
    weakest: dict[tuple[str, bool], tuple[float, str]] = {}
    for left, _, right in (merge.partition(" ") for merge in source.merges):
        if (token := left + right) not in file.id_of:
            continue
        entry = file.scores[file.id_of[token]], token
        if (before := weakest.get((left, True))) and before[0] < entry[0]:
            yield before[1] + right
        if (after := weakest.get((right, False))) and after[0] <= entry[0]:  # The left merge wins a tie.
            yield left + after[1]
        for place in ((left, False), (right, True)):
            weakest[place] = min(weakest.get(place, entry), entry)
