"""A run that needs text: its checks, its text, its widths and its method, going on from any earlier attempt."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from woqtool.base.cache import UNFINISHED, Cache
from woqtool.base.errors import MachineError, first_line
from woqtool.base.files import Watch, remove, require_disk, size_of
from woqtool.base.progress import notice, notice_once, status
from woqtool.base.text import human_bytes
from woqtool.calibration import text
from woqtool.calibration.job import Job
from woqtool.calibration.network import Network
from woqtool.calibration.products import Products, solver_device
from woqtool.calibration.sensitivity import SWEPT_TOKENS
from woqtool.calibration.text import calibration_file
from woqtool.calibration.workspace import Workspace
from woqtool.engines.torch.threads import use_threads
from woqtool.methods.mixed_bits.allocation import Forms
from woqtool.methods.mixed_bits.costs import measure_costs
from woqtool.methods.table import METHODS
from woqtool.pipeline.effort import Effort
from woqtool.pipeline.memory_estimate import MemoryEstimate
from woqtool.pipeline.scale_range import require_no_underflow
from woqtool.pipeline.self_text import sample_text, widest_copy
from woqtool.pipeline.settings import SELF, QuantizeSettings
from woqtool.pipeline.sizing import Plan, fitted, forms_of
from woqtool.pipeline.write import rehearse, require_room, write_file
from woqtool.quant.block_types import AnyLayer, is_quantized
from woqtool.quant.blocks import AnyWeight
from woqtool.quant.floats import to_float32
from woqtool.runtime.hardware import available_memory, require_memory
from woqtool.runtime.options import Runtime
from woqtool.sources.source import SourceModel
from woqtool.storage.checkpoint.plan import CheckpointPlan
from woqtool.storage.checkpoint.solved import solved_record
from woqtool.storage.safetensors import TensorSpec, row_runs
from woqtool.tokenization.interface import require_known

ACTIVATION_MEMORY_SHARE = 0.5  # of what the work itself leaves
QUICK_WINDOW = 256


def write_calibrated(
    source: SourceModel,
    plan: Plan,
    settings: QuantizeSettings,
    output: Path,
    runtime: Runtime,
    force: bool,
    required: Effort | None = None,
) -> Plan:
    """Returns the plan as it was carried out. Without a `required` effort, the free memory decides it."""
    device, cache = solver_device(settings.solver_device), Cache()
    use_threads(runtime.threads)
    module, is_quick = METHODS[settings.method].module, METHODS[settings.method].is_quick
    length = _window_length(source, settings)
    if settings.is_sized and module is None:  # only the sweep reads the text
        settings = replace(settings, samples=min(settings.samples, SWEPT_TOKENS // length + 2))
    text_file = Watch([calibration_file(settings.calibration)] if settings.has_text_file else [])
    windows = _read_windows(source, settings, length)
    length, written = windows.shape[1], _windows_to_write(source, settings, len(windows))
    estimate = MemoryEstimate(source, plan.file_bytes, len(windows) + written, length)
    require_room(source, plan, output)
    effort = required or affordable_effort(source, settings)
    spare, on_device = _require_memory(estimate, effort.by_block, settings.solver_device, source.label)
    # Which of the unfinished work is an earlier attempt's, only the fingerprint will tell.
    _require_disk(estimate, spare, cache, already=cache.unfinished_bytes())

    fingerprint = rehearse(source, plan, runtime)
    chooses_forms = settings.is_sized or settings.target_bits is not None
    if not chooses_forms:
        require_no_underflow(source, plan, runtime)
    key = ["calibration", fingerprint, plan.settings, _record(windows), required, runtime.isa, runtime.threads]
    with cache.entry(key, UNFINISHED) as folder:
        _require_disk(estimate, spare, cache, already=size_of(folder))
        effort = _first_attempts_effort(Workspace(folder, 0), effort)
        written = written if effort.copy_bits else 0
        if written:
            own = sample_text(source, fingerprint, settings, (written, length), runtime, cache, effort.copy_bits)
            windows = np.concatenate([windows, own])
        record = _record(windows)
        record |= {"self_samples": written} if 0 < written < len(windows) else {}
        with torch.no_grad(), _interruptions_explained(settings):
            network = Network(source, Products(runtime, device), length)
            if len(network.blocks.prefixes) == 1:
                estimate = MemoryEstimate(source, plan.file_bytes, len(windows), length, apart=False)
                spare, on_device = _require_memory(estimate, True, settings.solver_device, source.label)
                _require_disk(estimate, spare, cache, already=size_of(folder))
            workspace = Workspace(folder / record["calibration_digest"], spare, on_device)
            record |= {"tune_by": "block" if effort.by_block else "model"} if METHODS[settings.method].learns else {}
            ids = torch.from_numpy(windows)
            job = Job(
                network,
                _quantized(plan),
                ids,
                workspace,
                settings.sym_range,
                settings.seed,
                effort.by_block,
                settings.solves_ends,
                is_quick,
            )
            if chooses_forms:
                plan = fitted(plan, settings, _costs(job, forms_of(plan.layers, settings), module is not None))
                require_no_underflow(source, plan, runtime)
                job = replace(job, layers=_quantized(plan))
            solution = importlib.import_module(module).solve(job) if module else {}
        final = [layer if layer.name in solution else replace(layer, method="rtn") for layer in plan.layers]
        plan = replace(plan, layers=final, settings={**plan.settings, **record})
        if isinstance(plan, CheckpointPlan):  # a GGUF's checksums tell the same
            plan = replace(plan, solved={name: _solved(source, name, read()) for name, read in solution.items()})
        text_file.require_unchanged()
        write_file(source, plan, output, runtime, force, solution)
        remove(folder)
    cache.trim()
    return plan


def affordable_effort(source: SourceModel, settings: QuantizeSettings) -> Effort:
    """Returns the most that the free memory allows. Raises MachineError if that is less than the user asked for."""
    fullest = Effort.fullest(settings)
    by_block = fullest.by_block or not _fits_whole_steps(source, settings)
    return Effort(by_block, _copy_bits(source, settings, fullest.copy_bits) if fullest.copy_bits else None)


def _quantized(plan: Plan) -> dict[str, AnyLayer]:
    return {layer.name: layer for layer in plan.layers if is_quantized(layer)}


def _solved(source: SourceModel, name: str, weight: AnyWeight) -> dict[str, Any]:
    original = source.matrix(source.structure.sites[name])
    runs = row_runs(TensorSpec(original.dtype, original.shape))
    return solved_record((weight.rows(rows).dequantize(), to_float32(original[rows])) for rows in runs)


def _record(windows: NDArray[np.int64]) -> dict[str, Any]:
    return {"calibration_tokens": int(windows.size), "calibration_digest": xxhash.xxh3_64_hexdigest(windows.tobytes())}


@contextmanager
def _interruptions_explained(settings: QuantizeSettings) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise MachineError(
            f"The {settings.solver_device} device ran out of memory ({first_line(error)}). "
            "Lower --seq-len, or use --tune-by block or --solver-device cpu."
        ) from error
    except KeyboardInterrupt:
        status("Stopped. The same command goes on from the last finished block.")
        raise


def _free_memory(device: str) -> int:
    return available_memory() if device == "cpu" else getattr(torch, device).mem_get_info(device)[0]


def _require_memory(estimate: MemoryEstimate, by_block: bool, device: str, label: str) -> tuple[int, int]:
    """Returns how much of the host's memory is left for activations, and how much of a GPU's."""
    purpose, work = f"Solving a block of {label}", estimate.block if by_block else estimate.whole_model
    on_host, left_on_device = work, 0
    if device != "cpu":
        needed, free = estimate.block + estimate.on_device, _free_memory(device)
        if needed > free:
            raise MachineError(
                f"{purpose} needs {human_bytes(needed)} on {device}, which has {human_bytes(free)} free. "
                "Lower --seq-len, or use --solver-device cpu."
            )
        on_host, left_on_device = estimate.search, free - max(work, needed)
    require_memory(min(on_host, estimate.block), purpose, "Close other programs, or use --method rtn.")
    return _for_activations(available_memory() - on_host), _for_activations(left_on_device)


def _for_activations(left: int) -> int:
    return max(0, int(ACTIVATION_MEMORY_SHARE * left))


def _require_disk(estimate: MemoryEstimate, spare_memory: int, cache: Cache, already: int) -> None:
    way_out = "move the cache with WOQ_CACHE_DIR, or lower --samples"
    require_disk(cache.folder, estimate.disk(spare_memory) - already, "Calibration", way_out)


def _first_attempts_effort(workspace: Workspace, affordable: Effort) -> Effort:
    """A later attempt may find more memory or less, and must write the same bytes as the first one would have."""
    if not workspace.has("effort"):
        workspace.save_value("effort", asdict(affordable))
    earlier = Effort(**workspace.load_value("effort"))
    if affordable.by_block and not earlier.by_block:
        raise MachineError(
            "An earlier attempt began to tune the whole model, and there is no longer the memory for that. "
            "Free some to go on, or start again with --tune-by block."
        )
    if earlier != affordable:
        notice("An earlier attempt had another amount of free memory, and this one goes on as that one began.")
    return earlier


def _window_length(source: SourceModel, settings: QuantizeSettings) -> int:
    limit = source.assets.max_context
    if METHODS[settings.method].is_quick:
        return min(QUICK_WINDOW, limit or QUICK_WINDOW)
    if limit is None or settings.seq_len <= limit:
        return settings.seq_len
    notice_once(f"{source.label} takes at most {limit} tokens, so that is the length of a calibration window.")
    return limit


def _read_windows(source: SourceModel, settings: QuantizeSettings, length: int) -> NDArray[np.int64]:
    if METHODS[settings.method].is_quick:
        windows = text.bundled_windows(source.assets.tokenizer, length)
    elif settings.calibration == SELF:
        return np.empty((0, length), np.int64)
    else:
        documents = text.open_documents(settings.calibration)
        windows = text.cut_windows(documents, source.assets.tokenizer, settings.samples, length, settings.calibration)
    require_known(int(windows.max()), source.structure.model.get_input_embeddings().weight.shape[0], source.label)
    return windows


def _windows_to_write(source: SourceModel, settings: QuantizeSettings, given: int) -> int:
    if not given:
        return settings.samples
    if settings.self_samples is not None or not METHODS[settings.method].learns:
        return settings.self_samples or 0
    return given // 2


def _copy_bits(source: SourceModel, settings: QuantizeSettings, widest: int) -> int | None:
    """Text that the user didn't ask for is left out if no copy of the model fits in memory."""
    try:
        bits = widest_copy(source, settings)
    except MachineError:
        if settings.calibration == SELF or settings.self_samples:
            raise
        notice("There is too little memory for the model to write text of its own, so it learns from yours alone.")
        return None
    if bits != widest:
        notice(f"A copy of the model at {widest} bits doesn't fit in memory, so one at {bits} bits writes the text.")
    return bits


def _fits_whole_steps(source: SourceModel, settings: QuantizeSettings) -> bool:
    # Neither the file's size nor the number of windows has a part in a step's memory.
    needed = MemoryEstimate(source, 0, 1, _window_length(source, settings)).whole_model
    name = settings.solver_device
    if needed <= (room := _free_memory(name)):
        return True
    shortage = f"A whole-model step needs {human_bytes(needed)}, and {name} has {human_bytes(room)} free"
    if settings.tune_by == "model":
        raise MachineError(f"{shortage}. Use --tune-by block.")
    notice(f"{shortage}, so the model is tuned by block.")
    return False


def _costs(job: Job, forms: Forms, calibrated: bool) -> dict[str, list[float]]:
    if not job.workspace.has("costs"):
        job.workspace.save_value("costs", measure_costs(job, forms, calibrated))
    return job.workspace.load_value("costs")
