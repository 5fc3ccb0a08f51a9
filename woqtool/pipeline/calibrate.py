"""A run that needs text: its checks, its text, its choice of grids and its method. It resumes an earlier attempt.

One run can make several files that differ only in size. Each has the same bytes as if it were made alone.
"""

import importlib
from collections.abc import Callable, Iterator, Sequence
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
from woqtool.methods.mixed_bits.costs import in_context, measure_costs
from woqtool.methods.table import METHODS, Solution
from woqtool.pipeline.effort import Effort
from woqtool.pipeline.memory_estimate import MemoryEstimate
from woqtool.pipeline.scale_range import require_no_underflow, require_sound_source
from woqtool.pipeline.self_text import sample_text, widest_copy
from woqtool.pipeline.settings import SELF, QuantizeSettings
from woqtool.pipeline.sizing import choices_of, expected_bytes, fitted
from woqtool.pipeline.write import PlannedFile, require_room, write_files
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
    source: SourceModel, files: Sequence[PlannedFile], runtime: Runtime, force: bool, required: Effort | None = None
) -> list[Plan]:
    """Calibrates the files that need it, writes all, and returns their final plans. Unless `required`, free memory
    decides the effort."""
    calibrated = [file for file in files if file.settings.needs_text]
    settings = calibrated[0].settings
    text_file = Watch([text.calibration_file(settings.calibration)] if settings.has_text_file else [])
    require_room(source, sum(expected_bytes(file.plan, file.settings) for file in files), files[0].output)
    run = _Run(source, calibrated, runtime)
    effort = run.check(required, [file.plan for file in files])
    recorded = sorted(repr(file.plan.settings) for file in calibrated)
    key = ["calibration", source.fingerprint(), recorded, _text_facts(run.windows), required]
    with run.cache.entry([*key, runtime.isa, runtime.threads], UNFINISHED) as folder:
        run.require_disk(already=size_of(folder))
        effort = _first_attempts_effort(Workspace(folder, 0), effort)
        run.add_text(effort)
        with torch.no_grad(), _interruptions_explained(settings):
            solved = iter(run.solve(run.open_job(folder, effort)))
        files = [next(solved) if file.settings.needs_text else file for file in files]
        text_file.require_unchanged()
        write_files(source, files, runtime, force)
        remove(folder)
    run.cache.trim()
    return [file.plan for file in files]


