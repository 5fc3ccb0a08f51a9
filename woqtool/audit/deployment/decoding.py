"""Checks what a server does with right logits: which token it takes, and where it ends an answer."""

from collections.abc import Collection, Sequence

from woqtool.audit.deployment.readings import Reading, Written
from woqtool.audit.finding import Finding
from woqtool.base.text import counted
from woqtool.tokenization.interface import Tokenizer

TIE = 0.05  # Log-probabilities this close may be taken in either order.
LEAST_CASES = 2
UNLIKELY_STOP = 1e-4


def passed_over(answers: Sequence[Written], stops: Collection[int]) -> tuple[list[int], list[int]]:
    """Returns the likeliest tokens that the server didn't take, although it was asked to be greedy: those that a
    repetition penalty could explain, and the others. With tools, a grammar may rule out a token."""
    repeated: list[int] = []
    others: list[int] = []
    for answer in (answer for answer in answers if not answer.exchange.probe.chat.tools):
        tokens = answer.transcript.tokens
        for place in answer.positions:
            top = answer.transcript.tops[place]
            if top[best := max(top, key=top.__getitem__)] > top[tokens[place]] + TIE:
                is_repeated = best in answer.prompt or best in tokens[:place]
                (repeated if is_repeated else others).append(best)
    if all(token in stops for token in repeated):  # A penalty would hold back other tokens too.
        return [], others + repeated
    return repeated, others


def sampling_findings(avoided: list[int], tokenizer: Tokenizer) -> list[Finding]:
    if len(avoided) < LEAST_CASES:
        return []
    commonest = tokenizer.decode([max(avoided, key=avoided.count)])
    message = (
        f"At temperature 0 the server passes over its likeliest token {len(avoided)} times, most often {commonest!r}, "
        "and no repetition penalty explains that. Check its logit biases, its grammar and its samplers."
    )
    return [Finding("sampling", "runtime", message, "sampling")]


def stop_findings(answers: Sequence[Written], exact: Sequence[Reading], stops: Collection[int]) -> list[Finding]:
    overrun = sum(any(token in stops for token in answer.transcript.tokens[:-1]) for answer in answers)
    early = sum(
        answer.exchange.answer.has_ended
        and answer.transcript.is_whole
        and not answer.exchange.probe.chat.tools
        and not any(token in stops for token in answer.transcript.tokens)
        and reading.stop_probability < UNLIKELY_STOP
        for answer, reading in zip(answers, exact, strict=True)
    )
    messages = [f"The server writes on after a stop token of the file's, in {counted(overrun, 'answer')}."] * bool(
        overrun
    )
    if early >= LEAST_CASES:
        messages.append(f"The server ends {early} answers where the file would go on. Check its stop strings.")
    return [Finding("stop tokens", "runtime", message, "stop_tokens") for message in messages]
