"""woq's own checkpoint, which runs on woq's kernels."""

from pathlib import Path
from typing import TYPE_CHECKING, Self

from woqtool.base.errors import InputError, VerificationError
from woqtool.engines.choice import load_checkpoint_engine
from woqtool.engines.fit import verify_fit
from woqtool.engines.interface import Engine
from woqtool.runtime.options import RuntimeOptions
from woqtool.sources.assets import Assets
from woqtool.sources.source import SourceModel
from woqtool.storage.checkpoint.format import RESOLVED_TOKENIZER
from woqtool.storage.checkpoint.reader import Checkpoint
from woqtool.storage.inventory import CHECKPOINT
from woqtool.targets.file import FileTarget
from woqtool.targets.float_model import FloatTarget
from woqtool.targets.interface import ENGINES
from woqtool.tokenization.interface import Tokenizer

if TYPE_CHECKING:
    from woqtool.audit.auditor import Auditor
    from woqtool.audit.deployment.served_file import ServedFile


class CheckpointTarget(FileTarget[Checkpoint]):
    engines = ENGINES[CHECKPOINT]
    format = CHECKPOINT

    @classmethod
    def at(cls, path: Path, is_watched: bool = True) -> Self:
        return cls(str(path), Checkpoint(path))

    def load(self, options: RuntimeOptions) -> Engine:
        return load_checkpoint_engine(self.file, options)

    def tokenizer(self, options: RuntimeOptions) -> Tokenizer:
        if RESOLVED_TOKENIZER in self.file.extents:
            return self.file.tokenizer()
        return Assets(self.file.files(), self.label).tokenizer

    def source(self, model: str | Path | None = None, adapter: str | Path | None = None) -> FloatTarget:
        """Returns the float model, and checks its shapes, since an imported checkpoint has no fingerprint of it."""
        source = super().source(model, adapter)
        for name, layer in self.file.layers.items():
            site = source.model.structure.sites.get(name)
            if site is None or (site.n, site.k) != (layer.n, layer.k):
                raise InputError(f"{source.label} has no {name} like that of {self.label}. Give the right --source.")
        return source

    def _damaged_tensors(self) -> list[str]:
        """Returns the tensors that fail their checksums. If none does, checks that they fit the embedded configs."""
        if not (damaged := self.file.damaged_tensors()):
            try:
                verify_fit(self.file)
            except InputError as error:
                raise VerificationError(str(error)) from None
        return damaged

    def as_served(self) -> "ServedFile":
        from woqtool.audit.deployment.served_file import ServedFile

        return ServedFile.of_checkpoint(self.file)

    def _auditor(self, source: SourceModel, options: RuntimeOptions) -> "Auditor":
        from woqtool.audit.checkpoint.audit import CheckpointAuditor

        return CheckpointAuditor(self.file, source, options)
