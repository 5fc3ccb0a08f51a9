"""Through the real `openai` package and stock lm-eval."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lm_eval.tasks
import numpy as np
import openai
import pydantic
import pytest
import torch
import transformers
import yaml

import woqtool
from tests import families, oracles, tiny
from tests.server.running import CHAT, TEXT, serving

PROMPT = "The history of the telescope begins"
HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = {"temperature": 0, "max_tokens": 20}
IDS = {"logprobs": 1, "extra_body": {"return_tokens_as_token_ids": True, "ignore_eos": True}}
SALTED = IDS | {"extra_body": IDS["extra_body"] | {"cache_salt": "one caller"}}
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": CITY}} for name in ("weather", "time")]


@pytest.fixture(scope="module")
def exact(checkpoint):
    with serving(checkpoint, "--compute=fp32") as running:
        yield running


@pytest.fixture(scope="module")
def oracle(source, checkpoint):
    return oracles.dequantized_model(source, checkpoint)


def ids_of(reply):
    return [int(name.removeprefix("token_id:")) for name in reply.choices[0].logprobs.tokens]


def test_a_chat_is_what_transformers_writes_streamed_or_whole(exact, oracle, source):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    ids = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    expected = oracle.generate(ids, max_new_tokens=20, do_sample=False)[0, ids.shape[1] :]
    whole = exact.chat(HELLO, **GREEDY)
    assert whole.choices[0].message.content == tokenizer.decode(expected).lstrip()
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (ids.shape[1], 20)
    *chunks, last = exact.chat(HELLO, stream=True, stream_options={"include_usage": True}, **GREEDY)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


@pytest.mark.parametrize("new", [0, 3])
def test_echo_gives_the_log_probabilities_of_a_prompt_of_several_steps(exact, oracle, new):
    prompt = np.random.default_rng(0).integers(1, tiny.VOCABULARY, 600).tolist()
    reply = exact.complete(prompt, echo=True, max_tokens=new, seed=1, **IDS | {"logprobs": 3})
    tokens, scores = ids_of(reply), reply.choices[0].logprobs
    assert (tokens[:600], len(tokens), scores.token_logprobs[0]) == (prompt, 600 + new, None)
    expected = oracle(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1).detach().numpy()
    np.testing.assert_allclose(scores.token_logprobs[1:], expected[np.arange(len(expected)), tokens[1:]], atol=2e-4)
    np.testing.assert_allclose([max(top.values()) for top in scores.top_logprobs[1:]], expected.max(1), atol=2e-4)


def test_penalties_and_biases_follow_openais_formula(exact, oracle):
    tokens, counts = [5, 6, 7], np.zeros(tiny.VOCABULARY)
    for _ in range(30):
        logits = oracle(torch.tensor([tokens])).logits[0, -1].detach().numpy() - 0.3 * counts + 1.5 * (counts > 0)
        logits[9] += 2
        tokens.append(int(logits.argmax()))
        counts[tokens[-1]] += 1
    options = {"frequency_penalty": 0.3, "presence_penalty": -1.5, "logit_bias": {"9": 2}}
    assert ids_of(exact.complete([5, 6, 7], temperature=0, max_tokens=30, **options, **IDS)) == tokens[3:]


def test_a_stop_string_ends_the_text_before_it(server):
    whole = server.complete(PROMPT, **GREEDY).choices[0].text
    stop = whole[12:17]
    chunks = [chunk.choices[0] for chunk in server.complete(PROMPT, stop=["never", stop], stream=True, **GREEDY)]
    assert ("".join(chunk.text for chunk in chunks), chunks[-1].finish_reason) == (whole[: whole.index(stop)], "stop")


def test_seeds_and_choices(server):
    first, again, other = ([c.text for c in server.complete([PROMPT, "A"], n=2, seed=s).choices] for s in (1, 1, 2))
    assert first == again
    assert len({*first, *other}) == 8


def test_a_request_gets_the_same_bits_alone_under_load_and_cached(checkpoint):
    random = np.random.default_rng(1)
    start = random.integers(1, tiny.VOCABULARY, 300).tolist()
    prompts = [start[: random.integers(20, 300)] + random.integers(1, 300, 7 * i).tolist() for i in range(24)]

    def ask(server, index):
        reply = server.complete(prompts[index], seed=index, max_tokens=24, **SALTED)
        return reply.choices[0].logprobs, reply.usage.prompt_tokens_details.cached_tokens

    with serving(checkpoint, "--max-sequences=8") as server:
        # A prompt that is echoed takes nothing from the cache.
        alone = [server.complete(p, seed=i, max_tokens=24, echo=True, **IDS) for i, p in enumerate(prompts)]
        with ThreadPoolExecutor(12) as pool:
            loaded = list(pool.map(lambda index: ask(server, index), range(24)))
    assert not any(reply.usage.prompt_tokens_details.cached_tokens for reply in alone)
    assert sum(cached > 0 for _, cached in loaded) > 12
    for reply, (scores, _) in zip(alone, loaded, strict=True):
        own = reply.choices[0].logprobs
        assert (own.tokens[-24:], own.token_logprobs[-24:]) == (scores.tokens, scores.token_logprobs)


@pytest.mark.parametrize("name", ["gemma 3", "qwen3.5", "lfm2"])
def test_a_cache_that_cannot_go_back_is_reused_for_the_next_turn(name, tmp_path):
    path = woqtool.quantize(families.save(name, tmp_path / "model"), "model.safetensors").path
    first = [{"role": "user", "content": " ".join(tiny.sentences(3))}]
    second = [*first, {"role": "assistant", "content": "Yes."}, *HELLO]
    with serving(path) as server:
        length = server.chat(first, **GREEDY).usage.prompt_tokens
        cached, fresh = (
            server.chat(second, logprobs=True, extra_body=x, **GREEDY) for x in ({}, {"cache_prompt": False})
        )
    assert cached.usage.prompt_tokens_details.cached_tokens >= length - 16 > 80
    assert (fresh.usage.prompt_tokens_details.cached_tokens, fresh.choices) == (0, cached.choices)


@pytest.mark.parametrize("family", ["gpt_neox", "mamba"])
def test_other_families_are_served_by_the_torch_engine(family, tmp_path):
    path = woqtool.quantize(tiny.save(family, tmp_path / "model"), "model.safetensors").path
    oracle = oracles.dequantized_model(tmp_path / "model", path)
    with serving(path, "--compute=fp32") as server:
        reply = server.complete([5, 6, 7, 8], echo=True, seed=0, max_tokens=6, **IDS)
    tokens = ids_of(reply)
    expected = oracle(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1).detach().numpy()
    np.testing.assert_allclose(reply.choices[0].logprobs.token_logprobs[1:], expected[range(9), tokens[1:]], atol=2e-4)


def test_a_native_family_loads_no_torch(server):
    server.chat("Hello", tools=TOOLS, max_tokens=2)
    assert "libtorch" not in Path(f"/proc/{server.process.pid}/maps").read_text()


def test_output_follows_a_schema(server):
    class Answer(pydantic.BaseModel):
        sure: bool
        digits: list[pydantic.conint(ge=0, le=9)] = pydantic.Field(min_length=2, max_length=4)

    reply = server.client.chat.completions.parse(model=server.name, messages=HELLO, response_format=Answer, n=5, seed=0)
    assert all(isinstance(choice.message.parsed, Answer) and choice.finish_reason == "stop" for choice in reply.choices)


def test_a_tool_that_is_asked_for_is_called_and_its_result_goes_back(server):
    choice = server.chat("Hello", tools=TOOLS, tool_choice={"type": "function", "function": {"name": "time"}}).choices[
        0
    ]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "time")
    assert json.loads(call.function.arguments) in ({"city": "Oslo"}, {"city": "Lima"})
    history = [*HELLO, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "noon"}]
    assert server.chat(history, tools=TOOLS, max_tokens=1).usage.prompt_tokens > 60


def test_lambada_through_lm_evals_client_is_woq_evals(server, checkpoint, source, passages, monkeypatch):
    task = yaml.safe_load((Path(lm_eval.tasks.__file__).parent / "lambada/lambada_openai.yaml").read_text())
    files = {"data_files": {"test": str(passages)}, "cache_dir": "datasets"}
    task |= {"task": "from_file", "dataset_path": "json", "dataset_name": None, "dataset_kwargs": files}
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)  # runs pip
    arguments = {"base_url": f"{server.url}/completions", "model": server.name, "tokenizer": str(source)}
    manager = lm_eval.tasks.TaskManager(include_defaults=False)
    theirs = lm_eval.simple_evaluate(
        "local-completions", arguments, [task], batch_size=4, task_manager=manager, bootstrap_iters=0
    )
    ours = woqtool.evaluate(checkpoint, "lambada_openai", data=passages).results["lambada_openai"]
    (scores,) = theirs["results"].values()
    assert (scores["perplexity,none"], scores["acc,none"]) == pytest.approx((ours["perplexity"], ours["acc"]), rel=1e-5)


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (TEXT, {"suffix": "x"}, "suffix"),
        (TEXT, {"best_of": 2}, "best_of"),
        (TEXT, {"temperature": "1"}, "temperature"),
        (TEXT, {"logprobs": 21}, "logprobs"),
        (TEXT, {"prompt": [tiny.VOCABULARY]}, "prompt"),
        (TEXT, {"prompt": [[]]}, "prompt"),
        (TEXT, {"prompt": "word " * 2000}, "context"),
        (TEXT, {"max_tokens": 1024}, "context"),
        (TEXT, {"logit_bias": {"999": 1}}, "logit_bias"),
        (TEXT, {"repeat_penalty": 1.1, "repetition_penalty": 1.2}, "differ"),
        (CHAT, {"audio": {}}, "audio"),
        (CHAT, {"modalities": ["text", "audio"]}, "modalities"),
        (CHAT, {"temprature": 0}, "temprature"),
        (CHAT, {"messages": [HELLO[0] | {"images": ["AAAA"]}]}, "images"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "messages"),
        (CHAT, {"tool_choice": "required"}, "tool"),
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {}}}}}, "schema"),
    ],
)
def test_what_is_not_supported_is_refused(server, path, body, cause):
    status, reply = server.ask(path, ({"prompt": "A"} if path == TEXT else {"messages": HELLO}) | body)
    assert (status, set(reply["error"])) == (400, {"message", "type", "param", "code"})
    assert cause in reply["error"]["message"]


def test_models_and_names(server):
    assert [model.id for model in server.client.models.list()] == ["chatty"]
    with pytest.raises(openai.NotFoundError, match="chatty"):
        server.client.completions.create(model="gpt-4", prompt="A")
