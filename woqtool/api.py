"""The public functions. Their keywords are the command line's options, with underscores."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from woqtool.checkpoint.reader import DEFAULT_PATH, Checkpoint
from woqtool.engine.runtime import RuntimeOptions
from woqtool.evaluation.evaluate import Evaluation, evaluate_model
from woqtool.evaluation.settings import EvalSettings, assign_data
from woqtool.gate.report import RunReport
from woqtool.generation import Generation, Generator
from woqtool.pipeline.quantize import QuantizeResult, quantize_model
from woqtool.pipeline.settings import QuantizeSettings

__all__ = [
    "Evaluation",
    "Generation",
    "Generator",
    "QuantizeResult",
    "RunReport",
    "evaluate",
    "load",
    "quantize",
    "run_recipe",
]


def quantize(
    model: str | Path,
    output: str | Path = DEFAULT_PATH,
    *,
    bits: int = 4,
    scheme: str = "asym",
    group_size: int | str = "auto",
    scale_dtype: str = "bf16",
    sym_range: str = "full",
    head_bits: int | str | None = 8,
    skip: str | Sequence[str] = (),
    method: str = "rtn",
    calibration: str | Path = "self",
    samples: int = 128,
    seq_len: int = 512,
    seed: int = 0,
    target_bits: float | None = None,
    solver_device: str = "cpu",
    tune_by: str = "auto",
    revision: str | None = None,
    force: bool = False,
    dry_run: bool = False,
    isa: str | None = None,
    threads: int | None = None,
) -> QuantizeResult:
    """Quantizes a Hub model or a folder, and writes one checkpoint file."""
    head = "none" if head_bits is None else head_bits
    text = str(calibration.expanduser().absolute()) if isinstance(calibration, Path) else calibration
    settings = QuantizeSettings(
        *(bits, scheme, group_size, scale_dtype, sym_range, head, _several(skip), method),
        *(text, samples, seq_len, seed, target_bits, solver_device, tune_by),
    )
    options = RuntimeOptions(isa=isa, threads=threads)
    return quantize_model(model, output, settings, options, revision=revision, force=force, dry_run=dry_run)


def load(
    path: str | Path = DEFAULT_PATH,
    *,
    compute: str = "auto",
    isa: str | None = None,
    threads: int | None = None,
) -> Any:
    """A transformers model whose linears run on woq's kernels, for inference on the CPU.

    `threads` is for those kernels; torch keeps its own setting. The tokenizer is `model.tokenizer`, if the
    checkpoint has one.
    """
    runtime = RuntimeOptions(compute=compute, isa=isa, threads=threads).resolve()
    checkpoint = Checkpoint(path)

    from woqtool.models.assets import Assets
    from woqtool.models.loading import load_checkpoint

    assets = Assets(checkpoint.files(), str(path))
    model = load_checkpoint(checkpoint, assets, runtime)
    model.tokenizer = assets.tokenizer if assets.has_tokenizer else None
    return model


def evaluate(
    model: str | Path = DEFAULT_PATH,
    tasks: str | Sequence[str] = (),
    *,
    data: str | Path | Mapping[str, str | Path] | None = None,
    limit: int | None = None,
    batch_size: int | None = None,
    baseline: str | Path | None = None,
    source: str | Path | None = None,
    chat: bool = False,
    num_fewshot: int | None = None,
    include_path: str | Path | None = None,
    allow_code: bool = False,
    compute: str = "auto",
    isa: str | None = None,
    threads: int | None = None,
    engine: str = "auto",
    device: str = "cpu",
    context: int | None = None,
) -> Evaluation:
    """Scores a checkpoint or a float model. `data` is a file for the one task, or a file for each by name."""
    names = _several(tasks)
    if isinstance(data, Mapping):
        files = {task: Path(file).expanduser() for task, file in data.items()}
    else:
        files = assign_data([] if data is None else [str(data)], names)
    folder = None if include_path is None else Path(include_path)
    settings = EvalSettings(names, files, limit, batch_size, chat, num_fewshot, folder, allow_code)
    options = RuntimeOptions(compute, isa, threads, engine, device, context)
    return evaluate_model(model, settings, options, baseline=baseline, source=source)


def run_recipe(
    path: str | Path, *, out: str | Path | None = None, update_lock: bool = False, allow_code: bool = False
) -> RunReport:
    """Runs a recipe, and writes its reports to the folder `out` if one is given. A failed gate is no exception:
    look at the result's `passed`."""
    from woqtool.gate.reports import folder
    from woqtool.gate.runner import Run

    if out is not None:
        folder.prepare(Path(out).expanduser())
    report = Run(Path(path).expanduser(), update_lock, allow_code).execute()
    if out is not None:
        folder.write(report, Path(out).expanduser())
    return report


def _several(values: str | Sequence[str]) -> tuple[str, ...]:
    return (values,) if isinstance(values, str) else tuple(dict.fromkeys(values))
