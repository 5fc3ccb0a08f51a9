"""Merges a PEFT adapter into its base model, a module at a time.

PEFT does all the arithmetic, so every kind that it can merge works. It is given a model whose large weights are
placeholders that take no memory, and each is read only while PEFT wraps or merges its module. A kind that reads a
placeholder at any other time, as FRoD does to decompose all layers together, gets the whole model instead.
"""

import copy
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import numpy as np
import peft
import torch
import xxhash
from numpy.typing import NDArray
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from woqtool.base.errors import InputError, WoqError, first_line
from woqtool.base.progress import notice, progress
from woqtool.locations.model_files import ModelFiles
from woqtool.runtime.hardware import require_memory
from woqtool.sources.assets import Assets
from woqtool.sources.stored import Fp32Tensor, LazyTensor, Tensors, WeightFiles
from woqtool.sources.structure import Structure, build_skeleton
from woqtool.sources.tensors import to_numpy, to_torch
from woqtool.storage.safetensors import Extent, TensorSpec, as_bytes

NOTHING = torch.tensor(torch.nan)  # the one value that every placeholder is a view of
TEXT_MODULE = r"^model\.(?=layers\.|embed_tokens\.|norm\.)"
# Keys of an adapter's config that say where it came from, and not what it does.
PROVENANCE = ("base_model_name_or_path", "revision", "peft_version", "auto_mapping", "inference_mode")


