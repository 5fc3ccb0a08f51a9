"""The work of a run, on this machine or on a cluster's node. It takes files and plain values, and returns values."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import asdict, replace
from functools import lru_cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import xxhash

from woqtool.base.cache import Cache, build_id
from woqtool.base.errors import MachineError
from woqtool.base.files import file_digest
from woqtool.engines.interface import Engine, greedy_tokens
from woqtool.evaluation import chat_fidelity, turns
from woqtool.evaluation.batching import Shard
from woqtool.evaluation.builtin import BUILTIN_TASKS
from woqtool.evaluation.divergence import Reference
from woqtool.evaluation.settings import EvalSettings
from woqtool.gate.executors.interface import WorkerGroup
from woqtool.pipeline.effort import Effort
from woqtool.pipeline.plan import make_plan
from woqtool.pipeline.quantize import make_files
from woqtool.pipeline.settings import QuantizeSettings
from woqtool.pipeline.write import PlannedFile
from woqtool.runtime import sycl
from woqtool.runtime.options import RuntimeOptions
from woqtool.targets.float_model import FloatTarget
from woqtool.targets.interface import Target
from woqtool.targets.quantized import Quantized
from woqtool.targets.server import ServerTarget
from woqtool.tokenization.interface import added_prefix, encode_prompt

DIGEST_TOKENS = 160  # enough to span more than one of attention's chunks of keys
WORD_TOKENS = 6


class Worker:
    """Quantizes, scores and audits models. It keeps the last engine that it used loaded."""

    def __init__(self, store: Cache) -> None:
        self._cache = store
        self._loaded: tuple[Target, RuntimeOptions, Engine] | None = None
        self._float_engine = lru_cache(1)(lambda model, options, batches_only: model.load(options, batches_only))

    def signature(self, options: RuntimeOptions, solver_device: str) -> dict[str, Any]:
        """Returns everything about this machine that decides a result. Raises if it can't run with these options."""
        runtime = options.resolve()
        if solver_device != "cpu":
            from woqtool.calibration import products

            products.solver_device(solver_device)
        if runtime.isa != options.isa and options.isa not in (None, "auto"):  # The variant is meant to test that ISA.
            raise MachineError(f"The {options.isa} kernels fail their self-test on this CPU. See `woq doctor`.")
        signature = asdict(runtime) | {"build": build_id()}
        if runtime.device != "cpu" and (library := sycl.library_path()):
            device = sycl.open_device(runtime.device)
            signature["sycl"] = [file_digest(library), sycl.list_devices(), device.handle.sub_group]
            signature["gpu"] = device.kind == "gpu"
        if options.engine == "llama.cpp":
            from woqtool.engines.llama_cpp.engine import library_signature

            signature["llama.cpp"] = library_signature()
        return signature

    def effort(self, model: FloatTarget, settings: QuantizeSettings) -> Effort:
        from woqtool.pipeline.calibrate import affordable_effort

        self._loaded = None
        return affordable_effort(model.model, settings)

    def make(
        self,
        model: FloatTarget,
        settings: QuantizeSettings,
        text: Path | None,
        options: RuntimeOptions,
        effort: Effort,
        output: Path,
    ) -> None:
        """Quantizes `model` into `output`. `text` is this machine's copy of the calibration file, if there is one."""
        self.make_together(model, {output: settings}, text, options, effort)

    def make_together(
        self,
        model: FloatTarget,
        ladder: Mapping[Path, QuantizeSettings],
        text: Path | None,
        options: RuntimeOptions,
        effort: Effort,
    ) -> None:
        """The same for several files that share a run, by their paths on this machine."""
        self._loaded = None
        local = {path: replace(x, calibration=str(text or x.calibration)) for path, x in ladder.items()}
        files = [PlannedFile(settings, make_plan(model.model, settings), path) for path, settings in local.items()]
        make_files(model.model, files, options.resolve(), force=True, effort=effort)

    def describe(self, target: Target, options: RuntimeOptions) -> dict[str, Any]:
        engine = self._engine(target, options)
        return engine.runtime | {"adds_bos": bool(added_prefix(engine.tokenizer))}

    def answer(
        self,
        target: Target,
        options: RuntimeOptions,
        task: str,
        settings: EvalSettings,
        generation_config: dict[str, Any] | None,
        kind: str,
        asked: list[Any],
    ) -> list[Any]:
        """Answers lm-eval's requests of one kind, given as their arguments. Each answer comes with its token counts."""
        from woqtool.evaluation.harness_model import HarnessModel, request_key

        model = HarnessModel(self._engine(target, options), task, options.context, settings, generation_config)
        answers = getattr(model, kind)([SimpleNamespace(args=arguments) for arguments in asked])
        counts = [model.token_counts[request_key(arguments)] for arguments in asked]
        return list(zip(answers, counts, strict=True))

    def compare(
        self,
        target: Target,
        options: RuntimeOptions,
        model: FloatTarget,
        identity: object,
        task: str,
        data: Any,
        settings: EvalSettings,
        shard: Shard,
    ) -> Any:
        """Scores a shard of a built-in task. `identity` is the float model's cache key."""
        engine = self._engine(target, options)
        builtin, for_float = BUILTIN_TASKS[task], RuntimeOptions(threads=options.threads, context=options.context)
        reference = Reference(self._float_engine(model, for_float, not builtin.generates), self._cache, identity)
        return builtin.measure(data, engine, reference, settings, options.context, shard)

    def write_answers(
        self, target: Target, options: RuntimeOptions, asked: list[Any], settings: EvalSettings
    ) -> list[str]:
        """Returns greedy answers for the report: the next turn of a chat, or the next word of a text."""
        engine = self._engine(target, options)
        tokenizer, context = engine.tokenizer, options.context or engine.max_context or turns.CONTEXT
        is_chat = isinstance(asked[0], dict)
        if is_chat:
            prompts = [turns.prompt_tokens(tokenizer, turn, settings.template_variables()) for turn in asked]
        else:
            prompts = [encode_prompt(tokenizer, text) or [tokenizer.eos_token_id or 0] for text in asked]
        most = min(chat_fidelity.ANSWER_TOKENS if is_chat else WORD_TOKENS, context // 2)
        answers = greedy_tokens(engine, [prompt[most - context :] for prompt in prompts], most)
        texts = [tokenizer.decode(tokens, skip_special_tokens=True) for tokens in answers]
        return texts if is_chat else [" ".join(text.split()[:1]) for text in texts]

    def logits_digest(self, target: Target, options: RuntimeOptions) -> str | None:
        """Returns a digest of the logits for fixed tokens, or None if another CPU could give different bits."""
        engine = self._engine(target, options)
        if (engine.runtime["engine"], options.device) != ("native", "cpu") or options.compute == "bf16":
            return None
        count = min(DIGEST_TOKENS, engine.max_context or DIGEST_TOKENS)
        tokens = [place * 7919 % engine.vocabulary for place in range(count)]
        return xxhash.xxh3_64_hexdigest(engine.logits(engine.hidden([tokens], [min(count, 4)])).tobytes())

    def audit(self, target: Quantized, options: RuntimeOptions, model: FloatTarget) -> dict[str, Any]:
        self._loaded = None
        return asdict(target.audit(model.model, options))

    def audit_serving(
        self, target: ServerTarget, options: RuntimeOptions, model: FloatTarget, file: Quantized
    ) -> dict[str, Any]:
        self._loaded = None
        self._float_engine.cache_clear()
        return asdict(target.audit_serving(file, model.model, options))

    def profile(self, target: Quantized, options: RuntimeOptions, model: FloatTarget) -> dict[str, float]:
        return target.error_profile(model.model)

    def diagnose(self, target: Quantized, options: RuntimeOptions, model: FloatTarget) -> dict[str, Any]:
        self._loaded = None
        return asdict(target.diagnose(model.model, options))

    def _engine(self, target: Target, options: RuntimeOptions) -> Engine:
        if self._loaded is None or self._loaded[:2] != (target, options):
            self._loaded = None  # Free the old engine first, so that two are never in memory.
            self._loaded = target, options, target.load(options)
        return self._loaded[2]


class LocalExecutor:
    width = 1

    def __init__(self, store: Cache) -> None:
        self._worker = Worker(store)

    def group(self, options: RuntimeOptions, job: Hashable, solver_device: str = "cpu") -> WorkerGroup:
        return WorkerGroup(self._call, self._worker.signature(options, solver_device))

    def _call(self, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        return method(self._worker, *arguments, **keywords)
