"""A model behind an OpenAI-compatible server. Its tokenizer is the float model's."""

import secrets
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Self

import xxhash

from woqtool.audit.differences import finding_id
from woqtool.audit.finding import Audit, Diagnosis, Finding
from woqtool.base.cache import Cache
from woqtool.base.errors import InputError, Unsupported
from woqtool.base.progress import notice_once
from woqtool.engines.choice import require_context
from woqtool.engines.remote.api_keys import key_digest, key_for, key_with_digest, missing_key_advice
from woqtool.engines.remote.chat import GREETING, Chat, ChatServer
from woqtool.engines.remote.client import Client, Refused, base_url
from woqtool.engines.remote.description import describe_server
from woqtool.engines.remote.engine import SPARE_TOKENS, RemoteEngine
from woqtool.evaluation import chat_fidelity, chat_health, long_fidelity
from woqtool.evaluation.builtin import BUILTIN_TASKS
from woqtool.evaluation.on_policy import possible_prompts
from woqtool.evaluation.turns import require_template
from woqtool.locations.model_files import ModelFiles
from woqtool.runtime.options import RuntimeOptions
from woqtool.sources.assets import Assets
from woqtool.sources.source import SourceModel
from woqtool.targets.float_model import shipment_of
from woqtool.targets.interface import Engines, Shipment, Target
from woqtool.targets.quantized import Facts, Quantized
from woqtool.tokenization.interface import Tokenizer, stop_tokens

ON_POLICY_TASKS = (chat_fidelity.TASK, long_fidelity.TASK)  # These can score a server by its own answers.


class ServerTarget(Quantized):
    engines = Engines("a server", "auto", ("auto",))
    has_weights = False

    def __init__(self, url: str, served_name: str | None, source: Callable[[], ModelFiles], key: str, run: str) -> None:
        """`key` is the API key. A server's model may change at any time, so scores are cached for one `run` only."""
        self.label, self._served_name, self._source, self._key, self._run = url, served_name, source, key, run

    @classmethod
    def at(cls, url: str, served_name: str | None, source: Callable[[], ModelFiles], beside: Iterable[object]) -> Self:
        url = base_url(url)
        return cls(url, served_name, source, key_for(url, beside), secrets.token_hex(16))

    @cached_property
    def _files(self) -> ModelFiles:
        return self._source()

    @cached_property
    def _server(self) -> ChatServer:
        client = Client(self.label, self._key, missing_key_advice(self.label))
        return ChatServer(client, describe_server(client, self._served_name))

    @cached_property
    def _engine(self) -> RemoteEngine:
        assets = Assets(self._files.undeclared()[0], self._files.label)
        stops = stop_tokens((assets.generation_config() or assets.text_config).eos_token_id, assets.tokenizer)
        sizes = assets.text_config.vocab_size, assets.max_context
        return RemoteEngine(self._server, assets.tokenizer, *sizes, stops, assets.sampling_config())

    @cached_property
    def _template_difference(self) -> str | None:
        """Describes how the server's chat template differs from the source's, by its count of a chat's tokens."""
        tokenizer, chat = self._engine.tokenizer, Chat(GREETING, 1)
        if not tokenizer.chat_template:
            return None
        try:
            found, cause = self._server.count_prompt(chat), "doesn't count a chat's tokens"
        except Refused as error:
            found, cause = None, f"refuses to chat ({error.cause})"
        if found is None:
            notice_once(f"{self.label} {cause}, so its own chat template is not checked.")
            return None
        counts = [len(tokenizer.encode(text, add_special_tokens=False)) for text in possible_prompts(tokenizer, chat)]
        return None if found in counts else f"makes {found} tokens of a chat, and the source's template {counts[0]}"

    def identity(self, cache: Cache) -> object:
        return [self._served_name, self._run]

    def facts(self) -> Facts:
        return Facts(xxhash.xxh3_128_hexdigest(self._engine.runtime["served_name"].encode()), None, None, 0)

    def require_reachable(self, needs: Iterable[tuple[str, str]]) -> None:
        for task, kind in needs:
            if task == chat_health.TASK:
                require_template(task, self._engine.tokenizer)
            elif task in ON_POLICY_TASKS and not self._engine.scores_prompts:
                require_template(task, self._engine.tokenizer)
                self.require_log_probabilities()
            elif kind != "generate_until":
                self._engine.require_scores(task, by_token=task in BUILTIN_TASKS)
                if task == chat_fidelity.TASK and (difference := self._template_difference):
                    raise InputError(
                        f"{self.label} {difference}. {task} sends tokens, so it would not see that. "
                        "Correct the server's template, or score its file."
                    )

    def load(self, options: RuntimeOptions) -> RemoteEngine:
        limit = self._engine.max_context
        require_context(options, limit and limit + SPARE_TOKENS, self.label)
        return self._engine

    def tokenizer(self, options: RuntimeOptions) -> Tokenizer:
        return self._engine.tokenizer

    def audit(self, source: SourceModel, options: RuntimeOptions) -> Audit:
        if difference := self._template_difference:
            message = f"The server {difference}."
            return Audit([Finding("chat template", "template", message, id=finding_id("template", difference))])
        return Audit([])

    def require_log_probabilities(self) -> None:
        """Raises unless the server lists the top tokens of those that it writes."""
        self._server.top_count  # noqa: B018

    def audit_serving(self, file: Quantized, source: SourceModel | None, options: RuntimeOptions) -> Diagnosis:
        """Checks that the server answers as `file` does."""
        from woqtool.audit.deployment.audit import DeploymentAuditor

        file.verify()
        try:
            return DeploymentAuditor(self._server, file.as_served(), source, options).audit()
        except Unsupported as feature:
            gap = f"woq can't decode the file, and so can't compare the server with it: it doesn't know {feature}."
            return Diagnosis([], gap, runtime=self._server.description.runtime(self._server.client, None))

    def shipment(self) -> Shipment:
        reopen = partial(_reopen, self.label, self._served_name, key_digest(self._key, self._run), self._run)
        return shipment_of(self._files, self._files.small_files, reopen)


def _reopen(url: str, served_name: str | None, digest: str, run: str, files: ModelFiles) -> Target:
    return ServerTarget(url, served_name, lambda: files, key_with_digest(digest, run, url), run)
