"""Scoring through a server: a small one on loopback, which answers from transformers in vLLM's shapes."""

import json
import pickle
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch

import woqtool
from tests import ggufs, oracles, tiny
from woqtool.engines.interface import Decoding
from woqtool.engines.remote import client
from woqtool.locations.locate import locate
from woqtool.runtime.options import RuntimeOptions
from woqtool.targets.opening import open_target

KEY = "sk-not-for-reports"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.respond({"data": [{"id": x} for x in self.server.names]} if "models" in self.path else {"version": "9.9"})

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if "chat" in self.path:
            text = server.tokenizer.apply_chat_template(body["messages"], tokenize=False, add_generation_prompt=True)
            return self.respond({"usage": {"prompt_tokens": len(server.tokenizer.encode(text + server.after_prompt))}})
        if body.get("logprobs", 0) > server.most or ("return_tokens_as_token_ids" in body and not server.has_ids):
            return self.respond({"error": "unsupported"}, 400)
        if server.known_fields and not body.keys() <= server.known_fields:
            return self.respond({"error": "unknown field"}, 400)
        server.latest_body, ids = body, torch.tensor([body["prompt"]])
        with server.lock, torch.no_grad():
            if not body.get("echo"):
                new = server.model.generate(ids, max_new_tokens=body["max_tokens"], do_sample=False)[0, ids.shape[1] :]
                return self.respond({"choices": [{"text": server.tokenizer.decode(new, skip_special_tokens=True)}]})
            rows = server.model(ids).logits[0].log_softmax(-1)
        name = (lambda x: f"token_id:{x}") if server.has_ids else lambda x: server.tokenizer.decode([x])
        tokens = [*body["prompt"], int(rows[-1].argmax())]
        found = {
            "tokens": list(map(name, tokens)),
            "token_logprobs": [None, *(float(row[x]) for row, x in zip(rows, tokens[1:], strict=True))],
            "top_logprobs": [
                None,
                *({name(x): float(row[x]) for x in row.topk(body["logprobs"])[1].tolist()} for row in rows),
            ],
        }
        return self.respond({"choices": [{"text": "", "logprobs": found}]})

    def respond(self, value, status=200):
        self.server.keys.add(self.headers["Authorization"])
        self.server.keys_by_path.add((self.path.partition("/v")[0], self.headers["Authorization"]))
        data = json.dumps(value).encode()
        match self.server.trouble(self.path):
            case "slow":
                time.sleep(0.5)
                return
            case "broken":
                data = data[:-9]
            case "nan":
                data = data.replace(b"[null, -", b"[null, NaN, -", 1)
            case int(code):
                status, data = code, f"no good: {self.headers['Authorization']}".encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(llama, packed, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.model, server.tokenizer = oracles.dequantized_model(llama, packed), tiny.tokenizer()
    server.names, server.most, server.has_ids, server.after_prompt = ["tiny"], 20, True, ""
    server.keys, server.trouble, server.lock = set(), lambda _: None, threading.Lock()
    server.keys_by_path, server.known_fields = set(), None
    server.url = f"http://127.0.0.1:{server.server_port}/v1"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setattr(client, "WAITS", (0,) * 5)
    monkeypatch.setenv("WOQ_TARGET_API_KEY", KEY)
    monkeypatch.setenv("WOQ_API_KEY", "the-key-of-woq-serve")
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("has_ids", [True, False])
def test_scores_are_those_of_the_served_weights_and_kl_is_a_lower_bound(server, llama, packed, passages, has_ids):
    server.has_ids, server.most = has_ids, 20 if has_ids else 5
    tasks, options = ["fidelity", "chat_fidelity", "lambada_openai"], {"limit": 6, "context": 100}
    options |= {"data": {"lambada_openai": passages}, "source": llama}
    result = woqtool.evaluate(server.url, tasks, baseline=packed, compute="fp32", **options)
    exact = result.baseline.results
    assert result.results["lambada_openai"] == pytest.approx(exact["lambada_openai"], rel=1e-3)
    for task in tasks[:2]:
        assert 0.03 * exact[task]["kl"] < result.results[task]["kl"] < exact[task]["kl"]
    assert not has_ids or result.results["fidelity"]["top1"] == pytest.approx(exact["fidelity"]["top1"], abs=0.005)
    assert (result.runtime["engine_version"], result.runtime["top_logprobs"]) == ("9.9", server.most)
    assert server.keys == {f"Bearer {KEY}"}


def test_with_every_token_the_bound_is_the_kl(server, llama, packed, monkeypatch):
    server.most = tiny.VOCABULARY
    monkeypatch.setattr("woqtool.engines.remote.engine.TOP_COUNTS", (tiny.VOCABULARY,))
    result = woqtool.evaluate(
        server.url, "fidelity", source=llama, baseline=packed, compute="fp32", limit=2, context=32
    )
    assert result.results["fidelity"]["kl"] == pytest.approx(result.baseline.results["fidelity"]["kl"], rel=1e-2)


@pytest.mark.parametrize("trouble", [429, 503, "slow", "broken", "nan"])
def test_trouble_is_retried_and_then_exits_3(woq, server, llama, monkeypatch, trouble):
    monkeypatch.setenv("WOQ_SERVER_TIMEOUT", "0.2" if trouble == "slow" else "30")
    command = ("eval", server.url, "--task", "fidelity", "--source", llama, "--limit", 2, "--context", 16)
    server.trouble = lambda path: trouble if "completions" in path else None
    (result := woq(*command)).fails(3, "6 times")
    assert KEY not in result.err
    monkeypatch.setenv("WOQ_SERVER_TIMEOUT", "30")
    troubles = iter([None, trouble, None, None, trouble, trouble])
    server.trouble = lambda _: next(troubles, None)
    assert "lower bound" in woq(*command).out


def test_mistakes_are_told_before_the_run(woq, server, llama):
    command = ("eval", "--task", "fidelity", "--source", llama, "--limit", 1)
    woq(*command[:3], server.url).fails(2, "--source")
    (result := woq(*command, server.url.replace("//", "//me:secret@"))).fails(2, "WOQ_TARGET_API_KEY")
    assert "secret" not in result.err
    woq("inspect", server.url).fails(2, "woq eval")
    server.names = ["a", "b"]
    woq(*command, server.url).fails(2, "a, b", "--served-name")
    assert woq(*command, server.url.removesuffix("/v1"), "--served-name", "b").code == 0
    server.names, server.after_prompt = ["a"], "<think>"
    woq(*command, server.url, "--task", "chat_fidelity").fails(2, "template")
    for status, phrase in ((401, "WOQ_TARGET_API_KEY"), (302, "HTTP 302")):
        server.trouble = lambda _, status=status: status
        (result := woq(*command, server.url)).fails(2, phrase)
        assert KEY not in result.err


def test_the_key_of_woq_serve_is_never_sent_and_its_error_gives_the_upgrade_step(woq, server, llama, monkeypatch):
    monkeypatch.delenv("WOQ_TARGET_API_KEY")
    server.trouble = lambda _: 401
    result = woq("eval", server.url, "--task", "fidelity", "--source", llama)
    result.fails(2, "WOQ_API_KEY is now only the key of `woq serve`", "Set WOQ_TARGET_API_KEY")
    assert server.keys == {None}


def test_each_of_several_servers_gets_only_its_own_key(woq, server, llama, recipe, monkeypatch):
    a, b = (server.url.replace("/v1", f"/{name}/v1") for name in "ab")
    assert woq("eval", a, "--baseline", b, "--source", llama, "--task", "fidelity", "--limit", 1).code == 0
    assert server.keys_by_path == {("/a", f"Bearer {KEY}"), ("/b", None)}

    path = recipe(variants=[{"name": "a", "checkpoint": a}, {"name": "b", "checkpoint": b}])
    server.keys, server.trouble = set(), lambda _: 401
    woq("run", path).fails(2, f"{a}=KEY")
    assert server.keys == {None}
    monkeypatch.setenv("WOQ_TARGET_API_KEY", f"{a}=key-of-a {b}=key-of-b")
    server.keys_by_path, server.trouble = set(), lambda _: None
    woq("run", path, "--check")
    assert server.keys_by_path == {("/a", "Bearer key-of-a"), ("/b", "Bearer key-of-b")}


def test_a_cluster_is_not_sent_the_key_and_uses_no_other(server, llama, monkeypatch):
    def shipped():
        return pickle.dumps(open_target(server.url, None, lambda: locate(llama)).shipment()[1])

    with_key = shipped()
    assert KEY.encode() not in with_key
    pickle.loads(with_key)(llama).load(RuntimeOptions())
    assert server.keys == {f"Bearer {KEY}"}
    monkeypatch.delenv("WOQ_TARGET_API_KEY")
    without_key, server.keys = shipped(), set()
    monkeypatch.setenv("WOQ_TARGET_API_KEY", "a-key-of-the-node")
    pickle.loads(without_key)(llama).load(RuntimeOptions())
    assert server.keys == {None}


def test_no_proxy_reads_the_key(woq, server, llama, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", server.url.removesuffix("/v1"))  # A proxy is asked for whole URLs.
    command = ("eval", "--task", "fidelity", "--source", llama, "--limit", 1, "--context", 16)
    woq(*command, "http://model.invalid/v1").fails(2, "would read the key", "no_proxy")
    assert not server.keys
    assert woq(*command, server.url).code == 0
    assert {path for path, _ in server.keys_by_path} == {""}


def writing_task(passages, **generation):
    """Returns the options of `woq eval` for a task that generates."""
    Path("tasks").mkdir(exist_ok=True)
    task = {"task": "write", "dataset_path": "json", "output_type": "generate_until", "doc_to_text": "{{text}}"}
    task |= {"doc_to_target": "a", "generation_kwargs": {"until": ["@@"], **generation}, "test_split": "test"}
    Path("tasks/write.yaml").write_text(json.dumps(task | {"metric_list": [{"metric": "exact_match"}]}))
    return "--task", "write", "--include-path", "tasks", "--data", passages, "--limit", 2


def with_settings(folder, **settings):
    copy = Path(shutil.copytree(folder, "source"))
    tiny.edit_json(copy / "generation_config.json", **settings)
    return copy


def test_a_strict_server_gets_the_fields_that_it_knows_or_is_refused(woq, server, llama, passages):
    command = ("eval", server.url, *writing_task(passages, max_gen_toks=2), "--source")
    source = with_settings(llama, repetition_penalty=1.5)
    plain = {"model", "prompt", "seed", "max_tokens", "temperature", "top_p", "presence_penalty", "frequency_penalty"}
    server.known_fields = plain | {"top_k", "min_p", "repetition_penalty"}
    assert woq(*command, source).code == 0 and server.latest_body["repetition_penalty"] == 1.5
    server.known_fields = plain
    woq(*command, source).fails(2, "sampling settings")
    assert woq(*command, llama).code == 0


@pytest.mark.parametrize("engine", [pytest.param("llama.cpp", marks=ggufs.needs_bindings), "torch"])
def test_a_gguf_generates_with_the_float_models_penalty(woq, llama, passages, engine):
    source = with_settings(llama, repetition_penalty=0.3)  # Below 1 it changes even a random model's answers.
    own = woqtool.quantize(source, gguf_type="F16", head_bits="none").path
    unstated = ggufs.rewrite(own, "other.gguf", {"general.sampling.penalty_repeat": None})

    def answers(*arguments):
        Path("log.jsonl").unlink(missing_ok=True)
        assert woq("eval", *arguments, *writing_task(passages, max_gen_toks=6), "--log-samples", "log.jsonl").code == 0
        return [json.loads(line)["answer"] for line in Path("log.jsonl").read_text().splitlines()]

    expected = answers(source)
    assert answers(own, "--engine", engine) == answers(unstated, "--engine", engine, "--source", source) == expected
    assert answers(unstated, "--engine", engine) != expected


@ggufs.needs_llama_cpp
def test_llama_server_samples_as_the_float_model_and_is_told_apart_for_the_rest(woq, passages):
    tokenizer, model = tiny.tokenizer(), tiny.build("llama").requires_grad_(False)
    for token in range(tiny.VOCABULARY):  # llama-server fails on an answer that is not UTF-8.
        model.lm_head.weight[token] *= tokenizer.decode([token]).strip().isalpha()
    model.generation_config.repetition_penalty = 0.3
    source = tiny.save(model, Path("source"))
    stated = {"general.sampling.penalty_repeat": 3.0, "general.sampling.min_p": 0.99, "general.sampling.mirostat": 2}
    stated["general.sampling.sequence"] = "min_p;temperature"
    path = ggufs.rewrite(woqtool.quantize(source, gguf_type="F16", head_bits="none").path, "other.gguf", stated)
    # The penalty must reach further back than llama-server's own window of 64 tokens.
    prompt = tokenizer.encode(" ".join(tiny.sentences(3)))[:30] + tokenizer.encode("e", add_special_tokens=False) * 70
    # The sixth token would be a tie, which fp16 may break either way.
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=5, do_sample=False)[0, len(prompt) :]
    with ggufs.llama_server(path) as post:
        command = ("eval", post.url, "--source", source)
        woq(*command, "--task", "lambada_openai", "--data", passages).fails(2, "log-probabilities of a prompt")
        assert woq(*command, *writing_task(passages, max_gen_toks=3), "--json").json["passages"] == {"write": 2}
        engine = open_target(post.url, None, lambda: locate(source)).load(RuntimeOptions())
        (greedy,) = engine.generate([prompt], Decoding(5, lambda *_: False, {"do_sample": False}))
        settings = {"do_sample": True, "temperature": 2.0, "top_k": 4, "repetition_penalty": 1.0}
        drawn = engine.generate([prompt[:30]] * 40, Decoding(1, lambda *_: False, settings))
    assert tokenizer.decode(greedy) == tokenizer.decode(expected)
    likeliest = model(torch.tensor([prompt[:30]])).logits[0, -1].topk(4).indices
    texts = {tokenizer.decode(tokens) for tokens in drawn}
    assert len(texts) > 1 and texts <= {tokenizer.decode([token]) for token in likeliest}


def test_a_server_is_gated_and_locked_and_never_cached(woq, server, recipe):
    path = recipe(version=2, variants=[{"name": "served", "checkpoint": server.url}])
    result = woq("run", path, "--update-lock")
    assert result.code == 0 and "only scores hold served" in result.out and woq("run", path).code == 0
    written = [*Path("woq-report").iterdir(), Path("recipe.lock"), *Path(".cache").rglob("*.json")]
    assert not any(KEY.encode() in file.read_bytes() for file in written)
    server.model.model.layers[0].mlp.down_proj.weight.data *= 2
    assert woq("run", path).code == 1
    server.after_prompt = "<think>"
    assert [x["stage"] for x in woq("run", path, "--json").json["variants"][0]["findings"]] == ["template"]


def test_a_lower_bound_is_not_compared_with_an_exact_kl(woq, server, recipe):
    gate = {"metric": "fidelity.kl", "where": {"name": "served"}, "no_worse_than": {"name": "own"}}
    result = woq("run", recipe(variants=[{"name": "served", "checkpoint": server.url}, {"name": "own"}], gates=[gate]))
    assert result.code == 1 and "can't be held" in " ".join(result.out.split())
    server.most = 1
    woq("run", "recipe.yaml").fails(2, "top 5")
