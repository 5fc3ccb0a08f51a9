"""The task `long_fidelity`: divergence from the float model by depth, and recall of facts placed far back.

A model reads one text that fills the context and ends by stating the facts again. It has recalled a fact if it
predicts every token of the fact's code there. A server that can't score a given text is instead asked about the
text, at several depths, and the float model reads its answers.
"""

from dataclasses import replace
from itertools import groupby, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from woqtool.base.errors import InputError
from woqtool.data.files import read_text
from woqtool.engines.interface import Engine
from woqtool.engines.remote.chat import Chat
from woqtool.engines.remote.engine import RemoteEngine
from woqtool.evaluation import divergence, on_policy
from woqtool.evaluation.batching import Shard
from woqtool.evaluation.divergence import UNKNOWN, Divergences, Passage, Reference, summarize
from woqtool.evaluation.long_text import Fact, Logbook, built_in_logbook, some_facts, text_with_facts
from woqtool.evaluation.scores import RECORD_CHARACTERS, Metric, TaskScores
from woqtool.evaluation.turns import prompt_tokens, require_template
from woqtool.tokenization.chat import Message
from woqtool.tokenization.interface import Tokenizer, added_prefix

if TYPE_CHECKING:
    from woqtool.evaluation.settings import EvalSettings

TASK = "long_fidelity"
CONTEXT = 8192  # in tokens, unless --context is given or the model takes fewer
LEAST_CONTEXT, MAX_CONTEXT = 32, 2**20
FIRST_DEPTH = 256  # `kl_by_depth` starts with this many tokens, or fewer in a short context, and then doubles.
PASSAGES = 32  # The text is cut into this many passages for its statistics.
FACTS, SERVER_FACTS = 16, 8  # Fewer are taken if they would fill more than a quarter of the context.
QUESTIONS = ("Retell the start of this text.", "Retell the end of this text.")
ANSWER_TOKENS = 32
RETOKENIZED = 8  # A text may take this many more tokens once it has been decoded and put into a chat.


def read(path: Path | None, limit: int | None) -> str | Logbook:
    """Returns the user's text, or the built-in logbook. The context sets how much is read, so no limit applies."""
    return built_in_logbook() if path is None else read_text(path)


def measure(
    text: str | Logbook, engine: Engine, reference: Reference, settings: "EvalSettings", context: int | None, _: Shard
) -> TaskScores:
    if context and not LEAST_CONTEXT <= context <= MAX_CONTEXT:
        raise InputError(f"{TASK} takes a --context from {LEAST_CONTEXT} to {MAX_CONTEXT:,} tokens, not {context:,}.")
    if isinstance(engine, RemoteEngine) and not engine.scores_prompts:
        return _from_answers(text, engine, reference, settings, on_policy.usable_context(engine, context, CONTEXT))
    context = min(filter(None, (context or CONTEXT, reference.engine.max_context, engine.max_context)))
    return _from_text(text, engine, reference, context)


def describe_depths(depths: list[dict[str, Any]]) -> str:
    each = ", ".join(f"{depth['kl']:.2g} up to {depth['to']:,}" for depth in depths if depth["kl"] is not None)
    return f"By depth in tokens, the KL on {TASK} is {each}."


