"""A server's answers must be the same with any guesses. The oracle is the same server with `--speculate off`."""

import random
from concurrent.futures import ThreadPoolExecutor

from tests.server.running import CHAT, serving

SCHEMA = {"type": "array", "items": {"enum": ["one", "two"]}, "minItems": 8, "maxItems": 12}
OPTIONS = {
    "temperature": [0, 0, 0.05, 1],
    "presence_penalty": [0, 0, 0.02],
    "frequency_penalty": [0, 0, 0.002],
    "repetition_penalty": [1, 1, 1.02],
    "logit_bias": [{}, {"70": 0.3}],
    "n": [1, 1, 2],
    "response_format": [{"type": "text"}] * 2 + [{"type": "json_schema", "json_schema": {"schema": SCHEMA}}],
}


def request(seed):
    draw = random.Random(seed)
    messages = [{"role": "user", "content": "one two " * draw.randint(1, 9)}]
    fixed = {"messages": messages, "seed": seed, "max_tokens": draw.randint(20, 90), "logprobs": True}
    return fixed | {"top_logprobs": 2} | {key: draw.choice(values) for key, values in OPTIONS.items()}


def answers(server, requests):
    with ThreadPoolExecutor(3) as pool:
        return [body["choices"] for _, body in pool.map(lambda body: server.ask(CHAT, body), requests)]


def test_no_guess_changes_an_answer_or_a_log_probability(checkpoint):
    requests = list(map(request, range(24)))
    with serving(checkpoint, "--speculate=off") as plain:
        whole = answers(plain, requests)
        # A stop string from the middle of an answer often falls within a run of right guesses.
        texts = [choices[0]["message"]["content"] for choices in whole]
        stopped = [x | {"stop": text[12:16]} for x, text in zip(requests, texts, strict=True) if text[16:]]
        expected = whole + answers(plain, stopped := [x for x in stopped if x["response_format"]["type"] == "text"])
    assert stopped
    with serving(checkpoint, "--draft", checkpoint) as guessing:
        assert answers(guessing, requests + stopped) == expected
        assert 0 < guessing.metric("woq_guesses_accepted_total") < guessing.metric("woq_guesses_drafted_total")
