"""A compressed-tensors, GPTQ or AWQ model. transformers runs it as is; woq's engines and audit use a cached import."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import xxhash

from woqtool.audit.checkpoint.files import folder_findings
from woqtool.audit.finding import Audit, Diagnosis
from woqtool.base.advice import is_importable
from woqtool.base.cache import Cache
from woqtool.base.errors import InputError, Lacking
from woqtool.base.files import file_digest, require_disk
from woqtool.engines.choice import require_context
from woqtool.engines.interface import Engine
from woqtool.locations.model_files import ModelFiles
from woqtool.runtime.options import RuntimeOptions
from woqtool.runtime.versions import require_loaders
from woqtool.sources.assets import Assets
from woqtool.sources.source import SourceModel
from woqtool.targets.checkpoint import CheckpointTarget
from woqtool.targets.float_model import shipment_of
from woqtool.targets.interface import Engines, Shipment
from woqtool.targets.quantized import Facts, Quantized
from woqtool.tokenization.interface import Tokenizer

if TYPE_CHECKING:
    from woqtool.engines.torch.stock import StockEngine

Result = TypeVar("Result", Audit, Diagnosis)


class FolderTarget(Quantized):
    engines = Engines(
        "another program's model", "transformers", ("auto", "native", "torch", "transformers"), ("native", "torch")
    )

    def __init__(self, files: ModelFiles) -> None:
        self.files, self.label = files, files.label
        self._small_files, self._declared = files.undeclared()
        self._imported: CheckpointTarget | None = None

    @cached_property
    def _assets(self) -> Assets:
        return Assets(self._small_files, self.label)

    @cached_property
    def _digest(self) -> str:
        digests = [(name, file_digest(self.files.path(name))) for name in self.files.all_files()]
        self.files.require_unchanged()
        return xxhash.xxh3_128_hexdigest(repr(digests).encode())

    @property
    def file_bytes(self) -> int:
        return sum(self.files.path(name).stat().st_size for name in self.files.all_files())

    def imported(self) -> CheckpointTarget:
        from woqtool.formats.foreign import ForeignModel
        from woqtool.formats.importing import plan_import, write_import

        if self._imported is None or not self._imported.file.path.exists():
            with Cache().entry(["imported", self._digest], ".safetensors") as path:
                try:
                    CheckpointTarget.at(path).verify()
                except InputError:  # not made yet, or damaged since
                    plan = plan_import(foreign := ForeignModel(self.files, None))
                    require_disk(path, plan.file_bytes, f"Reading {self.label}", "move the cache with WOQ_CACHE_DIR")
                    write_import(foreign, plan, path, force=True)
                self._imported = CheckpointTarget.at(path)
        return self._imported

    def identity(self, cache: Cache) -> object:
        with suppress(Lacking):  # A loader that isn't installed can't affect a score.
            return [self._digest, require_loaders(str(self._declared["quant_method"]))]
        return [self._digest]

    def facts(self) -> Facts:
        if not is_importable(self._declared):
            return Facts(self._digest, self.file_bytes, None, 0)
        return replace(self.imported().facts(), digest=self._digest, file_bytes=self.file_bytes)

    def inspect(self, verify: bool) -> dict[str, Any]:
        """Describes the model. It reads every packed weight, since only the values show whether one is symmetric."""
        from woqtool.formats.foreign import ForeignModel
        from woqtool.formats.importing import plan_import

        foreign = ForeignModel(self.files, None)
        details = plan_import(foreign).summary(self.file_bytes) | {"format": foreign.format, "settings": {}}
        details |= {"has_checksums": False, "files": self.files.all_files(), "exports": {}}
        return details | ({"damaged": []} if verify else {})

    def require_engine(self, options: RuntimeOptions) -> None:
        if self.engines.choose(options, self.label).engine == "transformers":
            require_loaders(str(self._declared["quant_method"]))

    def load(self, options: RuntimeOptions) -> Engine:
        return self.imported().load(options) if options.engine in self.engines.on_kernels else self._stock(options)

    def tokenizer(self, options: RuntimeOptions) -> Tokenizer:
        return self._assets.tokenizer if options.engine in self.engines.on_kernels else self._assets.stock_tokenizer()

    def audit(self, source: SourceModel, options: RuntimeOptions) -> Audit:
        if not is_importable(self._declared):
            gap = "woq can't look into weights that come with quantized activations."
            return Audit(folder_findings(self._assets, source.assets), gap)
        return self._with_runtime(self.imported().audit(source, self._on_kernels(options)), source, options)

    def diagnose(self, source: SourceModel, options: RuntimeOptions) -> Diagnosis:
        if not is_importable(self._declared):
            return super().diagnose(source, options)
        return self._with_runtime(self.imported().diagnose(source, self._on_kernels(options)), source, options)

    def error_profile(self, source: SourceModel) -> dict[str, float]:
        return self.imported().error_profile(source) if is_importable(self._declared) else {}

    def shipment(self) -> Shipment:
        return shipment_of(self.files, self.files.all_files(), FolderTarget)

    def require_unchanged(self) -> None:
        self.files.require_unchanged()

    def _stock(self, options: RuntimeOptions) -> "StockEngine":
        from woqtool.engines.torch.stock import StockEngine

        require_context(options, self._assets.max_context, self.label)
        return StockEngine.of_folder(self.files, self._assets, self._declared, options.resolve().threads)

    def _on_kernels(self, options: RuntimeOptions) -> RuntimeOptions:
        """Returns the options for auditing the import: torch in fp32, unless the user chose one of woq's engines."""
        if options.engine in self.engines.on_kernels:
            return options
        return replace(options, engine="torch", compute="fp32")

    def _with_runtime(self, result: Result, source: SourceModel, options: RuntimeOptions) -> Result:
        from woqtool.audit.runtime import transformers_findings

        if options.engine in self.engines.on_kernels or not all(finding.id for finding in result.findings):
            return result
        engine, exact = self._stock(options), self._on_kernels(options).resolve()
        findings = result.findings + transformers_findings(engine, self.imported().file, source, exact)
        if isinstance(result, Diagnosis):
            return replace(result, findings=findings, runtime=engine.runtime)
        return replace(result, findings=findings)