class _Run:
    """The steps of a calibrated run, in order, and the state that they share."""

    def __init__(self, source: SourceModel, files: Sequence[PlannedFile], runtime: Runtime) -> None:
        settings = files[0].settings  # The others differ only in the options that choose grids.
        self._device, self._method = solver_device(settings.solver_device), METHODS[settings.method]
        use_threads(runtime.threads)
        length = _window_length(source, settings)
        if settings.is_sized and self._method.module is None:  # Only the sweep reads the text.
            settings = replace(settings, samples=min(settings.samples, SWEPT_TOKENS // length + 2))
        self._source, self._files, self._settings, self._runtime = source, files, settings, runtime
        self._sizes = [expected_bytes(file.plan, file.settings) for file in files]
        self.cache = Cache()
        self.windows = _read_windows(source, settings, length)
        self._own_windows = _windows_to_write(source, settings, len(self.windows))
        self._broad = _broad_windows(source, settings, self.windows)
        self.facts: dict[str, Any] = {}  # what a file's settings will record of this run

    def check(self, required: Effort | None, plans: Sequence[Plan]) -> Effort:
        """Checks the memory, the disk and the source's weights before the long work. Returns the effort to use."""
        source, (count, length) = self._source, self.windows.shape
        added = self._own_windows + len(self._broad)
        effort = required or affordable_effort(source, self._settings)
        self._budget(MemoryEstimate(source, self._sizes, count + added, length), effort.by_block)
        self.require_disk(already=self.cache.unfinished_bytes())  # An earlier attempt's files may be among these.
        require_sound_source(source, plans, self._runtime)
        for file in self._files:
            if not file.settings.chooses_grids:
                require_no_underflow(source, file.plan, self._runtime)
        return effort

    def require_disk(self, already: int) -> None:
        way_out = "move the cache with WOQ_CACHE_DIR, or lower --samples"
        require_disk(self.cache.folder, self._estimate.disk(self._on_host) - already, "Calibration", way_out)

    def add_text(self, effort: Effort) -> None:
        source, (given, length) = self._source, self.windows.shape
        if self._own_windows and effort.copy_bits:
            shape = (self._own_windows, length)
            own = sample_text(source, self._settings, shape, self._runtime, self.cache, effort.copy_bits)
            self.windows = np.concatenate([self.windows, own])
        added = len(self.windows) - given
        self.facts = _text_facts(self.windows) | ({"self_samples": added} if added and given else {})
        if len(self._broad):
            self.windows = np.concatenate([self.windows, self._broad])
            self.facts["calibration_bundled_tokens"] = int(self._broad.size)

    def open_job(self, folder: Path, effort: Effort) -> Job:
        """Returns the job for what the files share. Any layer may get a grid that needs solving, so it has them all."""
        settings, (count, length) = self._settings, self.windows.shape
        network = Network(self._source, Products(self._runtime, self._device), length)
        if len(network.blocks.prefixes) == 1:  # The blocks can't be run one at a time.
            self._budget(MemoryEstimate(self._source, self._sizes, count, length, apart=False), by_block=True)
            self.require_disk(already=size_of(folder))
        if self._method.learns:
            self.facts["tune_by"] = "block" if effort.by_block else "model"
        layers = {name: layer for file in self._files for name, layer in file.plan.layers.items()}
        shared = Workspace(folder / self.facts["calibration_digest"], self._on_host, self._on_device)
        options = (settings.seed, effort.by_block, settings.solves_ends, self._method.is_quick, len(self._broad))
        return Job(network, layers, torch.from_numpy(self.windows), shared, shared, *options)

    def solve(self, common: Job) -> list[PlannedFile]:
        """Returns the files with their final plans and their solved weights."""
        jobs, plans = [], []
        for file in self._files:
            job = replace(common, workspace=common.shared.part(repr(file.plan.settings)))
            plans.append(self._choose_grids(job, file) if file.settings.chooses_grids else file.plan)
            jobs.append(replace(job, layers=_rounded_layers(plans[-1])))
        module, to_solve = self._method.module, [job for job in jobs if job.layers]
        solutions = iter(importlib.import_module(module).solve(to_solve) if module and to_solve else ())
        solved = []
        for file, plan, job in zip(self._files, plans, jobs, strict=True):
            solution: Solution = next(solutions, {}) if job.layers else {}
            records = {name: partial(_solved_record, self._source, name, read) for name, read in solution.items()}
            solved.append(replace(file, plan=plan.calibrated(self.facts, records), solved=solution))
        return solved

    def _choose_grids(self, job: Job, file: PlannedFile) -> Plan:
        plan, settings, is_solved = file.plan, file.settings, self._method.module is not None
        choices, entry = choices_of(plan, settings), f"costs {settings.head_bits}"
        if not job.shared.has(entry):
            job.shared.save_value(entry, measure_costs(job, choices, is_solved))
        costs = job.shared.load_value(entry)
        if not is_solved:  # Plain rounding's costs are measured again on a trial of that size.
            if not job.workspace.has(entry):
                trial = _rounded_layers(fitted(plan, settings, {}) if settings.is_sized else plan)
                job.workspace.save_value(entry, in_context(replace(job, layers=trial), choices, costs))
            costs = job.workspace.load_value(entry)
        plan = fitted(plan, settings, costs)
        require_no_underflow(self._source, plan, self._runtime)
        return plan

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
        windows = text.quick_windows(source.assets.tokenizer, length)
    elif settings.calibration == SELF:
        return np.empty((0, length), np.int64)
    else:
        documents = text.open_documents(settings.calibration)
        windows = text.cut_windows(documents, source.assets.tokenizer, settings.samples, length, settings.calibration)
    require_known(int(windows.max()), source.structure.model.get_input_embeddings().weight.shape[0], source.label)
    return windows


def _broad_windows(source: SourceModel, settings: QuantizeSettings, given: NDArray[np.int64]) -> NDArray[np.int64]:
    """Returns the bundled text that gptq adds to the user's, unless --self-samples says what to add."""
    if settings.method != "gptq" or settings.self_samples is not None or not len(given):
        return given[:0]
    windows = text.broad_windows(source.assets.tokenizer, given.shape[1], len(given))
    return windows[windows.max(axis=1) < source.structure.model.get_input_embeddings().weight.shape[0]]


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
    needed = MemoryEstimate(source, [], 1, _window_length(source, settings)).whole_model
    name = settings.solver_device
    if needed <= (room := _free_memory(name)):
        return True
    shortage = f"A whole-model step needs {human_bytes(needed)}, and {name} has {human_bytes(room)} free"
    if settings.tune_by == "model":
        raise MachineError(f"{shortage}. Use --tune-by block.")
    notice(f"{shortage}, so the model is tuned by block.")
    return False
