"""A GGUF, on llama.cpp or decoded."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from woqtool.audit.finding import Audit, Diagnosis
from woqtool.base.cache import Cache
from woqtool.base.errors import InputError, Unsupported
from woqtool.engines.choice import require_context
from woqtool.engines.interface import Engine
from woqtool.engines.llama_cpp.engine import LlamaCppEngine
from woqtool.runtime.options import RuntimeOptions
from woqtool.runtime.versions import require_llama_cpp
from woqtool.storage.gguf.locate import open_file
from woqtool.storage.gguf.reader import GgufFile
from woqtool.storage.gguf.summary import packed_layers
from woqtool.storage.gguf.vocabulary import Vocabulary
from woqtool.storage.summary import bits_per_weight
from woqtool.targets.interface import GGUF_ENGINES, Shipment, Target
from woqtool.targets.quantized import Facts, Quantized
from woqtool.tokenization.interface import Tokenizer

if TYPE_CHECKING:
    from woqtool.sources.source import SourceModel


class GgufTarget(Quantized):
    engines = GGUF_ENGINES
    setting_noun = "key"

    def __init__(self, label: str, file: GgufFile | Callable[[], GgufFile]) -> None:
        """One on the Hub is opened only when it is needed."""
        self.label, self._file = label, file

    @classmethod
    def at(cls, path: Path, is_watched: bool = True) -> "GgufTarget":
        return cls(str(path), open_file(path, is_watched))

    @cached_property
    def file(self) -> GgufFile:
        return self._file() if callable(self._file) else self._file

    @property
    def origin(self) -> Mapping[str, Any]:
        return self.file.record.get("source") or super().origin

    @property
    def settings(self) -> Mapping[str, Any]:
        return {} if callable(self._file) else self.file.record.get("settings", {})

    def identity(self, cache: Cache) -> str:
        return self.file.digest

    def facts(self, cache: Cache) -> Facts:
        file, layers = self.file, packed_layers(self.file)
        return Facts(file.digest, file.file_bytes, bits_per_weight(layers), 0 if file.record else len(layers))

    def require_engine(self, options: RuntimeOptions) -> None:
        if self.engines.choose(options, self.label).engine == "llama.cpp":
            require_llama_cpp()

    def require_reachable(self, needs: Iterable[tuple[str, str]]) -> None:
        self.file.require_unchanged()  # which opens it

    def verify(self) -> None:
        self.file.verify()

    def load(self, options: RuntimeOptions) -> Engine:
        self.verify()
        threads = options.resolve().threads
        engine: Engine = self._decoded(threads) if options.engine == "torch" else LlamaCppEngine(self.file, threads)
        require_context(options, engine.max_context, self.label)
        return engine

    def tokenizer(self, options: RuntimeOptions) -> Tokenizer:
        if options.engine != "torch":
            return LlamaCppEngine(self.file, 1, vocabulary_only=True).tokenizer
        try:
            return Vocabulary(self.file).rebuilt()
        except Unsupported as feature:
            raise self._undecodable(feature) from None

    def audit(self, source: "SourceModel", options: RuntimeOptions) -> Audit:
        from woqtool.audit.gguf.audit import audit_gguf

        return audit_gguf(self.file, source, options)

    def diagnose(self, source: "SourceModel", options: RuntimeOptions) -> Diagnosis:
        from woqtool.audit.gguf.audit import audit_gguf
        from woqtool.audit.ranking import Ranking

        audit = audit_gguf(self.file, source, options, ranking := Ranking(source))
        if audit.findings:  # llama.cpp may not even load it
            runtime = {"engine": options.engine}
            return Diagnosis(audit.findings, audit.gap, ranking.layers(None, options), runtime, notices=audit.notices)
        engine = self.load(options)
        return Diagnosis([], audit.gap, ranking.layers(lambda: engine, options), engine.runtime, notices=audit.notices)

    def error_profile(self, source: "SourceModel") -> dict[str, float]:
        from woqtool.audit.gguf.weights import WeightAudit

        with suppress(Unsupported):  # which the audit tells
            return WeightAudit(self.file, source).profile()
        return {}

    def shipment(self) -> Shipment:
        paths = {path.name: path for path in self.file.paths().values()}
        return paths, partial(_reopen, next(iter(paths)))

    def require_unchanged(self) -> None:
        if "file" in vars(self):
            self.file.require_unchanged()

    def _decoded(self, threads: int) -> Engine:
        from woqtool.engines.torch.decoded_gguf import DecodedEngine

        try:
            engine = DecodedEngine.of_file(self.file, threads)
            engine.tokenizer  # noqa: B018 (it may be unknown too)
        except Unsupported as feature:
            raise self._undecodable(feature) from None
        return engine

    def _undecodable(self, feature: Unsupported) -> InputError:
        return InputError(
            f"The torch engine can't run {self.label}: it doesn't know {feature}. Use --engine llama.cpp."
        )


def _reopen(name: str, folder: Path) -> Target:
    return GgufTarget.at(folder / name, is_watched=False)
