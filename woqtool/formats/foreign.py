"""Someone else's quantized model, read under the names of the loaded model."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from woqtool.checkpoint.container import Extent, TensorSpec
from woqtool.errors import InputError, first_line
from woqtool.formats import awq, compressed_tensors, gptq
from woqtool.formats.packing import Incoming
from woqtool.models import location as locations
from woqtool.models.renaming import Conversion
from woqtool.models.source import SourceModel
from woqtool.models.structure import Site
from woqtool.quant.weight import QuantizedWeight, stack
from woqtool.text import parse_json, to_json

OLD_CONFIGS = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
Reader = compressed_tensors.Reader | gptq.Reader | awq.Reader


class ForeignModel(SourceModel):
    """A packed module stands among the tensors as the float weight that it replaces."""

    def __init__(self, location: locations.Location, convention: str | None) -> None:
        """`convention` overrides what a GPTQ file declares."""
        self._files = location.small_files()
        config = parse_json(self._files[locations.CONFIG], f"{locations.CONFIG} of {location.label}")
        self.declared = _declaration(location, config)
        self._files[locations.CONFIG] = to_json(config).encode()
        try:
            self.format, self._reader = _choose_reader(self.declared, location.label, convention)
        except (AttributeError, KeyError, TypeError) as error:
            raise InputError(
                f"The quantization_config of {location.label} lacks or mistypes {first_line(error)}. Fetch it again."
            ) from error
        self._modules: dict[str, dict[str, tuple[str, Extent]]] = defaultdict(dict)
        super().__init__(location)

    def packed_sites(self) -> list[Site]:
        sites = [site for site in self.structure.sites.values() if self._is_packed(self._origins[site.weight])]
        used = {key for site in sites for key in self._keys_of(site)}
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
        return f"{key.rpartition('.')[0]}.weight" in self._modules

    def weight(self, site: Site) -> QuantizedWeight:
        """An expert's gate and up are one weight here."""
        keys = self._keys_of(site)
        parts = [self._decode(key, site.n // len(keys), site.k) for key in keys]
        if any(part.scheme != parts[0].scheme or not np.array_equal(part.order, parts[0].order) for part in parts):  # type: ignore[arg-type]
            raise InputError(f"{' and '.join(keys)} differ in their groups, and woq joins them. Use the float model.")
        return stack(parts)

    def _small_files(self) -> Mapping[str, bytes]:
        return self._files

    def _read_headers(self) -> None:
        names = self.location.names
        usual = locations.matching(names, [f"{name}*" for name in locations.WEIGHT_FILES])
        patterns = () if usual else ("gptq_model*.safetensors", "gptq_model*.bin", "*.safetensors")
        old = [found for pattern in patterns if (found := locations.matching(names, [pattern]))]
        for file_name in old[0] if old else self.location.weight_files():
            self._read_header(file_name)
        suffixes = self._reader.suffixes
        for module in [key.removesuffix(f".{suffixes[0]}") for key in self._stored if key.endswith(f".{suffixes[0]}")]:
            for suffix in suffixes:
                if f"{module}.{suffix}" in self._stored:
                    self._modules[f"{module}.weight"][suffix] = self._stored.pop(f"{module}.{suffix}")
            self._stored[f"{module}.weight"] = ("", Extent(TensorSpec(np.dtype(np.float32), ()), 0))

    def _spec(self, name: str) -> TensorSpec:
        if self._is_packed(self._origins[name]) and name in self.structure.shapes:
            return TensorSpec(np.dtype(np.float32), self.structure.shapes[name])
        return super()._spec(name)

    def _is_packed(self, origin: str | Conversion) -> bool:
        keys = [origin] if isinstance(origin, str) else [key for key, _ in origin.inputs]
        return any(key in self._modules for key in keys)

    def _keys_of(self, site: Site) -> list[str]:
        origin = self._origins[site.weight]
        if isinstance(origin, str) and site.expert is None:
            return [origin]
        keys = origin.expert_keys(site.expert) if isinstance(origin, Conversion) and site.expert is not None else []
        if not keys or not all(key in self._modules for key in keys):
            raise InputError(
                f"{self.label} packs {site.weight} in a way that woq can't take apart. Use the float model."
            )
        return keys

    def _decode(self, key: str, n: int, k: int) -> QuantizedWeight:
        tensors = self._modules[key]
        self.download()
        specs = {suffix: extent.spec for suffix, (_, extent) in tensors.items()}
        module = Incoming(
            key.removesuffix(".weight"), n, k, specs, lambda s: tensors[s][1].read(self._paths[tensors[s][0]])
        )
        return self._reader.decode(module)


def _declaration(location: locations.Location, config: dict[str, Any]) -> dict[str, Any]:
    """Takes it out of `config`."""
    owners = [owner for owner in (config, config.get("text_config")) if isinstance(owner, dict)]
    found = [owner.pop(key, None) for owner in owners for key in ("quantization_config", "compression_config")]
    for name, method in OLD_CONFIGS.items():
        if name in location.names and not any(found):
            found.append({"quant_method": method} | parse_json(location.read(name), f"{name} of {location.label}"))
    if not isinstance(declared := next(filter(None, found), None), dict):
        raise InputError(f"{location.label} has no quantization_config, so it is a float model. Use `woq quantize`.")
    return declared


def _choose_reader(declared: Mapping[str, Any], label: str, convention: str | None) -> tuple[str, Reader]:
    method = str(declared.get("quant_method")).lower()
    if rotation := next(
        (key for key in ("rotation_config", "spinquant_config", "hadamard_config") if declared.get(key)), None
    ):
        raise InputError(f"{label} has {rotation}, and woq doesn't rotate activations. Give a checkpoint without it.")
    if method == "auto-round":  # its own format is GPTQ's second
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
        f"{label} is quantized as {method} {kind * (kind != method)}".rstrip()
        + ". woq imports weight-only integers in compressed-tensors, GPTQ and AWQ's GEMM layout."
    )
