import json
import signal
import socket

import pytest
from pydantic import ValidationError

from tests import tiny
from tests.server import soak
from tests.server.running import TEXT, serving
from woqtool.server.schema import CompletionRequest

LONG = {"prompt": "A secret", "max_tokens": 1000, "ignore_eos": True}


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff\xfe", b'{"prompt": "\\ud800"}', b"[" * 100_000])
def test_a_malformed_body_is_a_400(server, body):
    status, reply = server.ask(TEXT, body)
    assert (status, reply["error"]["type"]) == (400, "invalid_request_error")


def test_only_the_first_of_many_faults_is_kept():
    for body in ({"prompt": [-1] * 1000}, {"prompt": "A", "logit_bias": {str(-i): 0 for i in range(3000)}}):
        with pytest.raises(ValidationError) as refusal:
            CompletionRequest.model_validate(body)
        assert refusal.value.error_count() <= 2


def test_a_special_token_can_be_a_stop_string_and_takes_no_place_in_the_text(server):
    tokenizer = tiny.tokenizer()
    body = {"prompt": "A", "ignore_eos": True, "logit_bias": {str(tokenizer.eos_token_id): 100}, "max_tokens": 3}
    choice = server.ask(TEXT, body | {"logprobs": 0})[1]["choices"][0]
    assert (choice["text"], choice["logprobs"]["text_offset"], choice["finish_reason"]) == ("", [0, 0, 0], "length")
    reply = server.ask(TEXT, body | {"stop": tokenizer.eos_token})[1]
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]) == ("stop", 1)


def test_a_large_body_is_refused_unread(server):
    assert server.ask(TEXT, b"", **{"Content-Length": "8000001"})[0] == 413


def test_a_key_guards_all_but_health_and_metrics(checkpoint, server):
    assert server.ask(TEXT, {"prompt": "A"}, Origin="http://page.example")[0] == 403
    with serving(checkpoint, "--api-key=sesame") as guarded:
        assert [guarded.ask(path)[0] for path in ("/health", "/metrics", "/v1/models")] == [200, 200, 401]
        keys = ("", "Bearer sesam", "Bearer sesame")
        assert [guarded.ask(TEXT, {"prompt": "A"}, Authorization=key)[0] for key in keys] == [401, 401, 200]

        def from_page(path, body=None, method=None, **headers):
            response = guarded.send(path, body, method, Origin="http://page.example", **headers).getresponse()
            return response.status, response.getheader("Access-Control-Allow-Origin")

        asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-client"}
        assert from_page(TEXT, method="OPTIONS", **asks) == (200, "*")
        assert [from_page(TEXT, {"prompt": "A"}, Authorization=key) for key in keys[1:]] == [(401, "*"), (200, "*")]
        assert from_page("/metrics") == (200, None)


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_is_a_429_and_a_client_that_leaves_frees_its_place(checkpoint, stream):
    with serving(checkpoint, "--max-sequences=1", "--max-queue=99") as server:
        leaving = server.send(TEXT, LONG | {"n": 100, "stream": stream})
        server.wait_until("woq_sequences_running", 1)
        assert server.ask(TEXT, LONG | {"n": 90})[0] == 429
        leaving.close()
        server.wait_until("woq_sequences_waiting", 0)
        server.wait_until("woq_sequences_running", 0)
        assert server.metric("woq_generated_tokens_total") < 90_000
        assert server.ask(TEXT, {"prompt": "A", "n": 100, "max_tokens": 1})[0] == 200
        server.process.terminate()
        assert ["client left" in line for line in server.process.stderr] == [True]


def test_sequences_wait_for_kv_memory(checkpoint, woq):
    woq("serve", checkpoint, "--port=0", "--kv-memory=1000").fails(2, "KV cache", "--context")
    with serving(checkpoint, "--kv-memory=1MB") as server:
        connection = server.send(TEXT, LONG | {"n": 6, "stream": True})
        seen = [server.metric("woq_kv_cache_bytes") for line in connection.getresponse() if b'"length"' in line]
    assert len(seen) == 6
    assert 0 < max(seen) <= 1e6


def test_sigterm_drains_and_no_prompt_is_logged(checkpoint):
    with serving(checkpoint, "--max-sequences=1") as server:
        server.ask(TEXT, LONG | {"max_tokens": "A secret"})
        connection = server.send(TEXT, LONG | {"n": 8})
        server.wait_until("woq_sequences_running", 1)
        server.process.send_signal(signal.SIGTERM)
        assert json.load(connection.getresponse())["usage"]["completion_tokens"] == 8000
        assert server.process.wait(60) == 0
        assert "secret" not in server.log + server.process.stderr.read()


def test_a_port_that_is_taken(checkpoint, woq):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        woq("serve", checkpoint, "--port", taken.getsockname()[1]).fails(2, "--port")


def test_mixed_requests_get_right_answers(checkpoint):
    outcomes, _ = soak.run(checkpoint, 150)
    assert outcomes.keys() >= {"right", "refused", "left"}
