"""What a server says about itself and its model. Beyond the model's name, little of this is in OpenAI's API."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from woqtool.base.errors import InputError
from woqtool.base.text import some_of
from woqtool.engines.interface import RUNTIME_KEYS
from woqtool.engines.remote.client import Client, Refused

LLAMA_SERVER, OLLAMA = "llama-server", "Ollama"
# Where each program states its version: the route, the reply's key, and the program if the route identifies one.
VERSIONS = (("/version", "version", None), ("/props", "build_info", LLAMA_SERVER), ("/api/version", "version", OLLAMA))


@dataclass(frozen=True)
class Description:
    name: str  # the model's name, for requests
    program: str | None
    version: str | None
    max_model_len: int | None  # vLLM's and woq's context length
    slot_context: int | None  # llama-server's context length for one request
    weight_bytes: int | None  # the size of the tensors that llama-server has loaded

    @property
    def context(self) -> int | None:
        return self.max_model_len or self.slot_context

    def runtime(self, client: Client, fingerprint: str | None) -> dict[str, Any]:
        """Returns the facts to record beside a result. A reply's `fingerprint` stands in for an unknown version."""
        version, name = (client.quoted(text) for text in (self.version or fingerprint or "unknown", self.name))
        known = {"engine": "server", "engine_version": version, "server": self.program, "served_name": name}
        return dict.fromkeys(RUNTIME_KEYS) | known | {"top_logprobs": None, "on_policy": False}


def describe_server(client: Client, wanted: str | None) -> Description:
    """Asks the server about the model of the `wanted` name, or about its only model."""
    name, model = _served_model(client, wanted)
    program, version, reply = _version(client)
    slot_context = _count(reply.get("default_generation_settings"), "n_ctx")
    return Description(
        name, program, version, _count(model, "max_model_len"), slot_context, _count(model.get("meta"), "size")
    )


def listed_models(reply: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    return {str(model["id"]): dict(model) for model in reply["data"] or ()}


def chosen_model(names: Mapping[str, Any], wanted: str | None) -> str | None:
    """Returns the listed name that `wanted` stands for, if any. Ollama lists a name without a tag as NAME:latest."""
    if wanted is None:
        return next(iter(names)) if len(names) == 1 else None
    return next((name for name in (wanted, f"{wanted}:latest") if name in names), None)


def tensor_types(client: Client, description: Description) -> dict[str, str]:
    """Returns the type of each tensor by its name, if the server lists them, as Ollama does."""
    if description.program == OLLAMA:
        with suppress(Exception):
            reply = client.ask_once(f"{client.root}/api/show", {"model": description.name})
            return {str(tensor["name"]): client.quoted(tensor["type"]) for tensor in reply["tensors"]}
    return {}


def _served_model(client: Client, wanted: str | None) -> tuple[str, dict[str, Any]]:
    try:
        served = client.ask("/models", None, listed_models)
    except Refused:
        if wanted is None:
            raise
        return wanted, {}
    if (name := chosen_model(served, wanted)) is None:
        names = client.quoted(some_of(list(served), 8)) or "no model"
        raise InputError(f"{client.url} serves {names}. Choose one with --served-name.")
    return name, served[name]


def _version(client: Client) -> tuple[str | None, str | None, Mapping[str, Any]]:
    """Returns the program, its version, and the reply that holds the version."""
    for route, key, program in VERSIONS:
        with suppress(Exception):
            if isinstance((reply := client.ask_once(client.root + route, None))[key], str):
                return program, reply[key], reply
    return None, None, {}


def _count(holder: object, key: str) -> int | None:
    value = holder.get(key) if isinstance(holder, Mapping) else None
    return value if type(value) is int and value > 0 else None
