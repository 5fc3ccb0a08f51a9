"""The bodies of requests. A parameter that isn't here is refused, since it might have changed the answer."""

from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar, get_args

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from woqtool.server.errors import ApiError, unsupported
from woqtool.server.settings import MAX_KEYS, MAX_STOP_CHARACTERS, MAX_STOPS, MAX_TOP_LOGPROBS
from woqtool.tokenization.history import REASONING_KEYS

Item = TypeVar("Item")

# Only the first error is reported. pydantic would otherwise keep one for each bad item, at 500 times the body's size.
Items = Annotated[list[Item], Field(fail_fast=True)]
Count = Annotated[int, Field(ge=0, le=2**31)]
TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
Bias = Annotated[float, Field(ge=-100, le=100)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS: tuple[str, ...] = get_args(Effort)
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]


def _few_keys(value: Any) -> Any:
    if isinstance(value, dict) and len(value) > MAX_KEYS:
        raise ValueError(f"an object may have at most {MAX_KEYS:,} keys")
    return value


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_prompts(value: Any) -> Any:
    is_tokens = isinstance(value, list) and value and isinstance(value[0], int)
    return [value] if is_tokens else _as_list(value)


def _as_parts(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)
    # These keys can't change the answer.
    ignored: ClassVar[tuple[str, ...]] = ()
    # These keys ask for a feature that woq lacks, unless they have the value that is given here.
    idle: ClassVar[dict[str, Any]] = {}

    @model_validator(mode="before")
    @classmethod
    def _without_idle_keys(cls, given: Any) -> Any:
        """Drops the ignored keys, the idle ones, and nulls, which clients send for what they leave unset."""
        if not isinstance(given, dict):
            return given
        kept = {key: value for key, value in _few_keys(given).items() if value not in (None, cls.idle.get(key))}
        if cls.model_config["extra"] == "ignore" and (lacking := kept.keys() & cls.idle):
            raise ValueError(f"{min(lacking)} is not supported")
        return {key: value for key, value in kept.items() if key not in cls.ignored}


class Echoed(Strict):
    """A part of a conversation, which clients send back with notes of their own that no template reads."""

    model_config = ConfigDict(extra="ignore")


class StreamOptions(Strict):
    ignored = ("include_obfuscation",)

    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(Strict):
    name: str = ""
    description: str = ""
    strict: bool = True
    schema_: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None


class Request(Strict):
    ignored = (
        *("user", "safety_identifier", "metadata", "store", "service_tier", "prediction", "verbosity"),
        *("prompt_cache_retention", "prompt_cache_options", "include_reasoning", "request_id", "keep_alive"),
        *("provider_specific_fields", "extra_headers", "priority", "timings_per_token", "usage"),
    )
    idle: ClassVar[dict[str, Any]] = {
        "modalities": ["text"],
        "suffix": "",
        "best_of": 1,
        "functions": [],
        "stop": "",
        "echo": False,
        "min_tokens": 0,
        "stop_token_ids": [],
        "skip_special_tokens": True,
        "use_beam_search": False,
        "length_penalty": 1,
        "typical_p": 1,
        "mirostat": 0,
        "extra_body": {},
        "function_call": "none",
    }

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Field(ge=1, le=128)] = 1
    stop: Annotated[Items[Stop], BeforeValidator(_as_list), Field(max_length=MAX_STOPS)] = []
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: Annotated[dict[TokenId, Bias], BeforeValidator(_few_keys)] = {}
    response_format: ResponseFormat = ResponseFormat()
    prompt_cache_key: str = ""
    # The remaining parameters are not OpenAI's. They have the names that vLLM or llama-server gives them.
    cache_salt: str = ""
    cache_prompt: bool = True
    top_k: Annotated[int, Field(ge=-1, le=2**31)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    repeat_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    ignore_eos: bool = False
    return_tokens_as_token_ids: bool = False

    @model_validator(mode="after")
    def _with_one_penalty(self) -> Self:
        if len({self.repetition_penalty, self.repeat_penalty} - {None}) > 1:
            raise ApiError("repetition_penalty and repeat_penalty differ. Give only one.", "repeat_penalty")
        self.repetition_penalty = self.repetition_penalty or self.repeat_penalty
        return self


class CompletionRequest(Request):
    prompt: Annotated[Items[str | Items[Count]], BeforeValidator(_as_prompts), Field(min_length=1)]
    max_tokens: Count | None = None
    echo: bool = False
    logprobs: TopCount | None = None
    add_special_tokens: bool = True


class TextPart(Echoed):
    type: Literal["text", "refusal"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


class Call(Echoed):
    name: str
    arguments: str = ""


class ToolCall(Echoed):
    id: str
    type: Literal["function"] = "function"
    function: Call


class Message(Echoed):
    idle: ClassVar[dict[str, Any]] = {"audio": None, "images": [], "function_call": None}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Items[TextPart], BeforeValidator(_as_parts)] | None = None
    refusal: str = ""
    name: str | None = None
    tool_calls: Items[ToolCall] = []
    tool_call_id: str | None = None
    reasoning_content: str | None = Field(None, validation_alias=AliasChoices(*REASONING_KEYS))


class Function(Echoed):
    name: Annotated[str, Field(pattern=r"^[\w.-]{1,128}$")]
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}
    strict: bool = False


class Tool(Echoed):
    type: Literal["function"]
    function: Function


class ToolSubset(Strict):
    mode: Literal["auto", "required"]
    tools: Annotated[Items[Tool], Field(max_length=128)]


class AllowedTools(Strict):
    type: Literal["allowed_tools"]
    allowed_tools: ToolSubset


class Reasoning(Strict):
    ignored = ("summary", "exclude")

    effort: Effort | None = None


class ChatRequest(Request):
    messages: Annotated[Items[Message], Field(min_length=1)]
    max_tokens: Annotated[Count, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[Count, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: Annotated[Items[Tool], Field(max_length=128)] = []
    tool_choice: Literal["none", "auto", "required"] | Tool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    reasoning: Reasoning = Reasoning()
    chat_template_kwargs: Annotated[dict[str, Any], BeforeValidator(_few_keys)] = {}
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None  # vLLM's clients must turn it off to continue a message.

    @model_validator(mode="after")
    def _with_an_answer_to_write(self) -> Self:
        if self.add_generation_prompt == self.continue_final_message:
            message = "add_generation_prompt must be the opposite of continue_final_message. Leave it out."
            raise ApiError(message, "add_generation_prompt")
        return self


def parse_body(kind: type[Request], body: bytes) -> Request:
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
    # pydantic's location also names the branch of a union that was tried, which is left out here.
    param = ".".join(str(part)[:60] for part in first["loc"] if "[" not in str(part))
    if first["type"] == "extra_forbidden":
        raise unsupported(param, f"{param} is not supported. Leave it out.")
    if not param:
        raise ApiError(f"The body must be a JSON object. {first['msg']}.")
    raise ApiError(f"{param}: {first['msg']}.", param)
