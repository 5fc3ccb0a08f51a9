"""woq's own file, on woq's kernels."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from woqtool.audit.finding import Audit, Diagnosis
from woqtool.base.cache import Cache
from woqtool.base.errors import InputError
from woqtool.engines.choice import load_checkpoint_engine
from woqtool.engines.interface import Engine
from woqtool.runtime.options import RuntimeOptions
from woqtool.storage.checkpoint.format import RESOLVED_TOKENIZER
from woqtool.storage.checkpoint.reader import Checkpoint
from woqtool.storage.summary import bits_per_weight
from woqtool.targets.float_model import FloatTarget
from woqtool.targets.interface import CHECKPOINT_ENGINES, Shipment, Target
from woqtool.targets.quantized import Facts, Quantized
from woqtool.tokenization.interface import Tokenizer

if TYPE_CHECKING:
    from woqtool.sources.source import SourceModel


class CheckpointTarget(Quantized):
    engines = CHECKPOINT_ENGINES

    def __init__(self, path: Path) -> None:
        self.checkpoint = Checkpoint(path)
        self.path, self.label = path, str(path)

    @property
    def origin(self) -> Mapping[str, Any]:
        return self.checkpoint.source

    @property
    def settings(self) -> Mapping[str, Any]:
        return self.checkpoint.settings

    def identity(self, cache: Cache) -> str:
        return self.checkpoint.identity

    def facts(self, cache: Cache) -> Facts:
        checkpoint = self.checkpoint
        unrecorded = sum(x.method != "rtn" and x.name not in checkpoint.solved for x in checkpoint.judged_layers)
        return Facts(checkpoint.digest, checkpoint.file_bytes, bits_per_weight(checkpoint.layers.values()), unrecorded)

    def verify(self) -> None:
        self.checkpoint.verify()

    def load(self, options: RuntimeOptions) -> Engine:
        return load_checkpoint_engine(self.checkpoint, options)

    def tokenizer(self, options: RuntimeOptions) -> Tokenizer:
        if RESOLVED_TOKENIZER in self.checkpoint.extents:
            return self.checkpoint.tokenizer()
        from woqtool.sources.assets import Assets

        return Assets(self.checkpoint.files(), self.label).tokenizer

    def source(self, model: str | Path | None = None, adapter: str | Path | None = None) -> FloatTarget:
        """Of an imported checkpoint's source, only the shapes are known."""
        source = super().source(model, adapter)
        for name, layer in self.checkpoint.layers.items():
            site = source.model.structure.sites.get(name)
            if site is None or (site.n, site.k) != (layer.n, layer.k):
                raise InputError(f"{source.label} has no {name} like that of {self.label}. Give the right --source.")
        return source

    def audit(self, source: "SourceModel", options: RuntimeOptions) -> Audit:
        from woqtool.audit.checkpoint.audit import audit

        return Audit(audit(self.checkpoint, source, options))

    def diagnose(self, source: "SourceModel", options: RuntimeOptions) -> Diagnosis:
        from woqtool.audit.diagnose import diagnose

        return diagnose(self.checkpoint, source, options)

    def error_profile(self, source: "SourceModel") -> dict[str, float]:
        from woqtool.audit.diagnose import error_profile

        return error_profile(self.checkpoint, source)

    def shipment(self) -> Shipment:
        return {self.path.name: self.path}, partial(_reopen, self.path.name)

    def require_unchanged(self) -> None:
        self.checkpoint.require_unchanged()


def _reopen(name: str, folder: Path) -> Target:
    return CheckpointTarget(folder / name)
