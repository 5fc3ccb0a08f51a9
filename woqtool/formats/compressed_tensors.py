"""compressed-tensors' `pack-quantized`, for transformers and vLLM. It adds 2^(bits - 1) to its signed codes and zero
points, which gives woq's unsigned ones, and packs them as woq's checkpoints do."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from woqtool.base.errors import InputError
from woqtool.families.config_keys import CONV1D_TYPES
from woqtool.formats import vllm
from woqtool.formats.fit import Fit
from woqtool.formats.packing import Arrays, Incoming, common_group, note_regrouping, plain_fit, regrouped
from woqtool.quant.floats import contiguous, to_float32
from woqtool.quant.packing import pack, packed_words, unpack
from woqtool.quant.weight import QuantizedWeight
from woqtool.storage.checkpoint import format as fmt
from woqtool.storage.checkpoint.contents import Contents, is_expert
from woqtool.storage.safetensors import TensorSpec

FORMAT = "pack-quantized"
UNLOADABLE = ("falcon", "gpt_bigcode", "mamba", "rwkv")  # Their initializers read each linear's `weight`.


def assess(contents: Contents) -> Fit:
    linears, size, writer = contents.linears, common_group(contents.linears), Writer(contents)
    fit = plain_fit(contents, writer)
    if contents.model_type in CONV1D_TYPES:
        fit.refuse(linears, "transformers would load random weights into a Conv1D", "Use --format gguf or gptq.")
    fit.refuse([x for x in linears if x.permuted], "It has no act-order groups", "Use --format gptq.")
    experts = [layer for layer in linears if is_expert(layer)]
    asymmetric = [layer for layer in experts if not layer.grid.symmetric]
    fit.refuse(asymmetric, "transformers can't load asymmetric experts", "Quantize with --scheme sym.")
    if len({layer.grid.bits for layer in experts}) > 1:
        fit.refuse(experts, "transformers takes one width for all experts", "Quantize with --bits, not --target-bits.")
    if contents.model_type in UNLOADABLE:
        fit.notes.append("transformers 5.27 fails to load this family when it is packed. --format dense loads.")
    fit.loads_in(["transformers"], vllm.group_refusal(linears))
    if "vLLM" in fit.runtimes and (note := vllm.humming_note(linears)):
        fit.notes.append(note)
    note_regrouping(fit, linears, size)
    fit.note_float_ends(contents)
    if len({(layer.grid.bits, layer.grid.symmetric) for layer in linears}) > 1:
        fit.notes.append("Widths are mixed: transformers loads them wrongly if it is given dequantize=True.")
    return fit


class Writer:
    def __init__(self, contents: Contents) -> None:
        self.packed: Sequence[fmt.PackedLayer] = contents.linears
        self._group = common_group(self.packed)
        # transformers expands experts in their scales' type, and only fp32 holds the products exactly.
        self._widens = any(map(is_expert, self.packed))

    def specs(self, layer: fmt.PackedLayer) -> dict[str, TensorSpec]:
        layer = layer.with_scheme(scale_dtype="fp32") if self._widens else layer
        specs = layer.with_scheme(group_size=self._group or layer.k).tensors()
        return {name.rpartition(".")[2]: spec for name, spec in specs.items()}

    def encode(self, weight: QuantizedWeight) -> Arrays:
        weight = replace(weight, scales=to_float32(weight.scales)) if self._widens else weight
        arrays = fmt.stored_arrays(regrouped(weight, self._group))
        arrays[fmt.SHAPE] = np.array([weight.n, weight.k], np.int64)
        return {suffix.lstrip("."): array for suffix, array in arrays.items()}

    def config(self, layers: Sequence[fmt.PackedLayer], unpacked: Sequence[str]) -> dict[str, Any]:
        targets = defaultdict(list)
        for layer in layers:  # transformers finds the experts' scheme only by a pattern that names them.
            target = f"re:.*{re.escape(fmt.EXPERTS)}.*" if is_expert(layer) else layer.name
            targets[layer.grid.bits, layer.grid.symmetric].append(target)
        groups = {
            f"group_{index}": {
                "targets": ["Linear"] if len(targets) == 1 else list(dict.fromkeys(names)),
                "format": FORMAT,
                "weights": {
                    "type": "int",
                    "num_bits": bits,
                    "symmetric": symmetric,
                    "strategy": "group" if self._group else "channel",
                    "group_size": self._group,
                    "dynamic": False,
                },
            }
            for index, ((bits, symmetric), names) in enumerate(targets.items())
        }
        return {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": FORMAT,
            "config_groups": groups,
            "ignore": list(unpacked),
        }


class Reader:
    suffixes = ("weight_packed", "weight_scale", "weight_zero_point", "weight_shape", "weight_g_idx")

    def __init__(self, config: Mapping[str, Any], label: str) -> None:
        groups = list(config["config_groups"].values())
        extras = [key for key in ("kv_cache_scheme", "transform_config") if config.get(key)]
        if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
            extras.append("sparsity_config")
        extras += [key for group in groups for key in ("input_activations", "output_activations") if group.get(key)]
        if extras:
            raise InputError(f"{label} has {extras[0]}, and woq quantizes only weights. Give a weight-only checkpoint.")
        self._schemes = [group["weights"] for group in groups]
        for group, scheme in zip(groups, self._schemes, strict=True):
            kind = (group.get("format") or config.get("format"), scheme.get("type", "int"), scheme.get("strategy"))
            if kind[:2] != (FORMAT, "int") or kind[2] == "block":
                raise InputError(f"{label} is {', '.join(map(str, kind))}. woq imports {FORMAT} integers in groups.")

    def decode(self, module: Incoming) -> QuantizedWeight:
        """Returns the module's weight, in the scheme that fits its shapes. The config's regexes are never run."""
        n, k, shape = module.n, module.k, module.specs["weight_packed"].shape
        scales = module.floats("weight_scale")
        scales = scales if scales.size > 1 else contiguous(np.broadcast_to(scales.reshape(1, 1), (n, 1)))
        scales = scales.reshape(len(scales), -1)
        # Before version 0.18, a word held ten 3-bit codes and two spare bits. Here that layout is called sparse.
        dense = [s for s in self._schemes if shape == (n, packed_words(k, s["num_bits"]))]
        sparse = [s for s in self._schemes if s["num_bits"] == 3 and shape == (n, -(-k // 10))]
        if len({scheme["num_bits"] for scheme in dense or sparse}) != 1:
            raise module.error(f"no one width of its config gives it {list(shape)} words")
        bits = module.require_width((dense or sparse)[0]["num_bits"])
        sizes = [s.get("group_size") for s in dense or sparse if -(-k // (s.get("group_size") or k)) == scales.shape[1]]

        def codes(words: np.ndarray, count: int) -> np.ndarray:
            if dense:
                return unpack(words, bits, count)
            return (words[..., None] >> np.arange(0, 30, 3) & 7).reshape(len(words), -1)[:, :count].astype(np.uint8)

        packed, zeros = module.words("weight_packed", (n, shape[1])), None
        if spec := module.specs.get("weight_zero_point"):
            if spec.dtype == np.int8 and spec.size in (1, scales.size):  # old versions, and per-tensor schemes
                signed = module.read("weight_zero_point").reshape(scales.shape if spec.size > 1 else (1, 1))
                zeros = np.broadcast_to((signed.astype(np.int16) + 2 ** (bits - 1)) % 2**bits, scales.shape)
            else:
                rows = packed_words(n, bits) if dense else -(-n // 10)
                zeros = codes(module.words("weight_zero_point", (rows, scales.shape[1])).T, n).T
            zeros = np.ascontiguousarray(zeros, np.uint8)
        elif not any(scheme.get("symmetric", True) for scheme in dense or sparse):
            raise module.error("it is asymmetric, yet has no zero points")
        g_idx = module.read("weight_g_idx") if "weight_g_idx" in module.specs else None
        packed = packed if dense else pack(codes(packed, k), bits)
        return module.weight(bits, packed, scales, zeros, next(iter(sizes), None), g_idx)
