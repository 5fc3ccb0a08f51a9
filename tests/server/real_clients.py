"""Drives a running `woq serve` with four client libraries: `python tests/server/real_clients.py URL [NAME ...]`.

It needs a real model that calls tools, and `pip install openai-agents 'pydantic-ai-slim[openai]' litellm`. Each check
runs whole and streamed. With RECORD=FILE, it writes the requests that the libraries sent, as in client_requests.json.
"""

import asyncio
import json
import os
import sys
from pathlib import Path

os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"  # LiteLLM would otherwise download its price list.

import agents
import litellm
import openai
import pydantic
import pydantic_ai
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

URL = sys.argv[1]
MODEL = openai.OpenAI(base_url=URL, api_key="none").models.list().data[0].id
WEATHER = "What is the weather in Oslo? Use the tool."
CAPITAL = "Name the capital of Norway, and its country."
SAMPLING = {"temperature": 0, "max_tokens": 500}
sent, asked = [], []


class Place(pydantic.BaseModel):
    city: str
    country: str


class Report(pydantic.BaseModel):
    city: str
    degrees: int


class Query(pydantic.BaseModel):
    city: str


def get_weather(city: str) -> str:
    """Gets the current weather in a city."""
    asked.append(city)
    return "17 degrees and sunny"


async def record(request):
    sent.append(json.loads(request.content))


HTTP = openai.DefaultAsyncHttpxClient(event_hooks={"request": [record]})
CLIENT = openai.AsyncOpenAI(base_url=URL, api_key="none", max_retries=0, timeout=1800, http_client=HTTP)
TOOL = openai.pydantic_function_tool(Query, name="get_weather", description=get_weather.__doc__)


async def through_openai(streams, messages, **options):
    if not streams:
        return await CLIENT.chat.completions.parse(model=MODEL, messages=messages, **SAMPLING, **options)
    async with CLIENT.chat.completions.stream(model=MODEL, messages=messages, **SAMPLING, **options) as stream:
        return await stream.get_final_completion()


async def through_litellm(streams, messages, **options):
    options |= {"model": f"openai/{MODEL}", "client": CLIENT, "api_base": URL, "api_key": "none", "timeout": 1800}
    reply = await litellm.acompletion(messages=messages, stream=streams, **SAMPLING, **options)
    return litellm.stream_chunk_builder([chunk async for chunk in reply]) if streams else reply


async def through_agents(streams, prompt, **options):
    model = agents.OpenAIChatCompletionsModel(MODEL, CLIENT)
    agent = agents.Agent("helper", model=model, model_settings=agents.ModelSettings(**SAMPLING), **options)
    if not streams:
        return (await agents.Runner.run(agent, prompt, max_turns=3)).final_output
    result = agents.Runner.run_streamed(agent, prompt, max_turns=3)
    async for _ in result.stream_events():
        pass
    return result.final_output


async def through_pydantic_ai(streams, prompt, **options):
    model = OpenAIChatModel(MODEL, provider=OpenAIProvider(openai_client=CLIENT))
    agent = pydantic_ai.Agent(model, model_settings=SAMPLING, **options)
    limits = pydantic_ai.UsageLimits(request_limit=3)
    if not streams:
        return (await agent.run(prompt, usage_limits=limits)).output
    async with agent.run_stream(prompt, usage_limits=limits) as result:
        return await result.get_output()


async def tool_loop(complete, streams):
    messages = [{"role": "user", "content": WEATHER}]
    message = (await complete(streams, messages, tools=[TOOL])).choices[0].message
    messages.append(message.model_dump())
    for call in message.tool_calls:
        result = get_weather(**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return (await complete(streams, messages, tools=[TOOL])).choices[0].message.content


async def parsed(complete, streams):
    reply = await complete(streams, [{"role": "user", "content": CAPITAL}], response_format=Place)
    return Place.model_validate_json(reply.choices[0].message.content)


CHECKS = {
    "openai tool": lambda streams: tool_loop(through_openai, streams),
    "openai schema": lambda streams: parsed(through_openai, streams),
    "litellm tool": lambda streams: tool_loop(through_litellm, streams),
    "litellm schema": lambda streams: parsed(through_litellm, streams),
    "agents tool": lambda streams: through_agents(streams, WEATHER, tools=[agents.function_tool(get_weather)]),
    "agents schema": lambda streams: through_agents(streams, CAPITAL, output_type=Place),
    "agents tool and schema": lambda streams: through_agents(
        streams, WEATHER, tools=[agents.function_tool(get_weather)], output_type=Report
    ),
    "pydantic-ai tool": lambda streams: through_pydantic_ai(streams, WEATHER, tools=[get_weather]),
    "pydantic-ai schema": lambda streams: through_pydantic_ai(
        streams, CAPITAL, output_type=pydantic_ai.NativeOutput(Place)
    ),
    "pydantic-ai tool and schema": lambda streams: through_pydantic_ai(
        streams, WEATHER, tools=[get_weather], output_type=Report
    ),
}


async def main():
    """Returns how many checks failed. One with a tool passes only if the tool ran and its result is in the answer."""
    agents.set_tracing_disabled(True)
    failures, recorded = 0, {}
    for name in sys.argv[2:] or CHECKS:
        for streams in (False, True):
            sent.clear()
            asked.clear()
            try:
                answer = await CHECKS[name](streams)
                holds = asked == ["Oslo"] and "17" in str(answer) if "tool" in name else answer.city == "Oslo"
            except Exception as error:
                answer, holds = error, False
            label = name + ", streamed" * streams
            print("ok    " if holds else "FAILED", f"{label}: {answer!r}", flush=True)
            failures += not holds
            recorded[label] = [{key: value for key, value in body.items() if key != "model"} for body in sent]
    if path := os.environ.get("RECORD"):
        lines = (f"{json.dumps(label)}: {json.dumps(bodies)}" for label, bodies in recorded.items())
        Path(path).write_text("{\n" + ",\n".join(lines) + "\n}\n")
    return failures


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
