"""A model that another program quantized, read under the names of the loaded model."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from woqtool.base.errors import InputError, first_line
from woqtool.formats import awq, compressed_tensors, gptq
from woqtool.formats.packing import Incoming
from woqtool.locations import model_files
from woqtool.quant.weight import QuantizedWeight, stack
from woqtool.sources.fp8 import has_fp8
from woqtool.sources.renaming import ConvertedTensor
from woqtool.sources.site import Site
from woqtool.sources.source import SourceModel
from woqtool.sources.stored import LazyTensor
from woqtool.storage.safetensors import TensorSpec

OLD_CONFIGS = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
OLD_WEIGHT_FILES = ("gptq_model*.safetensors", "gptq_model*.bin", "*.safetensors")
Reader = compressed_tensors.Reader | gptq.Reader | awq.Reader


@dataclass(frozen=True, eq=False)
class PackedModule:
    """A packed module's tensors, which take the place of its float weight among the model's tensors."""

    name: str  # on disk
    parts: Mapping[str, LazyTensor]  # by suffix
    spec: TensorSpec
    streams = False

    def read(self, rows: slice | None = None) -> NDArray[Any]:
        raise InputError(f"{self.name} is packed in a way that woq can't take apart. Use the float model.")


class ForeignModel(SourceModel):
    def __init__(self, location: model_files.ModelFiles, convention: str | None) -> None:
        """`convention` overrides what a GPTQ file declares."""
        if location.has_adapter:
            raise InputError(
                f"{location.label} has an adapter, which can't be merged into packed weights. "
                "Use `woq quantize FLOAT_MODEL --adapter FOLDER`."
            )
        self._convention = convention
        self._modules: dict[str, PackedModule] = {}
        super().__init__(location)

    def packed_sites(self) -> list[Site]:
        sites = [site for site in self.structure.sites.values() if _is_packed(self.tensors[site.weight])]
        used = {module.name for site in sites for module in self._modules_of(site)}
        if strays := sorted(self._modules.keys() - used):
            raise InputError(
                f"{self.label} packs {strays[0]}, which woq can't hold as a layer of its own: it may be a tied head, "
                "a router or part of a tower. Quantize the float model with `woq quantize`."
            )
        if not sites:
            raise InputError(f"{self.label} declares {self.format}, yet has no packed weight. Use `woq quantize`.")
        return sites

    def packs(self, key: str) -> bool:
        """Whether a tensor on disk belongs to a packed module."""
        return key.rpartition(".")[0] in self._modules

    def weight(self, site: Site) -> QuantizedWeight:
        """Returns a site's packed weight. An expert's gate and up projections are joined into one."""
        self.download()
        modules = self._modules_of(site)
        parts = [self._reader.decode(_incoming(module, site.n // len(modules), site.k)) for module in modules]
        if any(part.grid != parts[0].grid or not np.array_equal(part.order, parts[0].order) for part in parts):  # type: ignore[arg-type]
            names = " and ".join(module.name for module in modules)
            raise InputError(f"{names} differ in their groups, and woq joins them. Use the float model.")
        return stack(parts)

    def _weight_file_names(self) -> list[str]:
        for pattern in () if self.location.has_weights else OLD_WEIGHT_FILES:
            if names := model_files.matching(self.location.names, [pattern]):
                return names
        return self.location.weight_files

    def _decode(self, stored: Mapping[str, LazyTensor]) -> Mapping[str, LazyTensor]:
        declared = self._declared or _old_declaration(self.location)
        if has_fp8(stored) or declared.get("quant_method") == "bitsandbytes":
            command = shlex.join(["woq", "quantize", self.label])
            raise InputError(f"{self.label} is FP8 or bitsandbytes, which woq decodes and can't keep. Use `{command}`.")
        if not declared:
            raise InputError(f"{self.label} has no quantization_config, so it is a float model. Use `woq quantize`.")
        try:
            self.format, self._reader = _choose_reader(declared, self.label, self._convention)
        except (AttributeError, KeyError, TypeError) as error:
            raise InputError(
                f"The quantization_config of {self.label} lacks or mistypes {first_line(error)}. Fetch it again."
            ) from error
        tensors, suffixes = dict(stored), self._reader.suffixes
        for name in [key.removesuffix(f".{suffixes[0]}") for key in stored if key.endswith(f".{suffixes[0]}")]:
            parts = {suffix: tensors.pop(f"{name}.{suffix}") for suffix in suffixes if f"{name}.{suffix}" in stored}
            module = PackedModule(name, parts, TensorSpec(np.dtype(np.float32), ()))
            self._modules[name] = tensors[f"{name}.weight"] = module
        return tensors

    def _arrange(self, loaded: Mapping[str, LazyTensor], announce: bool = True) -> None:
        """First gives each packed weight its shape, which only the config knows."""
        shaped = {
            name: replace(tensor, spec=replace(tensor.spec, shape=self.structure.shapes[name]))
            for name, tensor in loaded.items()
            if isinstance(tensor, PackedModule)
        }
        super()._arrange({**loaded, **shaped}, announce)

    def _modules_of(self, site: Site) -> list[PackedModule]:
        tensor = self.tensors[site.weight]
        if isinstance(tensor, PackedModule) and site.expert is None:
            return [tensor]
        if isinstance(tensor, ConvertedTensor) and site.expert is not None and (alone := tensor.of_expert(site.expert)):
            modules = [part for part in alone.parts if isinstance(part, PackedModule)]
            if len(modules) == len(alone.parts):
                return modules
        raise InputError(f"{self.label} packs {site.weight} in a way that woq can't take apart. Use the float model.")


def _is_packed(tensor: LazyTensor) -> bool:
    parts = tensor.parts if isinstance(tensor, ConvertedTensor) else [tensor]
    return any(isinstance(part, PackedModule) for part in parts)


def _incoming(module: PackedModule, n: int, k: int) -> Incoming:
    specs = {suffix: part.spec for suffix, part in module.parts.items()}
    return Incoming(module.name, n, k, specs, lambda suffix: module.parts[suffix].read())


def _old_declaration(location: model_files.ModelFiles) -> dict[str, Any]:
    for name, method in OLD_CONFIGS.items():
        if name in location.names:
            return {"quant_method": method} | location.read_json(name)
    return {}


def _choose_reader(declared: Mapping[str, Any], label: str, convention: str | None) -> tuple[str, Reader]:
    method = str(declared.get("quant_method")).lower()
    for key in ("rotation_config", "spinquant_config", "hadamard_config"):
        if declared.get(key):
            raise InputError(f"{label} has {key}, and woq doesn't rotate activations. Give a checkpoint without it.")
    if method == "auto-round":  # AutoRound's own format is gptq_v2.
        packing = str(declared.get("packing_format") or declared.get("backend"))
        kind = "awq" if "awq" in packing else "gptq" if "auto_gptq" in packing or packing == "gptq" else "gptq_v2"
        kind = kind if declared.get("data_type", "int").startswith("int") and declared.get("act_bits", 16) >= 16 else ""
    elif method == "gptq":
        kind = str(declared.get("checkpoint_format") or declared.get("format") or "gptq").lower()
        kind = "marlin" if declared.get("is_marlin_format") else kind
    elif method == "awq":
        layout = str(declared.get("version") or declared.get("format") or "gemm").lower()
        kind = "awq" if layout == "gemm" else layout
    else:
        kind = method
    if kind in gptq.CONVENTIONS:
        return convention or kind, gptq.Reader(declared, convention or kind)
    if convention:
        raise InputError(f"--gptq-format is for GPTQ files, and {label} is {method}. Leave it out.")
    if kind == "awq":
        return kind, awq.Reader(declared)
    if kind == "compressed-tensors":
        return kind, compressed_tensors.Reader(declared, label)
    raise InputError(
        f"{label} is quantized as {method if kind in (method, '') else f'{method} {kind}'}. "
        "woq imports weight-only integers in compressed-tensors, GPTQ and AWQ's GEMM layout."
    )
