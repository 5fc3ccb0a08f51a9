"""Adapts an engine to lm-eval's model interface. Tokenization and windows follow lm-eval's transformers back end."""

import json
import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from lm_eval.api.model import LM, TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from woqtool.base.errors import InputError, first_line
from woqtool.base.progress import notice, notice_once, progress
from woqtool.engines.interface import Decoding, Engine
from woqtool.engines.sampling import Sampling, is_plain, sampling_defaults
from woqtool.evaluation.batching import by_length, logit_chunks
from woqtool.evaluation.settings import EvalSettings
from woqtool.evaluation.turns import THINKING_TOKENS
from woqtool.tokenization.chat import render_chat
from woqtool.tokenization.interface import Tokens, encode_prompt
from woqtool.tokenization.reply_formats import THINK

ROLLING_CONTEXT = 2048
DEFAULT_NEW_TOKENS = 256
GENERATION_BATCH_TOKENS = 8192
UNLIMITED = 2**31


def request_key(arguments: Sequence[Any]) -> tuple[str, ...]:
    """Returns the texts among a request's arguments, which identify the request in `token_counts`."""
    return tuple(argument for argument in arguments if isinstance(argument, str))


class Prompter(LM):
    """The part of an lm-eval model that renders prompts with a chat template, which needs no engine."""

    tokenizer_name = "woq"  # lm-eval requires one, for a cache that woq doesn't use.

    def __init__(self, tokenizer: Any, task: str) -> None:
        super().__init__()
        self.tokenizer, self._task = tokenizer, task
        self.template_variables: dict[str, Any] = {}
        # For each answered request: the tokens that were scored or generated, and the longest input of the model.
        self.token_counts: dict[tuple[str, ...], tuple[int, int]] = {}

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        turn = {"add_generation_prompt": add_generation_prompt, "continue_final_message": not add_generation_prompt}
        try:
            return render_chat(self.tokenizer, chat_history, **turn, **self.template_variables)
        except Exception as error:
            raise InputError(
                f"The chat template refuses {self._task}: {first_line(error)}. Leave out --chat."
            ) from error


