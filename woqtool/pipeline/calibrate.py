"""A run that needs text: its checks, its text, its choice of grids and its method. It resumes an earlier attempt."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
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
from woqtool.calibration.job import SWEPT_TOKENS, Job
from woqtool.calibration.network import Network
from woqtool.calibration.products import Products, solver_device
from woqtool.calibration.workspace import Workspace
from woqtool.engines.torch.loading import use_threads
from woqtool.methods.mixed_bits.costs import measure_costs
from woqtool.methods.table import METHODS, Solution
from woqtool.pipeline.effort import Effort
from woqtool.pipeline.memory_estimate import MemoryEstimate
from woqtool.pipeline.scale_range import require_no_underflow, require_sound_source
from woqtool.pipeline.self_text import sample_text, widest_copy
from woqtool.pipeline.settings import SELF, QuantizeSettings
from woqtool.pipeline.sizing import choices_of, expected_bytes, fitted
from woqtool.pipeline.write import require_room, write_file
from woqtool.quant.floats import to_float32
from woqtool.quant.grid import Weight
from woqtool.quant.layer import Layer
from woqtool.runtime.hardware import available_memory, require_memory
from woqtool.runtime.options import Runtime
from woqtool.sources.source import SourceModel
from woqtool.storage.checkpoint.format import solved_record
from woqtool.storage.plan import Plan
from woqtool.storage.safetensors import matrix_runs
from woqtool.tokenization.interface import require_known

ACTIVATION_MEMORY_SHARE = 0.5  # Activations may take this share of the memory that the work itself leaves.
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
    """Calibrates and writes a file, and returns its final plan. Unless `required`, free memory decides the effort."""
    text_file = Watch([text.calibration_file(settings.calibration)] if settings.has_text_file else [])
    run = _Run(source, plan, settings, runtime)
    effort = run.check(output, required)
    key = ["calibration", source.fingerprint(), plan.settings, _text_facts(run.windows), required]
    with run.cache.entry([*key, runtime.isa, runtime.threads], UNFINISHED) as folder:
        run.require_disk(already=size_of(folder))
        effort = _first_attempts_effort(Workspace(folder, 0), effort)
        run.add_own_text(effort)
        with torch.no_grad(), _interruptions_explained(settings):
            job = run.open_job(folder, effort)
            plan, solution = run.solve(job)
        records = {name: partial(_solved_record, source, name, read) for name, read in solution.items()}
        text_file.require_unchanged()
        write_file(source, plan := plan.calibrated(run.facts, records), output, runtime, force, solution)
        remove(folder)
    run.cache.trim()
    return plan


class _Run:
    """The steps of a calibrated run, in order, and the state that they share."""

    def __init__(self, source: SourceModel, plan: Plan, settings: QuantizeSettings, runtime: Runtime) -> None:
        self._device, self._method = solver_device(settings.solver_device), METHODS[settings.method]
        use_threads(runtime.threads)
        length = _window_length(source, settings)
        if settings.is_sized and self._method.module is None:  # Only the sweep reads the text.
            settings = replace(settings, samples=min(settings.samples, SWEPT_TOKENS // length + 2))
        self._source, self._plan, self._settings, self._runtime = source, plan, settings, runtime
        self._chooses_grids = settings.is_sized or settings.target_bits is not None
        self._file_bytes = expected_bytes(plan, settings)
        self.cache = Cache()
        self.windows = _read_windows(source, settings, length)
        self._own_windows = _windows_to_write(source, settings, len(self.windows))
        self.facts: dict[str, Any] = {}  # what the file's settings will record of this run

    def check(self, output: Path, required: Effort | None) -> Effort:
        """Checks the memory, the disk and the source's weights before the long work. Returns the effort to use."""
        source, (count, length) = self._source, self.windows.shape
        require_room(source, self._file_bytes, output)
        effort = required or affordable_effort(source, self._settings)
        self._budget(MemoryEstimate(source, self._file_bytes, count + self._own_windows, length), effort.by_block)
        self.require_disk(already=self.cache.unfinished_bytes())  # An earlier attempt's files may be among these.
        require_sound_source(source, self._plan, self._runtime)
        if not self._chooses_grids:
            require_no_underflow(source, self._plan, self._runtime)
        return effort

    def require_disk(self, already: int) -> None:
        way_out = "move the cache with WOQ_CACHE_DIR, or lower --samples"
        require_disk(self.cache.folder, self._estimate.disk(self._on_host) - already, "Calibration", way_out)

    def add_own_text(self, effort: Effort) -> None:
        source, (given, length) = self._source, self.windows.shape
        if self._own_windows and effort.copy_bits:
            shape = (self._own_windows, length)
            own = sample_text(source, self._settings, shape, self._runtime, self.cache, effort.copy_bits)
            self.windows = np.concatenate([self.windows, own])
        added = len(self.windows) - given
        self.facts = _text_facts(self.windows) | ({"self_samples": added} if added and given else {})

    def open_job(self, folder: Path, effort: Effort) -> Job:
        settings, (count, length) = self._settings, self.windows.shape
        network = Network(self._source, Products(self._runtime, self._device), length)
        if len(network.blocks.prefixes) == 1:  # The blocks can't be run one at a time.
            self._budget(MemoryEstimate(self._source, self._file_bytes, count, length, apart=False), by_block=True)
            self.require_disk(already=size_of(folder))
        if self._method.learns:
            self.facts["tune_by"] = "block" if effort.by_block else "model"
        layers, windows = _rounded_layers(self._plan), torch.from_numpy(self.windows)
        workspace = Workspace(folder / self.facts["calibration_digest"], self._on_host, self._on_device)
        is_quick = self._method.is_quick
        return Job(network, layers, windows, workspace, settings.seed, effort.by_block, settings.solves_ends, is_quick)

    def solve(self, job: Job) -> tuple[Plan, Solution]:
        plan, settings, module = self._plan, self._settings, self._method.module
        if self._chooses_grids:
            if module:  # Any layer may get a grid that needs solving, so the sweep saves every layer's Hessian.
                job = replace(job, layers=plan.layers)
            elif settings.is_sized:  # Plain rounding's costs are measured on a trial of that size.
                job = replace(job, layers=_rounded_layers(fitted(plan, settings, {})))
            if not job.workspace.has("costs"):
                job.workspace.save_value("costs", measure_costs(job, choices_of(plan, settings), module is not None))
            plan = fitted(plan, settings, job.workspace.load_value("costs"))
            require_no_underflow(self._source, plan, self._runtime)
            job = replace(job, layers=_rounded_layers(plan))
        return plan, importlib.import_module(module).solve(job) if module else {}

    def _budget(self, estimate: MemoryEstimate, by_block: bool) -> None:
        self._estimate = estimate
        device, label = self._settings.solver_device, self._source.label
        self._on_host, self._on_device = _require_memory(estimate, by_block, device, label)