class Adapter:
    """A PEFT adapter. Opening it validates all that can be validated without the base model's weights."""

    def __init__(self, location: ModelFiles) -> None:
        self._location = location
        self._settings = settings = location.adapter_config()
        self._file_name = location.adapter_weight_file()
        if settings.get("task_type") not in (None, "CAUSAL_LM"):
            raise InputError(
                f"The adapter of {location.label} is for {settings['task_type']}. Give a CAUSAL_LM one, or if it is "
                "only mislabelled, correct task_type in its adapter_config.json."
            )
        if str(settings.get("init_lora_weights")).startswith("pissa_niter"):
            notice(
                f"The adapter of {location.label} started from a randomized SVD, which can't be repeated exactly. For "
                "the very model that was trained, save it with PEFT's path_initial_model_for_weight_conversion."
            )
        if settings.get("megatron_config"):  # PEFT would import whichever module the config names.
            raise self._unmergeable("it has a megatron_config")
        if settings.get("peft_type") not in peft.PEFT_TYPE_TO_CONFIG_MAPPING:
            raise InputError(
                f"PEFT {peft.__version__} doesn't know the adapter type {settings.get('peft_type')!r} of "
                f"{location.label}. Check its adapter_config.json, or upgrade peft."
            )
        with self.explained():
            self._config = peft.PeftConfig.from_peft_type(**settings)
        if self._config.is_prompt_learning or self._config.is_adaption_prompt:
            raise self._unmergeable(f"{settings['peft_type']} learns a prompt, and no weights")
        if settings["peft_type"] in ("XLORA", "POLY", "LILY") or settings.get("layer_replication"):
            raise self._unmergeable("it adds layers or routes between adapters")
        self._files = WeightFiles(location, [self._file_name])
        self._files.download()

    def digest(self) -> str:
        """Returns a digest of the tensors and settings. Sets of modules are sorted: PEFT writes them in any order."""
        settings = {
            key: sorted(value, key=str) if key.endswith("_modules") and isinstance(value, list) else value
            for key, value in sorted(self._settings.items())
            if key not in PROVENANCE
        }
        total = xxhash.xxh3_128(repr(settings).encode())
        for key, tensor in sorted(self._files.tensors.items()):
            total.update(f"{key} {tensor.spec} {xxhash.xxh3_64_hexdigest(as_bytes(tensor.read()))}\n".encode())
        return total.hexdigest()

    def vocabulary(self, base: Structure) -> int | None:
        """Returns the vocabulary's size if the fine-tune changed it, in which case PEFT saves the whole embedding."""
        embedding = base.model.get_input_embeddings()
        leaf = next(name for name, module in base.model.named_modules() if module is embedding).rpartition(".")[2]
        suffixes = (f".{leaf}.weight", f".{leaf}.base_layer.weight", f".{leaf}.token_adapter.base_layer.weight")
        for key, tensor in self._files.tensors.items():
            if key.endswith(suffixes):
                return None if tensor.spec.shape == embedding.weight.shape else tensor.spec.shape[0]
        return None

    def merged_tensors(self, assets: Assets, base: Tensors) -> dict[str, LazyTensor]:
        """Returns the tensors that the adapter changes, in fp32. Like `base`, they have both names of a tied pair."""
        try:
            model = _HollowModel(assets, base)
            with _HollowUseRefused():
                self._wrap(model)
        except _NeedsWholeModel:
            kind = self._settings["peft_type"]
            notice(f"A {kind} adapter is made from all its base's layers together, so those are loaded whole.")
            needed = 4 * sum(tensor.spec.size for tensor in base.values())
            require_memory(needed, f"Merging a {kind} adapter", "Merge it with PEFT on a larger machine.")
            model = _HollowModel(assets, base)
            model.fill(list(model.names.values()))
            self._wrap(model)
        self._location.require_unchanged(self._file_name)
        merged = _Merger(self, model).tensors
        if not merged:
            raise self._unmergeable("it changes no weight")
        next(iter(merged.values())).read()  # A kind that PEFT can't merge fails now, before any long work.
        return merged

    def _wrap(self, model: "_HollowModel") -> None:
        folder, config = self._location.path(self._file_name).parent, copy.deepcopy(self._config)
        # AutoModelForCausalLM gives some multimodal models' text part alone, whose names lack a level.
        has_level = any(name.startswith("model.language_model.") for name in model.names)
        lacks_level = has_level and not any("language_model." in key for key in self._files.tensors)
        renaming: dict[str, Any] = {"key_mapping": {TEXT_MODULE: "model.language_model."}} if lacks_level else {}
        with self.explained(), model.serving_peft(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # Some kinds start from a randomized decomposition of the base.
            peft.PeftModel.from_pretrained(
                model.root, folder, config=config, torch_device="cpu", strict_adapter_check="error", **renaming
            )

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Runs PEFT without warnings or gradients, and turns its errors into an InputError."""
        try:
            with warnings.catch_warnings(action="ignore"), torch.no_grad():
                yield
        except (WoqError, OSError, MemoryError):
            raise
        except Exception as error:
            raise self._unmergeable(f"PEFT says: {' '.join(str(error).split())[:300] or first_line(error)}") from error

    def _unmergeable(self, reason: str) -> InputError:
        return InputError(
            f"The adapter of {self._location.label} can't be merged: {reason.rstrip('.')}. "
            "Check that this is its base model, and that PEFT's merge_and_unload takes it."
        )


class _NeedsWholeModel(BaseException):
    """PEFT has read a placeholder's values. This is not an Exception, which PEFT might catch."""


class _HollowUseRefused(TorchDispatchMode):
    """Raises _NeedsWholeModel when a placeholder's values are used. Reading its shape and type is allowed, and so is
    copying it for the adapter's tensors to overwrite."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        harmless = name in ("clone", "detach") or name.endswith("_like") or name.startswith("new_")
        if not harmless and any(isinstance(leaf, torch.Tensor) and _is_hollow(leaf) for leaf in tree_leaves(args)):
            raise _NeedsWholeModel
        return func(*args, **kwargs or {})


class _HollowModel:
    """A transformers model on the CPU, whose matrices are placeholders except between `fill` and `empty`."""

    def __init__(self, assets: Assets, base: Tensors) -> None:
        self.root = build_skeleton(assets)
        self.names = dict(self.root.named_parameters(remove_duplicate=False))
        self.replaced: set[nn.Parameter] = set()  # the parameters that the adapter holds whole
        self._origins: dict[nn.Parameter, LazyTensor] = {}
        self._spill = tempfile.TemporaryFile()  # noqa: SIM115
        real: dict[nn.Parameter, nn.Parameter] = {}
        for name, meta in self.names.items():
            if meta not in real:
                real[meta] = nn.Parameter(_placeholder(meta.shape), requires_grad=False)
                self._origins[real[meta]] = base[name]
            owner, _, leaf = name.rpartition(".")
            self.names[name] = real[meta]
            setattr(self.root.get_submodule(owner), leaf, real[meta])
        for parameter in (parameter for parameter in self._origins if parameter.ndim < 2):
            parameter.data = self._original(parameter)

    def fill(self, parameters: list[nn.Parameter]) -> list[nn.Parameter]:
        """Reads the base's values into each parameter that is a placeholder, and returns those parameters. Rows for
        new tokens stay NaN until the adapter's own replace them."""
        hollow = [parameter for parameter in parameters if parameter in self._origins and _is_hollow(parameter)]
        for parameter in hollow:
            parameter.data = self._original(parameter)
        return hollow

    def empty(self, parameters: list[nn.Parameter]) -> None:
        for parameter in parameters:
            parameter.data = _placeholder(parameter.shape)

    @contextmanager
    def serving_peft(self) -> Iterator[None]:
        """Fills each module only while PEFT wraps it, and each parameter that PEFT then loads from the adapter."""
        filled: list[nn.Parameter] = []

        def put_away() -> None:
            for parameter in filled:
                if not torch.allclose(parameter, self._original(parameter), rtol=0, atol=0, equal_nan=True):
                    self._keep_on_disk(parameter)  # PiSSA and its like subtract their initial adapter from the base.
            self.empty(filled)
            filled.clear()

        def on_wrapping(_: nn.Module, name: str, module: nn.Module | None) -> None:
            if name == "base_layer" and module is not None:
                put_away()
                filled.extend(self.fill(list(module.parameters())))
                advance(1)

        def on_loading(module: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
            put_away()
            for leaf, parameter in module.named_parameters(recurse=False):
                if prefix + leaf in state:
                    self.fill([parameter])
                    self.replaced.add(parameter)

        for module in self.root.modules():
            module.register_load_state_dict_pre_hook(on_loading)
        self.root.register_load_state_dict_post_hook(_forgive_copies)
        matrices = sum(parameter.ndim >= 2 for parameter in self._origins)
        with (
            progress("Loading the adapter", matrices) as advance,
            nn.modules.module.register_module_module_registration_hook(on_wrapping),
        ):
            yield
        for module in self.root.modules():  # The hooks would be deep-copied with each module that is merged.
            module._load_state_dict_pre_hooks.clear()

    def _original(self, parameter: nn.Parameter) -> torch.Tensor:
        values = to_torch(self._origins[parameter].read()).float()
        if values.shape == parameter.shape:
            return values
        resized = torch.full(parameter.shape, torch.nan)
        resized[: len(values)] = values[: len(resized)]
        return resized

    def _keep_on_disk(self, parameter: nn.Parameter) -> None:
        values = to_numpy(parameter.float())
        extent = Extent(TensorSpec(values.dtype, values.shape), self._spill.seek(0, 2))
        self._spill.write(as_bytes(values))
        self._origins[parameter] = Fp32Tensor(values.shape, partial(extent.read, self._spill))


class _Merger:
    """Merges a copy of each wrapped module, so that the halves of a tied pair stay apart. The last one is cached."""

    def __init__(self, adapter: Adapter, model: _HollowModel) -> None:
        self._adapter, self._model = adapter, model
        self._merge = lru_cache(1)(self._merge_module)
        modules = model.root.named_modules(remove_duplicate=False)
        wrappers = {name for name, module in modules if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper)}
        self.tensors: dict[str, LazyTensor] = {}  # the tensors that the adapter changes
        for name, parameter in model.names.items():
            parts = name.split(".")
            owners = (".".join(parts[:count]) for count in range(1, len(parts)))
            wrapper = next((owner for owner in owners if owner in wrappers), None)
            if wrapper or parameter in model.replaced:
                self.tensors[name] = Fp32Tensor(tuple(parameter.shape), partial(self._read, name, wrapper))

    def _read(self, name: str, wrapper: str | None, rows: slice | None = None) -> NDArray[np.float32]:
        values = self._merge(wrapper)[name] if wrapper else self._model.names[name]
        return to_numpy(values)[rows or ...].copy()

    def _merge_module(self, name: str) -> dict[str, torch.Tensor]:
        self._merge.cache_clear()
        model, wrapper = self._model, self._model.root.get_submodule(name)
        filled = model.fill(list(wrapper.parameters()))
        with self._adapter.explained():
            try:
                module = copy.deepcopy(wrapper)
            finally:
                model.empty(filled)
            merged = {f"{name}.{leaf}": value.float() for leaf, value in _unwrapped(module).named_parameters()}
            for key, value in merged.items():
                if key not in self.tensors and value.any():
                    raise ValueError(f"it adds {key}, for which the model has no place")
                if not value.isfinite().all():
                    raise ValueError(f"{key} comes out as NaN or infinity")
        return merged


def _forgive_copies(root: nn.Module, keys: Any) -> None:
    """Drops the keys of wrapped modules from the unexpected ones. After a change of vocabulary, PEFT saves a wrapped
    embedding under two names, and expects only one."""
    wrapped = [name for name, module in root.named_modules() if isinstance(module, AuxiliaryTrainingWrapper)]
    prefixes = tuple(f"base_model.model.{name}." for name in wrapped)
    keys.unexpected_keys[:] = [key for key in keys.unexpected_keys if not key.startswith(prefixes)]


def _unwrapped(module: Any) -> nn.Module:
    """Returns the plain module, with every adapter in it merged."""
    if hasattr(module, "unload_and_optionally_merge_module"):
        module = module.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
    elif isinstance(module, BaseTunerLayer):
        module.merge()
        module = module.get_base_layer()
    for name, child in list(module.named_children()):
        setattr(module, name, _unwrapped(child))
    return module


def _placeholder(shape: torch.Size) -> torch.Tensor:
    return NOTHING.as_strided(shape, [0] * len(shape))


def _is_hollow(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.ndim > 0 and tensor.data_ptr() == NOTHING.data_ptr()