def _from_text(text: str | Logbook, engine: Engine, reference: Reference, context: int) -> TaskScores:
    tokenizer = reference.engine.tokenizer
    facts, prefix = _fitting_facts(FACTS, tokenizer, context // 8), added_prefix(tokenizer)
    restated = [fact.tokens(tokenizer) for fact in facts[1::2] + facts[::2]]  # not in the order of the text
    paragraph = tokenizer.encode("\n\n", add_special_tokens=False)
    length = context - len(prefix) - len(paragraph) - sum(len(tokens) for tokens, _ in restated)
    tokens = prefix + text_with_facts(text, facts, tokenizer, length) + paragraph
    codes = []  # the positions of each fact's code
    for stated, code in restated:
        codes.append(np.arange(len(tokens) + code.start, len(tokens) + code.stop))
        tokens += stated
    found = divergence.measure(TASK, [Passage(tokens, tokens, len(tokens))], engine, reference, None)

    def recalls(best: NDArray[np.int64]) -> list[bool]:
        return [best[code - 1].tolist() == [tokens[place] for place in code] for code in codes]

    spans = np.array_split(np.array(tokens), PASSAGES)
    records = [{"passage": i, "prompt": tokenizer.decode(x.tolist())[-RECORD_CHARACTERS:]} for i, x in enumerate(spans)]
    found = replace(found, lengths=np.array(list(map(len, spans))), records=records)
    return _scores(found, np.arange(len(tokens)), context, recalls(found.best), recalls(found.reference_best))


def _from_answers(
    text: str | Logbook, engine: RemoteEngine, reference: Reference, settings: "EvalSettings", context: int
) -> TaskScores:
    tokenizer, variables = engine.tokenizer, settings.template_variables(generates=True)
    require_template(TASK, tokenizer)
    most, switch = min(ANSWER_TOKENS, context // 8), on_policy.thinking_switch(tokenizer, variables)

    def room(messages: list[Message], depth: int) -> int:
        """Returns how many tokens of text fit within `depth`, beside these messages and the answer."""
        return (
            depth - len(prompt_tokens(tokenizer, {"messages": messages, "tools": None}, variables)) - most - RETOKENIZED
        )

    facts = _fitting_facts(SERVER_FACTS + 1, tokenizer, context // 4)
    length = min((room(_asking_for("", facts[-1], fact), context) for fact in facts), default=0)
    if not facts[1:] or length < context // 2:
        facts, length = [], room(_asking("", QUESTIONS[0]), context)
    if length < 1:
        raise InputError(f"A context of {context} leaves {TASK} no room for text in a chat. Raise --context.")
    tokens = text_with_facts(text, facts, tokenizer, length)
    asked = [
        _asking(tokenizer.decode(tokens[:fitting]), question)
        for depth in depth_edges(context)[1:]
        for question in QUESTIONS
        if (fitting := room(_asking("", question), depth)) > 0
    ]
    asked += [_asking_for(tokenizer.decode(tokens), facts[-1], fact) for fact in facts[:-1]]
    chats = [Chat(messages, most, None, switch, is_alone=True) for messages in asked]
    records = [{"passage": i, "prompt": x[-1]["content"][-RECORD_CHARACTERS:]} for i, x in enumerate(asked)]
    passages = on_policy.answered_passages(TASK, engine, reference.engine, chats, records)
    for _, alike in groupby(passages, lambda passage: len(passage.tokens).bit_length()):
        at_depth = list(alike)
        if not any(top for passage in at_depth for top in passage.tops or ()):
            raise on_policy.unscored(engine.server, f"lists no token after a prompt of {len(at_depth[0].tokens):,}")
    quizzed = list(zip(facts[:-1], passages[len(passages) - len(facts[:-1]) :], strict=True))
    codes = [tokenizer.encode(fact.code, add_special_tokens=False) for fact, _ in quizzed]
    forced = [_forced(passage, code) for (_, passage), code in zip(quizzed, codes, strict=True)]
    # In one batch, the float model reads the text that the passages share only once.
    both = divergence.measure(TASK, passages + forced, engine, reference, len(passages + forced))
    depths = np.concatenate([np.arange(len(x.tokens) - x.scored, len(x.tokens)) for x in passages])
    own, count = slice(len(depths)), len(passages)
    found = Divergences(
        *(both.kl[own], both.best[own], both.reference_best[own], both.lengths[:count], both.records[:count]),
        longest=max(len(passage.tokens) for passage in passages),
        runtime=on_policy.runtime_facts(engine.server),
    )
    predicted = np.split(both.reference_best[len(depths) :], np.cumsum(both.lengths[count:]))
    float_recalls = [best.tolist() == code for best, code in zip(predicted, codes, strict=False)]
    recalls = [fact.code in passage.record["answer"] for fact, passage in quizzed]
    return _scores(found, depths, context + on_policy.SPARE_TOKENS, recalls, float_recalls)


def _asking(text: str, question: str) -> list[Message]:
    return [{"role": "user", "content": f"{text}\n\n{question}"}]


def _asking_for(text: str, example: Fact, fact: Fact) -> list[Message]:
    """Returns a chat that asks for a fact. An earlier turn shows the form, so that a model answers with the code."""
    shown = [*_asking(text, example.question), {"role": "assistant", "content": example.code}]
    return [*shown, {"role": "user", "content": fact.question}]


def _forced(answered: Passage, code: list[int]) -> Passage:
    """Returns a passage with the right answer in place of the server's, to show whether the float model finds it."""
    prompt = answered.tokens[: len(answered.tokens) - max(answered.scored - 1, 0)]
    return Passage(prompt + code[:-1], prompt + code[:-1], len(code), tops=[{} for _ in code])


def _fitting_facts(most: int, tokenizer: Tokenizer, room: int) -> list[Fact]:
    facts = some_facts(most)
    return facts[: room // max(len(fact.tokens(tokenizer)[0]) for fact in facts)]


def depth_edges(context: int) -> list[int]:
    """Returns the edges of the ranges of `kl_by_depth`."""
    edges = [0, min(FIRST_DEPTH, 2 ** (context // 4).bit_length())]
    while edges[-1] < context:
        edges.append(min(2 * edges[-1], context))
    return edges


def _scores(
    found: Divergences, depths: NDArray[Any], context: int, recalls: list[bool], float_recalls: list[bool]
) -> TaskScores:
    """`depths` has the position of each compared token. Recall counts only the facts that the float model finds."""
    scores, by_depth = summarize([found]), []
    for start, stop in pairwise(depth_edges(context)):
        if len(kl := found.kl[(start <= depths) & (depths < stop) & (found.best != UNKNOWN)]):
            by_depth.append({"from": start, "to": stop, "tokens": len(kl), "kl": float(kl.mean())})
    scores = replace(scores, beside={"kl_by_depth": by_depth})
    outcomes = [is_found for is_found, counts in zip(recalls, float_recalls, strict=True) if counts]
    if not outcomes:
        why = f"the float model finds none of the {len(recalls)} facts" if recalls else "the context holds no fact"
        return replace(scores, unmeasured={"recall": why})
    assert scores.reference is not None
    scores.metrics["recall"] = Metric.share(outcomes, higher_is_better=True)
    scores.reference.metrics["recall"] = Metric.share([True] * len(outcomes), higher_is_better=True)
    return scores