class HarnessModel(Prompter, TemplateLM):
    def __init__(
        self,
        engine: Engine,
        task: str,
        context: int | None,
        settings: EvalSettings,
        generation_config: Mapping[str, Any] | None = None,
    ) -> None:
        """`generation_config` is the float model's, for a model that has none of its own, such as a GGUF."""
        super().__init__(engine.tokenizer, task)
        self.engine = engine
        self._generation_config = generation_config
        self._batch_size = settings.batch_size
        self._is_chat = settings.chat
        self._thinking_tokens = THINKING_TOKENS if settings.thinking == "on" else 0
        self._context = context or engine.max_context or UNLIMITED
        self._rolling_context = context or min(ROLLING_CONTEXT, self._context)
        prefix = self.tokenizer.bos_token_id
        self._prefix = self.tokenizer.eos_token_id if prefix is None else prefix
        self._prefix_text = None if self._prefix is None else self.tokenizer.decode([self._prefix])

    @property
    def eot_token_id(self) -> int | None:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        if self._prefix is None:
            raise InputError(f"{self._task} needs a token to start from, and the tokenizer has neither BOS nor EOS.")
        return self._prefix

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None and self._is_chat:
            return encode_prompt(self.tokenizer, string)
        if add_special_tokens is None:  # the text may hold the BOS already
            add_special_tokens = not (self._prefix_text and string.startswith(self._prefix_text))
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens)

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = True) -> list[tuple[float, bool]]:
        return super().loglikelihood(requests, disable_tqdm=True)

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        pairs = [(context or [self.prefix_token_id], continuation) for _, context, continuation in requests]
        for request, pair in zip(requests, pairs, strict=True):
            self._count_scored(request[0], [pair], self._context)
        self._note_truncated(sum(len(a) + len(b) - 1 > self._context for a, b in pairs))
        return self._score(pairs, self._context)

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = True) -> list[float]:
        owners, windows = [], []
        for index, request in enumerate(requests):
            tokens = self.tok_encode(request.args[0])
            rolling = get_rolling_token_windows(tokens, self.prefix_token_id, self._rolling_context, 1)
            own = list(map(make_disjoint_window, rolling))
            self._count_scored(request.args, own, self._rolling_context)
            owners += [index] * len(own)
            windows += own
        return np.bincount(owners, [total for total, _ in self._score(windows, self._rolling_context)]).tolist()

    def generate_until(self, requests: list[Any], disable_tqdm: bool = True) -> list[str]:
        alike = defaultdict(list)
        for index, request in enumerate(requests):
            alike[json.dumps(request.args[1], sort_keys=True)].append(index)
        texts = [""] * len(requests)
        with progress(self._task, len(requests)) as advance:
            for indices in alike.values():
                sampling = dict(normalize_gen_kwargs(requests[indices[0]].args[1], DEFAULT_NEW_TOKENS))
                stops, most = [stop for stop in sampling.pop("until") if stop], sampling.pop("max_gen_toks")
                if not sampling["do_sample"]:
                    sampling.pop("temperature", None)
                if self._generation_config is not None and is_plain(sampling):
                    defaults = sampling_defaults(self._generation_config)
                    sampling = Sampling.from_transformers(sampling, defaults).to_transformers()
                asked = [requests[index].args[0] for index in indices]
                prompts = self._prompts(asked, most)
                most = min(most + self._thinking_tokens, self._context - max(map(len, prompts)))
                lengths = [len(prompt) + most for prompt in prompts]
                for batch in by_length(lengths, self._batch_size, GENERATION_BATCH_TOKENS):
                    opened = [THINK[0] if asked[i].rstrip().endswith(THINK[0]) else "" for i in batch]
                    decoding = Decoding(most, partial(self._done, stops, opened), sampling, random.getrandbits(63))
                    outputs = self.engine.generate([prompts[i] for i in batch], decoding)
                    for i, start, tokens in zip(batch, opened, outputs, strict=True):
                        if (text := self._answer(start, tokens)) is None:
                            notice_once(f"Some answers of {self._task} end while thinking. Try --thinking off.")
                        texts[indices[i]] = postprocess_generated_text(text or "", stops, None)
                        self.token_counts[asked[i],] = len(tokens), len(prompts[i]) + max(len(tokens) - 1, 0)
                    advance(len(batch))
        return texts

    def _prompts(self, texts: list[str], new_tokens: int) -> list[list[int]]:
        room = self._context - new_tokens
        if room < 1:
            raise InputError(
                f"{self._task} generates {new_tokens} tokens, and the context is {self._context}. Use a larger one."
            )
        prompts = [self.tok_encode(text) or [self.prefix_token_id] for text in texts]
        self._note_truncated(sum(len(prompt) > room for prompt in prompts))
        return [prompt[-room:] for prompt in prompts]

    def _done(self, stops: list[str], opened: list[str], place: int, tokens: Tokens) -> bool:
        """Whether the answer at `place` in the batch has reached a stop token, or a stop string after any thinking."""
        if tokens[-1] in self.engine.stop_tokens:
            return True
        # A token is at least a byte, so a stop string that has just ended lies within this many.
        tail = self.tokenizer.decode(tokens[-2 - max((len(stop.encode()) for stop in stops), default=0) :])
        if not any(stop in tail for stop in stops):
            return False
        if THINK[0] not in opened[place] + self.tokenizer.decode(tokens):
            return True
        return any(stop in (self._answer(opened[place], tokens) or "") for stop in stops)

    def _answer(self, opened: str, tokens: Tokens) -> str | None:
        """Returns the text after any thinking, or None during it. `opened` is any opening tag in the prompt."""
        whole = opened + self.tokenizer.decode(tokens)
        if not whole.lstrip().startswith(THINK[0]):
            return self.tokenizer.decode(tokens, skip_special_tokens=True)
        if THINK[1] not in whole:
            return None
        answer = self.tokenizer.encode(whole.partition(THINK[1])[2], add_special_tokens=False)
        return self.tokenizer.decode(answer, skip_special_tokens=True).lstrip()

    def _count_scored(self, texts: Sequence[str], pairs: Sequence[tuple[list[int], list[int]]], context: int) -> None:
        """Records a request's token counts. Raises if it has no token to score, since it would get a perfect score."""
        scored = sum(len(continuation) for _, continuation in pairs)
        if not scored:
            raise InputError(
                f"A passage or an answer of {self._task} has no tokens to score. Remove it from the task's data."
            )
        longest = max(len(start) + len(continuation) - 1 for start, continuation in pairs)
        self.token_counts[request_key(texts)] = scored, min(longest, context)

    def _note_truncated(self, count: int) -> None:
        if count:
            notice(
                f"{count} requests of {self._task} exceed the context of {self._context} tokens and lose their start."
            )

    def _score(self, pairs: Sequence[tuple[list[int], list[int]]], context: int) -> list[tuple[float, bool]]:
        """Returns each continuation's log-probability, and whether greedy decoding would generate it."""
        sharing = defaultdict(list)  # one-token choices of one question have the same input
        for index, (start, continuation) in enumerate(pairs):
            if len(continuation) > context:
                raise InputError(
                    f"{self._task} has an answer of {len(continuation)} tokens. Use a context larger than {context}."
                )
            sharing[tuple((start + continuation)[-context - 1 : -1]), len(continuation)].append(index)
        questions = defaultdict(list)  # choices stay in one batch, where an engine may compute their context once
        for tokens, scored in sharing:
            shared = tokens[: len(tokens) - scored + 1]
            questions[shared if len(shared) > 1 else tokens].append((tokens, scored))
        inputs = list(questions.values())
        totals, greedy = np.zeros(len(pairs)), np.ones(len(pairs), bool)
        lengths = [sum(len(tokens) for tokens, _ in choices) for choices in inputs]
        with progress(self._task, sum(lengths)) as advance:
            for batch in by_length(lengths, self._batch_size):
                keys = [key for i in batch for key in inputs[i]]
                hidden = self.engine.hidden([tokens for tokens, _ in keys], [scored for _, scored in keys])
                rows = [(sharing[key], position) for key in keys for position in range(key[1])]
                for chunk in logit_chunks(len(rows), self.engine.vocabulary):
                    asked = [
                        (row, index, pairs[index][1][position])
                        for row, (indices, position) in enumerate(rows[chunk])
                        for index in indices
                    ]
                    places, owners, targets = np.array(asked).T
                    log_probabilities, best = self.engine.score(hidden[chunk], places, targets)
                    np.add.at(totals, owners, log_probabilities)
                    np.logical_and.at(greedy, owners, best == targets)
                advance(sum(lengths[i] for i in batch))
        return list(zip(totals.tolist(), greedy.tolist(), strict=True))
