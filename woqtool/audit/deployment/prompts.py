"""Works out which tokens a server read for each chat, and compares them with those that the file calls for."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher

from woqtool.audit.deployment.probes import DEEP, TOOLS, Probe
from woqtool.audit.differences import finding_id, side_by_side
from woqtool.audit.finding import Finding
from woqtool.base.text import counted
from woqtool.engines.remote.chat import Answer
from woqtool.evaluation.on_policy import possible_prompts, possible_tokens
from woqtool.tokenization.interface import Tokenizer, added_prefix

KEPT_SHARE = 0.75  # No template or tokenizer makes a prompt of fewer tokens than this share of its messages' own.
LOST_TOKENS = 8  # If the short prompts are right, a long one that lacks more tokens than this has been cut.


@dataclass(frozen=True)
class Exchange:
    probe: Probe
    answer: Answer
    expected_text: str  # the prompt by the file's template
    expected_count: int
    shown: str | None  # the prompt by the server's template, if the server shows it
    tokens: list[int] | None  # the prompt as the server read it, if that is known
    has_right_template: bool

    @property
    def lacking(self) -> int:
        """How many tokens fewer the server has read than the file calls for."""
        return 0 if self.answer.prompt_tokens is None else self.expected_count - self.answer.prompt_tokens

    @property
    def is_right(self) -> bool:
        return self.has_right_template and self.tokens is not None


def exchange_of(
    probe: Probe, answer: Answer, shown: str | None, tokenizer: Tokenizer, templates: Sequence[Tokenizer]
) -> Exchange:
    """`tokenizer` is the file's. A prompt is right if the template of any of `templates` writes it."""
    prefix, count = added_prefix(tokenizer), answer.prompt_tokens

    def expected() -> Iterator[tuple[str, list[int]]]:
        for text in (text for owner in templates for text in possible_prompts(owner, probe.chat)):
            yield from ((text, tokens) for tokens in possible_tokens(tokenizer, text))

    if shown is None:
        match = next((pair for pair in expected() if count in (None, len(pair[1]))), None)
        tokens = match and match[1]
    else:
        own = tokenizer.encode(shown, add_special_tokens=False)
        bos = [] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id]
        ways = [own, bos + own] if own[: len(prefix)] == prefix else [prefix + own, own]
        tokens = next((way for way in ways if count in (None, len(way))), None)
        match = next((pair for pair in expected() if pair[1] == (tokens or ways[0])), None)
    text, wanted = match or next(expected())
    return Exchange(probe, answer, text, len(wanted), shown, tokens, match is not None)


def prompt_findings(exchanges: Sequence[Exchange], tokenizer: Tokenizer, server_context: int | None) -> list[Finding]:
    cut = _cut_exchanges(exchanges, tokenizer)
    whole = [x for x in exchanges if x not in cut and not (cut and x.tokens is None and x.lacking > 0)]
    findings = _template_findings([x for x in whole if not x.has_right_template])
    if other := next((x for x in whole if x.shown is not None and x.tokens is None), None):
        own = len(tokenizer.encode(other.shown or "", add_special_tokens=False))
        message = f"The server makes {other.answer.prompt_tokens} tokens of a prompt, and the file's tokenizer {own}."
        findings.append(Finding("tokenizer", "tokenizer", message, "another_tokenizer"))
    if cut:
        first = min(cut, key=lambda exchange: exchange.expected_count)
        message = (
            f"The server read {first.answer.prompt_tokens:,} tokens of a prompt of {first.expected_count:,}, and gave "
            "no error. Raise its context, or give a --context that it holds if no prompt of yours is longer."
        )
        findings.append(Finding("context", "runtime", message, "truncation"))
    lengths = [(x.answer.prompt_tokens or 0) + (x.answer.new_tokens or 0) for x in exchanges]
    if not cut and server_context and max(lengths, default=0) > server_context + 1:
        message = (
            f"The server went on to token {max(lengths):,} in a context of {server_context:,}, so it silently drops "
            "part of the prompt. Turn off its context shift."
        )
        findings.append(Finding("context", "runtime", message, "truncation"))
    return findings


def _cut_exchanges(exchanges: Sequence[Exchange], tokenizer: Tokenizer) -> list[Exchange]:
    are_short_ones_right = all(x.is_right for x in exchanges if x.probe.kind not in (DEEP, TOOLS))

    def is_cut(exchange: Exchange) -> bool:
        if exchange.probe.kind != DEEP or exchange.is_right or exchange.answer.prompt_tokens is None:
            return False
        own = tokenizer.encode(exchange.probe.chat.messages[-1]["content"], add_special_tokens=False)
        is_far_too_short = exchange.answer.prompt_tokens < KEPT_SHARE * len(own)
        return is_far_too_short or (are_short_ones_right and exchange.lacking > LOST_TOKENS)

    return list(filter(is_cut, exchanges))


def _template_findings(wrong: Sequence[Exchange]) -> list[Finding]:
    """Without the server's text, only the counts of tokens show a difference, which may also be the tokenizer's."""
    if not wrong:
        return []
    first = wrong[0]
    chats = "a chat with tools" if first.probe.kind == TOOLS else "a chat"
    counts = f"{counted(first.answer.prompt_tokens or 0, 'token')} of {chats}, and the file's {first.expected_count}"
    if first.shown is not None and first.shown != first.expected_text and _changes(first):
        message = f"For {chats} the server writes {side_by_side(first.expected_text, first.shown, 'the file')}."
    else:
        message = f"The server's template or tokenizer makes {counts}."
    content = sorted({change for x in wrong if x.probe.kind != DEEP for change in (*_changes(x), f"{x.lacking}")})
    return [Finding("chat template", "template", message, "another_template", finding_id("template", content))]


def _changes(exchange: Exchange) -> list[str]:
    """Returns the words that differ between the two prompts. Unlike the prompts, these hold no date of today's."""
    if exchange.shown is None:
        return []
    expected, shown = exchange.expected_text.split(" "), exchange.shown.split(" ")
    steps = SequenceMatcher(None, expected, shown, autojunk=False).get_opcodes()
    return [repr((expected[a:b], shown[c:d])) for tag, a, b, c, d in steps if tag != "equal"]
