"""The part of `woq bench model` that times speculation. It needs real text, since random tokens can't be guessed."""

import time
from contextlib import suppress
from typing import Any

from woqtool.base.errors import InputError
from woqtool.base.progress import progress
from woqtool.engines.interface import Decoding, Engine
from woqtool.engines.native.cpu import NativeEngine
from woqtool.engines.speculation.speculator import Speculator, take_counts
from woqtool.tokenization.chat import FIXED_DATE, render_chat
from woqtool.tokenization.interface import Tokens

CODE = '''def summarize(rows, key):
    """Returns the count, the total and the mean of one column."""
    values = [float(row[key]) for row in rows if row.get(key) not in (None, "")]
    if not values:
        raise ValueError(f"no row has a value for {key}")
    total = sum(values)
    return {"count": len(values), "total": total, "mean": total / len(values), "largest": max(values)}
'''
PROMPTS = {
    "edit": f"Rename the variable `values` to `numbers` throughout this code.\n\n```python\n{CODE}```\n",
    "prose": "Describe a harbour town on a winter morning.\n",
}


def time_speculation(
    engine: Engine, speculator: Speculator | None, new_tokens: int, context: int | None
) -> dict[str, Any]:
    """Decodes each prompt greedily, without and with speculation. A prompt that doesn't fit the model is left out."""
    tasks = {}
    if speculator and isinstance(engine, NativeEngine) and engine.speculates:
        with progress("Timing speculation", len(PROMPTS)) as advance:
            for task, prompt in _prompts(engine).items():
                if len(prompt) + new_tokens <= (context or 0) and max(prompt) < engine.vocabulary:
                    plain, rate = (_rate(engine, prompt, new_tokens, chosen) for chosen in (None, speculator))
                    tasks[task] = {"tokens_per_s": rate, "speed_up": rate / plain}
                advance(1)
    return take_counts(speculator) | {"tasks": tasks}


def _prompts(engine: Engine) -> dict[str, list[int]]:
    """Returns the prompts, or none for a model without a tokenizer or with a template that refuses them."""
    with suppress(InputError):
        tokenizer = engine.tokenizer
        if not tokenizer.chat_template:
            return {task: tokenizer.encode(text) for task, text in PROMPTS.items()}
        chats = {task: [{"role": "user", "content": text}] for task, text in PROMPTS.items()}
        texts = {task: render_chat(tokenizer, x, add_generation_prompt=True, **FIXED_DATE) for task, x in chats.items()}
        return {task: tokenizer.encode(text, add_special_tokens=False) for task, text in texts.items()}
    return {}


def _rate(engine: Engine, prompt: list[int], new_tokens: int, speculator: Speculator | None) -> float:
    """Stops where the answer ends, since what follows a stop token is often a loop that is easy to guess."""
    times = []

    def done(_: int, tokens: Tokens) -> bool:
        times.append(time.perf_counter())
        return len(tokens) > 1 and tokens[-1] in engine.stop_tokens

    engine.generate([prompt], Decoding(new_tokens + 1, done, speculator=speculator))
    return (len(times) - 1) / (times[-1] - times[0])
