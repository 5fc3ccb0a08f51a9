"""A GGUF behind the server. The oracle is the tokenizer of its source, and `Generator` on the same file."""

import json

import openai
import pytest

import woqtool
from tests import ggufs
from tests.server.running import serving
from woqtool.engines.speculation.options import SpeculationOptions
from woqtool.runtime.options import RuntimeOptions
from woqtool.server.model import ServedModel
from woqtool.server.settings import ServerSettings
from woqtool.storage.opening import open_model_file

SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def file(marked_checkpoint):
    woqtool.export(marked_checkpoint, path := marked_checkpoint.with_suffix(".gguf"), format="gguf")
    return path


@pytest.mark.parametrize("engine", ["auto", pytest.param("llama.cpp", marks=ggufs.needs_bindings)])
def test_it_serves_as_the_checkpoint_does(file, marked, engine):
    said, greedy = "Gr\u00f6\u00dfe<|im_end|>", {"temperature": 0, "max_tokens": 6}
    with serving(file, "--engine", engine) as server:
        assert server.name == "marked" and ("native engine" in server.log) == (engine == "auto")
        reply = server.chat(said, **greedy)
        assert reply.usage.prompt_tokens == marked.chat(said, **greedy).usage.prompt_tokens
        expected = woqtool.Generator(file, engine=engine, threads=1).generate(said, chat=True, max_new_tokens=6)
        assert reply.choices[0].message.content == expected.text
        form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}
        assert json.loads(server.chat("Hi", response_format=form, seed=0).choices[0].message.content).keys() == {"ok"}
        if engine == "auto":
            assert server.complete(said, echo=True, logprobs=0, max_tokens=0).choices[0].logprobs.tokens == [
                "Gr\u00f6\u00dfe",
                "<|im_end|>",
            ]
        else:
            with pytest.raises(openai.BadRequestError, match="echo"):
                server.complete(said, echo=True, logprobs=0)


@pytest.mark.parametrize(("keys", "temperature"), [({}, 1), ({"general.sampling.temp": 0.0}, 0)])
def test_it_is_greedy_only_if_the_file_says_so(ours, keys, temperature):
    served = ServedModel(
        open_model_file(ggufs.rewrite(ours, "m.gguf", keys)),
        ServerSettings(),
        RuntimeOptions(threads=1),
        SpeculationOptions(),
    )
    assert served.sampling.temperature == temperature
