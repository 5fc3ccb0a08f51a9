"""The tokens that a server wrote, recovered from lists like those of llama-server and Ollama."""

import codecs
import functools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import tiny
from woqtool.engines.readers import Parts
from woqtool.engines.remote.chat import Answer, Listed
from woqtool.engines.remote.transcript import Spellings, Transcriber

codecs.register_error("each_byte", lambda error: ("\ufffd" * (error.end - error.start), error.end))
TEXTS = st.text("the quick fox é長城🙂\n", min_size=1, max_size=30)


@functools.cache
def reader():
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<think>", "</think>", "é長"])
    tokenizer.chat_template += "{# </think> #}"
    spellings = Spellings.of(tokenizer, len(tokenizer))
    return tokenizer, spellings.of_token, Transcriber(tokenizer, spellings)


def entry(spelling, token=None):
    return Listed(token, spelling, -0.5, (Listed(token, spelling if token is None else b"", -0.5),))


def as_ollama(tokens):
    return [entry(reader()[1][token].decode(errors="each_byte").encode()) for token in tokens]


def as_llama_server(tokens):
    listed, held = [], b""
    for token in tokens:
        held += reader()[1][token]
        if "\ufffd" not in held.decode(errors="replace"):
            listed.append(entry(held, token))
            held = b""
    return listed


@given(TEXTS, st.sampled_from([as_ollama, as_llama_server]))
def test_partial_characters_are_put_back(text, listing):
    tokenizer, spellings, transcriber = reader()
    tokens = tokenizer.encode(text)
    assert b"".join(spellings[token] for token in tokens) == text.encode()
    (found,) = transcriber.transcripts(
        Answer(Parts(text), False, 1, len(tokens), listing(tokens), masks_each_byte=True), ""
    )
    assert found.tokens == tokens and found.is_whole
    assert sum(map(bool, found.tops)) == len(listing(tokens))
    assert all(token in top for token, top in zip(tokens, found.tops, strict=True) if top)


@given(TEXTS, st.booleans())
def test_an_answer_is_read_only_as_far_as_its_bytes_are_known(text, is_ollama):
    tokenizer, _, transcriber = reader()
    tokens = tokenizer.encode(text)
    (found,) = transcriber.transcripts(
        Answer(Parts("" if is_ollama else text), False, 1, len(tokens), as_ollama(tokens), masks_each_byte=is_ollama),
        "",
    )
    assert found.tokens == tokens[: len(found.tokens)] and found.is_whole == (found.tokens == tokens)


@pytest.mark.parametrize(
    ("prompt", "pieces", "reasoning", "content"),
    [  # The pieces alternate between hidden and listed text.
        ("", ["<think>\n", "I see.\n", "</think>\n\n", "Yes."], "I see.\n", "Yes."),
        ("", ["<think>\n", "I see"], "I see", ""),
        ("", ["<think>\n\n</think>\n\n", "Yes."], "", "Yes."),
        ("<think>\n", ["", "I see.", "</think>\n", "Yes."], "I see.", "Yes."),
        ("", ["<think>\nWhy\n</think>\n\n", "Yes."], "Why", "Yes."),
        ("", ["", "<think>\nWhy\n</think>\n\nYes."], "Why", "Yes."),
        ("", ["", "Yes."], "", "Yes."),
    ],
)
def test_hidden_reasoning_is_among_the_candidates(prompt, pieces, reasoning, content):
    tokenizer, _, transcriber = reader()
    parts = [tokenizer.encode(piece) for piece in pieces]
    tokens, listed = ([token for part in some for token in part] for some in (parts, parts[1::2]))
    answer = Answer(Parts(content, reasoning), False, 1, len(tokens), as_ollama(listed))
    candidates = transcriber.transcripts(answer, prompt)
    (right,) = [candidate for candidate in candidates if candidate.tokens == tokens]
    assert [token for token, top in zip(tokens, right.tops, strict=True) if top] == listed
    assert len(candidates) == 1 or any(pieces[::2])


@pytest.mark.parametrize("byte_token", [0, 1])
def test_an_ordinary_token_wins_over_a_byte_token_of_the_same_spelling(byte_token):
    assert Spellings([b"\n", b"\n"], frozenset(), frozenset([byte_token])).tokens == {b"\n": 1 - byte_token}


def test_a_token_of_another_vocabulary_is_noticed():
    transcriber = reader()[2]
    renumbered = Listed(70, b"", -0.1, (Listed(70, b"zebra", -0.1),))
    for stranger in (entry(b"zebra"), entry(b"", 10**6), renumbered):
        (found,) = transcriber.transcripts(Answer(Parts("a"), False, 1, 2, [entry(b"a"), stranger]), "")
        assert found.stranger and len(found.tokens) == 1
