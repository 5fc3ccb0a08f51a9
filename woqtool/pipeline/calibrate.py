"""A run that needs text: its checks, its text, its widths and its method, going on from any earlier attempt."""

import importlib
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from woqtool.cache import UNFINISHED, Cache
from woqtool.checkpoint.writer import Manifest
from woqtool.engine.hardware import available_memory, require_memory
from woqtool.engine.interface import require_known
from woqtool.engine.runtime import Runtime
from woqtool.errors import MachineError, first_line
from woqtool.files import remove, require_disk
from woqtool.methods import allocation, text
from woqtool.methods.job import Job
from woqtool.methods.network import Network
from woqtool.methods.products import Products, solver_device
from woqtool.methods.table import METHODS
from woqtool.methods.workspace import Workspace
from woqtool.models.source import SourceModel
from woqtool.pipeline.needs import Needs
from woqtool.pipeline.run import rehearse, require_room, write_checkpoint
from woqtool.pipeline.self_text import sample_text
from woqtool.pipeline.settings import SELF, QuantizeSettings
from woqtool.progress import notice, status
from woqtool.text import human_bytes

ACTIVATION_MEMORY_SHARE = 0.5  # of what the work itself leaves


def write_calibrated(
    source: SourceModel, plan: Manifest, settings: QuantizeSettings, output: Path, runtime: Runtime
) -> Manifest:
    """Returns the plan as it was carried out."""
    device, cache = solver_device(settings.solver_device), Cache()
    torch.set_num_threads(runtime.threads)
    length = _window_length(source, settings)
    windows = None if settings.calibration == SELF else _read_windows(source, settings, length)
    needs = Needs(source, plan, *((settings.samples, length) if windows is None else windows.shape))
    require_room(source, plan, output)
    by_block = _tunes_by_block(settings, needs, device)
    spare = _require_resources(needs, by_block, device, source.label, cache)

    fingerprint = rehearse(source, plan, runtime)
    if windows is None:
        windows = sample_text(source, fingerprint, settings, length, runtime, cache)
    record = {
        "calibration_tokens": int(windows.size),
        "calibration_digest": xxhash.xxh3_64_hexdigest(windows.tobytes()),
    }
    key = ["calibration", fingerprint, {**plan.settings, **record}]
    with cache.entry(key, UNFINISHED) as folder, torch.no_grad():
        workspace = Workspace(folder, spare)
        by_block = _keep_course(workspace, by_block)
        record |= {"tune_by": "block" if by_block else "model"} if METHODS[settings.method].learns else {}
        try:
            network = Network(source, Products(runtime, device), windows.shape[1])
            if len(network.blocks.prefixes) == 1:
                _require_resources(
                    Needs(source, plan, len(windows), windows.shape[1], apart=False), True, device, source.label, cache
                )
            layers = {layer.name: layer for layer in plan.layers}
            job = Job(
                network, layers, torch.from_numpy(windows), workspace, settings.sym_range, settings.seed, by_block
            )
            job = job if settings.target_bits is None else _with_widths(job, settings.target_bits, settings.method)
            module = METHODS[settings.method].module
            solution = importlib.import_module(module).solve(job) if module else {}
        except torch.OutOfMemoryError as error:
            raise MachineError(
                f"The {settings.solver_device} device ran out of memory ({first_line(error)}). "
                "Lower --seq-len, or use --tune-by block or --solver-device cpu."
            ) from error
        except KeyboardInterrupt:
            status("Stopped. The same command goes on from the last finished block.")
            raise
        final = [layer if layer.name in solution else replace(layer, method="rtn") for layer in job.layers.values()]
        plan = replace(plan, layers=final, settings={**plan.settings, **record})
        write_checkpoint(source, plan, output, runtime, solution)
        remove(folder)
    cache.trim()
    return plan


def _require_resources(needs: Needs, by_block: bool, device: torch.device, label: str, cache: Cache) -> int:
    """Returns how much memory is left for activations."""
    if device.type == "cpu":
        require_memory(needs.block, f"Solving a block of {label}", "Close other programs, or use --method rtn.")
    spare = int(ACTIVATION_MEMORY_SHARE * (available_memory() - (needs.block if by_block else needs.whole_model)))
    disk = needs.disk(max(spare, 0)) - cache.unfinished_bytes()  # an earlier attempt's files may be most of it
    require_disk(cache.folder, disk, "Calibration", "move the cache with WOQ_CACHE_DIR, or lower --samples")
    return spare


def _keep_course(workspace: Workspace, by_block: bool) -> bool:
    """A later attempt may find more memory or less, and must write the same bytes."""
    if not workspace.has("tuning"):
        workspace.save("tuning", [np.array(by_block)])
    earlier = bool(next(workspace.load("tuning")))
    if by_block and not earlier:
        raise MachineError(
            "An earlier attempt began to tune the whole model, and there is no longer the memory for that. "
            "Free some to go on, or start again with --tune-by block."
        )
    if earlier and not by_block:
        notice("An earlier attempt began to tune by block, and this one goes on so.")
    return earlier


def _window_length(source: SourceModel, settings: QuantizeSettings) -> int:
    limit = source.assets.max_context
    if limit is None or settings.seq_len <= limit:
        return settings.seq_len
    notice(f"{source.label} takes at most {limit} tokens, so that is the length of a calibration window.")
    return limit


def _read_windows(source: SourceModel, settings: QuantizeSettings, length: int) -> NDArray[np.int64]:
    documents: Iterable[text.Document] = text.open_documents(settings.calibration)
    windows = text.cut_windows(documents, source.assets.tokenizer, settings.samples, length, settings.calibration)
    require_known(int(windows.max()), source.structure.model.get_input_embeddings().weight.shape[0], source.label)
    return windows


def _tunes_by_block(settings: QuantizeSettings, needs: Needs, device: torch.device) -> bool:
    if not METHODS[settings.method].learns or settings.tune_by == "block":
        return True
    name = settings.solver_device
    room = available_memory() if name == "cpu" else getattr(torch, name).mem_get_info(device)[0]
    if needs.whole_model <= room:
        return False
    shortage = f"A whole-model step needs {human_bytes(needs.whole_model)}, and {name} has {human_bytes(room)} free"
    if settings.tune_by == "model":
        raise MachineError(f"{shortage}. Use --tune-by block.")
    notice(f"{shortage}, so the model is tuned by block.")
    return True


def _with_widths(job: Job, target_bits: float, method: str) -> Job:
    if not job.workspace.has("costs"):
        costs = allocation.measure_costs(job, calibrated=METHODS[method].module is not None)
        job.workspace.save("costs", [np.array(list(costs), np.str_), np.array(list(costs.values()))])
    names, values = (array.tolist() for array in job.workspace.load("costs"))
    layers = allocation.allocate(list(job.layers.values()), dict(zip(names, values, strict=True)), target_bits)
    return replace(job, layers={layer.name: layer for layer in layers})
