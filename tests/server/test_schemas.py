"""A model that writes at random within a constraint must still give what pydantic and jsonschema accept."""

import enum
import json
import pathlib
import uuid
from types import SimpleNamespace
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest
from pydantic import Field

from tests.templates import byte_level, chat_format, published, with_own_marks
from woqtool.server.chat_task import answer_rules, conversation_of, format_constraint
from woqtool.server.errors import ApiError
from woqtool.server.schema import ChatRequest
from woqtool.server.vocabulary import Vocabulary
from woqtool.tokenization.text_stream import decode

HELLO = [{"role": "user", "content": "Hello"}]
Colour = enum.StrEnum("Colour", ["red", "green"])
Cat = pydantic.create_model("Cat", kind=(Literal["cat"], "cat"), __config__={"extra": "forbid"})
Dog = pydantic.create_model("Dog", kind=(Literal["dog"], "dog"), __config__={"extra": "forbid"})
TYPES = {
    "path": pathlib.Path,
    "uuid4": pydantic.UUID4,
    "secret": pydantic.SecretStr,
    "base64": pydantic.Base64Bytes,
    "address": pydantic.IPvAnyAddress,
    "enum keys": dict[Colour, bool],
    "uuid keys": dict[uuid.UUID, bool],
    "short keys": dict[Annotated[str, Field(min_length=2, max_length=3)], bool],
    "set": set[Colour],
    "union": Annotated[Cat | Dog, Field(discriminator="kind")],
    "keywords as names": pydantic.create_model("Odd", format=(bool, ...), uniqueItems=(bool, ...)),
}


def served(chat, tokenizer):
    size, stops = tokenizer.backend.get_vocab_size(), {tokenizer.eos_token_id}
    engine = SimpleNamespace(tokenizer=tokenizer, vocabulary=size, stop_tokens=stops)
    return SimpleNamespace(chat=chat, engine=engine, vocabulary=Vocabulary(engine))


@pytest.fixture(scope="module")
def model():
    backend = byte_level()
    backend.add_special_tokens(["</s>"])
    return served(*chat_format("", backend))


def written(model, schema, seed, **options):
    form = {"type": "json_schema", "json_schema": {"schema": schema, **options}}
    constraint = format_constraint(model, ChatRequest.model_validate({"messages": HELLO, "response_format": form}))
    random, tokens = np.random.default_rng(seed), []
    while not constraint.is_complete:
        logits = random.gumbel(size=model.engine.vocabulary).astype(np.float32)
        logits[model.engine.tokenizer.encode('"')] += 2
        constraint.apply(logits)
        tokens.append(int(logits.argmax()))
        constraint.accept(tokens[-1])
    return decode(model.engine.tokenizer, tokens, skip_special_tokens=True)


@pytest.mark.parametrize("name", TYPES)
def test_pydantics_types(model, name):
    adapter = pydantic.TypeAdapter(TYPES[name])
    texts = {written(model, adapter.json_schema(), seed) for seed in range(8)}
    assert len(texts) > 1
    for text in texts:
        adapter.validate_json(text)
        jsonschema.validate(json.loads(text), adapter.json_schema())


@pytest.mark.parametrize("text", ["</s>", "a<b>", "Gr\u00f6\u00dfe"])
def test_a_schema_may_spell_an_added_token(text):
    backend = byte_level()
    backend.add_special_tokens(["</s>"])
    backend.add_tokens(["<b>", "Gr\u00f6\u00dfe"])
    assert json.loads(written(served(*chat_format("", backend)), {"const": text}, 0)) == text


def test_a_union_of_key_names_and_of_a_decimals_forms(model):
    decimal = {"anyOf": [{"type": "number"}, {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}]}
    names = {"anyOf": [{"const": "a"}, {"enum": ["b"]}]}
    schema = {"type": "object", "propertyNames": names, "additionalProperties": decimal, "minProperties": 1}
    jsonschema.validate(json.loads(written(model, schema, 0)), schema)


def test_what_cannot_be_enforced_is_refused_unless_strict_is_false(model):
    schema = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True, "maxItems": 2}
    with pytest.raises(ApiError, match="uniqueItems"):
        written(model, schema, 0)
    assert isinstance(json.loads(written(model, schema, 0, strict=False)), list)


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#/$defs/none"},
        {"$ref": "#"},
        {"format": []},
        {"propertyNames": {"enum": 1}},
        {"allOf": 1, "format": "uuid4"},
    ],
)
def test_a_broken_schema_is_refused(model, schema):
    with pytest.raises(ApiError):
        written(model, schema, 0)


@pytest.mark.parametrize(
    ("name", "opening", "closing"),
    [
        ("Qwen-Qwen3-0.6B", "<think>No <tool_call> yet.</think>Wait.\n<tool_call>", "\n</tool_call>"),
        ("Qwen3.5-4B", "So.</think>Wait.<tool_call>\n<function=paint>", "\n</function>\n</tool_call>"),
        ("GLM-4.6", "Wait.<tool_call>paint\n", "</tool_call>"),
        ("GLM-4.6", "Wait.<tool_call>paint</tool_call>", ""),
        ("google-gemma-4-31B-it", "Wait.<|tool_call>call:paint{", "<tool_call|>"),
        ("ibm-granite-granite-3.3-2B-Instruct", "Wait.<|tool_call|>", ""),
        ("Mistral-Small-3.2-24B-Instruct-2506", "Wait.[TOOL_CALLS]paint[ARGS]", ""),
        ("meta-llama-Llama-3.2-3B-Instruct", '{"name"', ""),
        ("openai-gpt-oss-120b", "<|channel|>commentary to=functions.paint <|constrain|>json<|message|>", ""),
    ],
)
def test_a_strict_call_is_held_in_each_models_syntax(name, opening, closing):
    chat, tokenizer, _ = with_own_marks(published(name))
    schema = {"properties": {"colour": {"enum": ["red", "</tool_call>"]}}, "required": ["colour"]}
    tools = [{"type": "function", "function": {"name": "paint", "strict": True, "parameters": schema}}]
    request = ChatRequest.model_validate({"messages": HELLO, "tools": tools, "parallel_tool_calls": False})
    conversation = conversation_of(chat, request)
    reader = answer_rules(served(chat, tokenizer), request, conversation, chat.prompt(conversation, None))[1]()
    parts, random = [], np.random.default_rng(0)

    def write(token):
        reader.accept(token)
        parts.append(reader.read(tokenizer.decode([token]), False))

    for token in tokenizer.encode(opening):
        assert reader.constraint is None
        write(token)
    while reader.constraint:
        logits = random.normal(size=tokenizer.backend.get_vocab_size()).astype(np.float32)
        reader.constraint.apply(logits)
        write(int(logits.argmax()))
    parts.append(reader.read(closing, True))
    (call,) = [call for part in parts for call in part.calls]
    assert (call["name"], "".join(part.content for part in parts).strip()) == ("paint", "Wait." * ("Wait." in opening))
    jsonschema.validate(json.loads(call["arguments"]), schema)
