"""A GGUF, which runs on llama.cpp, on woq's kernels, or on torch with its decoded weights."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from woqtool.engines.gguf_choice import known_to, load_gguf_engine
from woqtool.engines.interface import Engine
from woqtool.engines.llama_cpp.engine import LlamaCppEngine
from woqtool.formats.ollama.modelfile import Modelfile, modelfile
from woqtool.runtime.options import RuntimeOptions
from woqtool.runtime.versions import require_llama_cpp
from woqtool.sources.source import SourceModel
from woqtool.storage.gguf.locate import open_file
from woqtool.storage.gguf.metadata import Description
from woqtool.storage.gguf.reader import GgufFile
from woqtool.storage.gguf.vocabulary import Vocabulary
from woqtool.storage.inventory import GGUF, FileFormat
from woqtool.targets.file import FileTarget
from woqtool.targets.float_model import FloatTarget
from woqtool.targets.interface import ENGINES
from woqtool.tokenization.interface import Tokenizer, added_prefix

if TYPE_CHECKING:
    from woqtool.audit.auditor import Auditor
    from woqtool.audit.deployment.served_file import ServedFile


class GgufTarget(FileTarget[GgufFile]):
    engines = ENGINES[GGUF]
    setting_noun = "key"

    @classmethod
    def at(cls, path: Path, is_watched: bool = True) -> Self:
        return cls(str(path), open_file(path, is_watched))

    @property
    def format(self) -> FileFormat | None:
        return GGUF if self.settings.get("gguf_type") else None

    def require_engine(self, options: RuntimeOptions) -> None:
        if self.engines.choose(options, self.label).engine == "llama.cpp":
            require_llama_cpp()

    def require_reachable(self, needs: Iterable[tuple[str, str]]) -> None:
        self.file.require_unchanged()  # This opens the file.

    def load(self, options: RuntimeOptions) -> Engine:
        """A file is judged on llama.cpp unless another engine is named, since that is where it ships."""
        engine = self.engines.default if options.engine == "auto" else options.engine
        return load_gguf_engine(self.file, replace(options, engine=engine))

    def tokenizer(self, options: RuntimeOptions) -> Tokenizer:
        if options.engine not in ("torch", "native"):
            return LlamaCppEngine(self.file, 1, vocabulary_only=True).tokenizer
        with known_to(options.engine, self.label):
            return Vocabulary(self.file).rebuilt()

    def modelfile(self, file_names: list[str], model: FloatTarget, options: RuntimeOptions) -> Modelfile:
        assets, added = model.model.assets, added_prefix(self.tokenizer(options))
        tokenizer = Description.of_files(model.label, assets.embedded()).tokenizer
        return modelfile(file_names, self.file.architecture, tokenizer, assets.sampling_config(), added)

    def generation_config(self, float_model: FloatTarget | None) -> dict[str, Any]:
        """Returns the float model's sampling settings, or else the file's, which other programs often leave out."""
        return float_model.model.assets.sampling_config() if float_model else self.file.sampling()

    def as_served(self) -> "ServedFile":
        from woqtool.audit.deployment.served_file import ServedFile

        return ServedFile.of_gguf(self.file)

    def _auditor(self, source: SourceModel, options: RuntimeOptions) -> "Auditor":
        from woqtool.audit.gguf.audit import GgufAuditor

        return GgufAuditor(self.file, source, options)
