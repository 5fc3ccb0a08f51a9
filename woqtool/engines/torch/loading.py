"""Builds a transformers model on the meta device, and fills it with weights to run in fp32 on the CPU."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from numpy.typing import NDArray
from torch import nn
from transformers.activations import NewGELUActivation

from woqtool.base.errors import DamagedFileError
from woqtool.base.progress import progress
from woqtool.engines.torch.modules import DiskMatrix, KernelMatrix, LazyMatrix, forbid_saving, install
from woqtool.runtime import sycl
from woqtool.runtime.device_matrix import packed_bytes
from woqtool.runtime.hardware import require_memory
from woqtool.runtime.options import Runtime
from woqtool.sources.assets import Assets
from woqtool.sources.site import Site
from woqtool.sources.source import SourceModel
from woqtool.sources.structure import Structure, build_skeleton
from woqtool.sources.tensors import to_torch
from woqtool.storage.checkpoint.reader import Checkpoint
from woqtool.storage.safetensors import TensorSpec


def fp32_bytes(specs: Collection[TensorSpec]) -> int:
    return 4 * sum(spec.size for spec in specs)


def load_checkpoint(checkpoint: Checkpoint, assets: Assets, runtime: Runtime) -> Any:
    structure = Structure(assets)
    require_fit(checkpoint, structure)
    floats = checkpoint.used_floats
    needed = fp32_bytes(floats.values())
    if runtime.device == "cpu":
        needed += sum(layer.nbytes for layer in checkpoint.layers.values())
    else:
        packed = sum(packed_bytes(layer.n, layer.k, layer.grid) for layer in checkpoint.layers.values())
        sycl.open_device(runtime.device).require_room(packed, str(checkpoint.path), "Quantize to fewer bits.")
    require_memory(needed, f"Loading {checkpoint.path}", "Close other programs, or quantize to fewer bits.")

    def make_matrix(site: Site) -> KernelMatrix:
        return KernelMatrix(site, checkpoint.weight(site.name), runtime)

    model = _assemble(structure, checkpoint.layers, make_matrix, floats, checkpoint.read)
    forbid_saving(model)
    return model


def load_float(source: SourceModel, streamed: bool) -> Any:
    return load_with(source, (lambda site: DiskMatrix(site, source)) if streamed else None)


def load_with(source: SourceModel, make_matrix: Callable[[Site], LazyMatrix] | None) -> Any:
    """Returns the source as a model in fp32, with each site's weight from `make_matrix` if that is given."""
    matrices = {name: make_matrix(site) for name, site in source.structure.sites.items()} if make_matrix else {}
    replaced = {matrix.site.weight for matrix in matrices.values()}
    floats = {name: spec for name, spec in source.specs.items() if name not in replaced and name not in source.ignored}
    require_memory(fp32_bytes(floats.values()), f"Loading {source.label}", "Close other programs.")
    source.download()
    return _assemble(source.structure, matrices, lambda site: matrices[site.name], floats, source.read)


def _assemble(
    structure: Structure,
    site_names: Collection[str],
    make_matrix: Callable[[Site], LazyMatrix],
    floats: Collection[str],
    read: Callable[[str], NDArray[Any]],
) -> Any:
    assets = structure.assets
    model = build_skeleton(assets)
    _compute_buffers(model, assets.label)
    with progress(f"Loading {assets.label}", len(floats) + len(site_names)) as advance:
        state = model.state_dict(keep_vars=True)
        for name in floats:
            value = to_torch(read(name))
            value = value.float() if value.is_floating_point() else value
            state[name] = nn.Parameter(value, requires_grad=False) if isinstance(state[name], nn.Parameter) else value
            advance(1)
        for name, stored_name in structure.stored_name.items():
            owner, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(owner), leaf, state[stored_name])
        for name in site_names:
            install(model, make_matrix(structure.sites[name]))
            advance(1)

    for name, module in list(model.named_modules()):
        if type(module) is NewGELUActivation:  # torch computes the same in one pass over memory instead of eight.
            model.set_submodule(name, nn.GELU(approximate="tanh"))
    if next(model.parameters(), None) is None:  # transformers finds a model's device by its first parameter.
        model.register_parameter("anchor", nn.Parameter(torch.empty(0), requires_grad=False))
    model.tie_weights = lambda *_, **__: None  # Weights are tied already, and transformers can't tie packed ones.
    model.generation_config = assets.generation_config() or model.generation_config
    return model.eval()


def _compute_buffers(model: Any, label: str) -> None:
    """Fills the buffers that aren't stored, such as RoPE's. The model's initializers skip what is still meta."""
    buffers = dict(model.named_buffers(remove_duplicate=False))
    needed = sum(buffer.nbytes for buffer in buffers.values())
    require_memory(needed, f"The position tables of {label}", "Check the sizes in its config.json.")
    for name, buffer in buffers.items():
        owner, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(owner), leaf, torch.zeros_like(buffer, device="cpu"))
    model.initialize_weights()


def require_fit(checkpoint: Checkpoint, structure: Structure) -> None:
    """Raises unless the checkpoint has exactly the model's tensors, in their shapes. transformers would ignore an extra
    tensor, and leave a missing one random."""
    wanted = {name: structure.shapes[name] for name in structure.stored_name.values()}
    found = {name: spec.shape for name, spec in checkpoint.used_floats.items()}
    for name, layer in checkpoint.layers.items():
        site = structure.sites.get(name)
        shape = (layer.k, layer.n) if site and site.transposed else (layer.n, layer.k)
        if site is None or site.expert is None:
            found[f"{name}.weight" if site else f"{name}.weight_packed"] = shape
        elif site.expert == 0:  # A stack's length is the number of its experts that have the first one's shape.
            experts = [checkpoint.layers.get(other.name) for other in structure.sites_of(site.weight)]
            found[site.weight] = (sum(x is not None and (x.n, x.k) == (layer.n, layer.k) for x in experts), *shape)
    problems = [f"{name} matches nothing in the model" for name in found if name not in wanted]
    problems += [f"{name} is missing" for name in structure.parameters if name not in found]
    problems += [
        f"{name} is {list(shape)}, not {list(wanted[name])}"
        for name, shape in found.items()
        if wanted.get(name, shape) != shape
    ]
    if problems:
        raise DamagedFileError(
            f"{checkpoint.path} is damaged, and doesn't fit its own config: {problems[0]}. Quantize the model again."
        )


def use_threads(count: int) -> None:
    torch.set_num_threads(count)
    # MKL initializes its vector functions at their first call. If two threads make that call at once, one of them may
    # get slightly different values, and a model's first RoPE table then differs from its second.
    torch.ones(1).cos()
