"""Mixed requests against a small queue: `python -m tests.server.soak CKPT 2000`. A wrong answer or a crash raises."""

import json
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from tests import tiny
from tests.server.running import CHAT, TEXT, serving

CLIENTS, ROUNDS = 12, 5
SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"type": "array", "items": {"type": "boolean"}}}}
EXTRAS = [{}, {"temperature": 0}, {"top_p": 0.9, "presence_penalty": 1}, {"stop": "e"}, {"response_format": SCHEMA}]


def requests():
    texts = tiny.sentences(20)
    for index in range(40):
        text = " ".join(texts[index % 3 : index % 3 + 1 + index % 4])
        body = {"seed": index, "max_tokens": 1 + index % 9} | EXTRAS[index % 5]
        yield (
            (CHAT, body | {"messages": [{"role": "user", "content": text}]})
            if index % 2
            else (TEXT, body | {"prompt": text})
        )


def text_of(reply):
    events = [reply] if isinstance(reply, dict) else [json.loads(line[6:]) for line in reply.split("\n\n")[:-2]]
    choices = [event["choices"][0] for event in events]
    assert choices[-1]["finish_reason"]
    return "".join(
        (choice.get("message") or choice.get("delta") or choice).get("content", choice.get("text", ""))
        for choice in choices
    )


def one(server, known, seed):
    draw = random.Random(seed)
    (path, body), expected = draw.choice(known)
    body, kind = body | {"stream": draw.random() < 0.5}, draw.random()
    if kind < 0.15:
        whole = json.dumps(body).encode()
        assert server.ask(path, draw.choice([whole[: draw.randrange(len(whole))], body | {"n": "two"}]))[0] in (
            400,
            429,
        )
        return "refused"
    if kind < 0.3:
        connection = server.send(path, body | {"max_tokens": 200})
        time.sleep(draw.random() / 20)
        connection.close()
        return "left"
    status, reply = server.ask(path, body)
    if status == 429:
        time.sleep(0.3)
        return "overloaded"
    assert (status, text_of(reply)) == (200, expected)
    return "right"


def run(checkpoint, count):
    """How the requests ended, and the server's memory after each fifth of them."""
    outcomes, memory = Counter(), []
    with serving(checkpoint, "--max-sequences=4", "--max-queue=4") as server, ThreadPoolExecutor(CLIENTS) as pool:
        known = [(request, text_of(server.ask(*request)[1])) for request in requests()]
        for first in range(ROUNDS):
            outcomes.update(pool.map(lambda seed: one(server, known, seed), range(first, count, ROUNDS)))
            server.wait_until("woq_sequences_running", 0)
            memory.append(round(server.metric("process_resident_memory_bytes") / 1e6))
        assert server.ask("/health")[0] == 200
    return outcomes, memory


if __name__ == "__main__":
    print("{}\nMB: {}".format(*run(sys.argv[1], int(sys.argv[2]))))
