"""A chat server on loopback that answers from transformers. Like llama-server and Ollama, it gives log-probabilities
only for the tokens that it writes."""

import functools
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
import transformers

from tests import tiny

TOOLS_TEMPLATE = (
    "{% if tools %}Write <tool_call>{}</tool_call> for {{ tools | map(attribute='function.name') | join(' ') }}\n"
    "{% endif %}" + tiny.CHAT_TEMPLATE
)


def chat_model(folder, family="llama", **changes):
    """Saves a tiny model that writes only ASCII, since real servers mangle or refuse an answer that isn't UTF-8."""
    model = tiny.build(family, **{"max_position_embeddings": 1024, "hidden_size": 128} | changes).requires_grad_(False)
    pieces = tiny.tokenizer().batch_decode([[token] for token in range(tiny.VOCABULARY)])
    for token, piece in enumerate(pieces):
        model.lm_head.weight[token] *= 2 * (piece.isascii() and piece.isprintable() and token != 0)
    return tiny.save(model, folder)


@torch.no_grad()
def greedy(model, prompt, most):
    """Returns the log-probabilities at each step."""
    cache, fed, rows = transformers.DynamicCache(), list(prompt), []
    while len(rows) < most and (not rows or fed != [0]):
        rows.append(model(torch.tensor([fed]), cache=cache).logits[0, -1].log_softmax(-1))
        fed = [int(rows[-1].argmax())]
    return rows


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path.endswith("/models"):
            return self.respond({"data": [{"id": "tiny"}]})
        return self.respond({"version": "1.2.3"} if self.path == "/version" else {}, 200)

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self.path.endswith("/chat/completions"):
            return self.respond({"error": "takes no token ids"}, 400)
        server.requests.append(body)
        if status := server.trouble(len(server.requests)):
            return self.respond({"error": f"no good: {self.headers['Authorization']}"}, status)
        if reply := server.scripted(body):
            return self.respond(*reply)
        server.running += 1
        server.overlap.wait(server.pause)  # This lets concurrent requests meet.
        is_batched = server.running > 1
        with server.lock:
            reply = self.answer(body, is_batched)
        server.running -= 1
        return self.respond(reply)

    def answer(self, body, is_batched):
        server, tokenizer = self.server, self.server.tokenizer
        text = tokenizer.apply_chat_template(body["messages"], tokenize=False, add_generation_prompt=True)
        prompt = tuple(tokenizer.encode(server.system + text)[-server.context :])
        rows = server.greedy(server.model_for(len(prompt), is_batched), prompt, body["max_tokens"])
        tokens = [int(row.argmax()) for row in rows]
        server.written.append((body["messages"], tokens, rows))

        def entry(token, row):
            piece = tokenizer.decode([token])
            return {"token": piece, "bytes": [*piece.encode()], "logprob": float(row[token])} | (
                {"id": token} if server.has_ids else {}
            )

        count = min(body.get("top_logprobs", 0), server.most)
        listed = [
            entry(token, row) | {"top_logprobs": [entry(other, row) for other in row.topk(count)[1].tolist()]}
            for token, row in zip(tokens, rows, strict=True)
        ]
        choice = {"message": {"content": tokenizer.decode(tokens)}, "finish_reason": "length"}
        choice |= {"logprobs": {"content": listed}} if count else {}
        return {"choices": [choice], "usage": {"prompt_tokens": len(prompt), "completion_tokens": len(tokens)}}

    def respond(self, value, status=200):
        data = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


cached_greedy = functools.lru_cache(1000)(greedy)


@contextmanager
def chat_server(model):
    """Yields the server, whose attributes set its faults."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.tokenizer, server.greedy, server.model_for = tiny.tokenizer(), cached_greedy, lambda *_: model
    server.system, server.context, server.most, server.has_ids = "", 10**6, 20, False
    server.trouble = server.scripted = lambda _: None
    server.requests, server.written, server.running, server.pause = [], [], 0, 0
    server.lock, server.overlap = threading.Lock(), threading.Event()
    server.url = f"http://127.0.0.1:{server.server_port}/v1"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