def affordable_effort(source: SourceModel, settings: QuantizeSettings) -> Effort:
    """Returns the most effort that the free memory allows. Raises MachineError if the user asked for more."""
    fullest = Effort.fullest(settings)
    by_block = fullest.by_block or not _fits_whole_steps(source, settings)
    return Effort(by_block, _copy_bits(source, settings, fullest.copy_bits) if fullest.copy_bits else None)


def _rounded_layers(plan: Plan) -> dict[str, Layer]:
    return {name: layer for name, layer in plan.layers.items() if layer.grid.level_count}


def _solved_record(source: SourceModel, name: str, read: Callable[[], Weight]) -> dict[str, Any]:
    weight = read()
    original = source.matrix(source.structure.sites[name])
    runs = matrix_runs(*original.shape)
    return solved_record((weight.rows(rows).dequantize(), to_float32(original[rows])) for rows in runs)


def _text_facts(windows: NDArray[np.int64]) -> dict[str, Any]:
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
        on_host, left_on_device = estimate.search, max(0, free - max(work, needed))
    require_memory(min(on_host, estimate.block), purpose, "Close other programs, or use --method rtn.")
    left_on_host = max(0, available_memory() - on_host)
    return int(ACTIVATION_MEMORY_SHARE * left_on_host), int(ACTIVATION_MEMORY_SHARE * left_on_device)


def _first_attempts_effort(workspace: Workspace, affordable: Effort) -> Effort:
    """Returns the first attempt's effort, so that a later one writes the same bytes whatever memory is free then."""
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
    """Returns the width of the copy that writes text, or None if none fits and the user didn't ask for that text."""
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
    # A step's memory depends on neither the file's size nor the number of windows.
    needed = MemoryEstimate(source, 0, 1, _window_length(source, settings)).whole_model
    name = settings.solver_device
    if needed <= (room := _free_memory(name)):
        return True
    shortage = f"A whole-model step needs {human_bytes(needed)}, and {name} has {human_bytes(room)} free"
    if settings.tune_by == "model":
        raise MachineError(f"{shortage}. Use --tune-by block.")
    notice(f"{shortage}, so the model is tuned by block.")
    return False
