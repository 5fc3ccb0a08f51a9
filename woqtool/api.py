"""The public functions. Their keywords are the command line's options, with underscores."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from woqtool.calls import public
from woqtool.checkpoint.reader import DEFAULT_PATH, Checkpoint
from woqtool.engine.runtime import RuntimeOptions
from woqtool.evaluation.evaluate import Evaluation, evaluate_model
from woqtool.evaluation.settings import EvalSettings, assign_data
from woqtool.gate.report import RunReport
from woqtool.generation import Generation, Generator
from woqtool.pipeline.export import ExportResult, export_checkpoint
from woqtool.pipeline.importing import import_model
from woqtool.pipeline.quantize import QuantizeResult, quantize_model
from woqtool.pipeline.settings import QuantizeSettings

__all__ = [
    "Evaluation",
    "ExportResult",
    "Generation",
    "Generator",
    "QuantizeResult",
    "RunReport",
    "evaluate",
    "export",
    "import_checkpoint",
    "load",
    "quantize",
    "run_recipe",
]


@public
def quantize(
    model: str | Path,
    output: str | Path = DEFAULT_PATH,
    *,
    bits: int = 4,
    scheme: str | None = None,
    group_size: int | str | None = None,
    scale_dtype: str | None = None,
    sym_range: str | None = None,
    head_bits: int | str | None = "auto",
    skip: str | Sequence[str] = (),
    method: str = "rtn",
    calibration: str | Path = "self",
    samples: int = 128,
    seq_len: int = 512,
    seed: int = 0,
    target_bits: float | None = None,
    solver_device: str = "cpu",
    tune_by: str = "auto",
    for_: str | None = None,
    revision: str | None = None,
    adapter: str | Path | None = None,
    force: bool = False,
    dry_run: bool = False,
    isa: str | None = None,
    threads: int | None = None,
) -> QuantizeResult:
    """Quantizes a Hub model or a folder, and writes one checkpoint file.

    Options that are left at None take the command line's defaults, or those of `for_`. A `head_bits` of None is "none".
    """
    given = {
        "bits": bits,
        "scheme": scheme,
        "group_size": group_size,
        "scale_dtype": scale_dtype,
        "sym_range": sym_range,
        "head_bits": "none" if head_bits is None else None if head_bits == "auto" else head_bits,
        "skip": _several(skip),
        "method": method,
        "calibration": str(calibration.expanduser().absolute()) if isinstance(calibration, Path) else calibration,
        "samples": samples,
        "seq_len": seq_len,
        "seed": seed,
        "target_bits": target_bits,
        "solver_device": solver_device,
        "tune_by": tune_by,
        "for": for_,
    }
    settings = QuantizeSettings.of(given)
    options = RuntimeOptions(isa=isa, threads=threads)
    return quantize_model(
        model, output, settings, options, revision=revision, adapter=adapter, force=force, dry_run=dry_run
    )


@public
def export(
    path: str | Path,
    output: str | Path,
    *,
    format: str,
    dtype: str = "fp32",
    report: str | Path | None = None,
    force: bool = False,
) -> ExportResult:
    """Writes a checkpoint as compressed-tensors, gguf, gptq, awq or dense."""
    return export_checkpoint(path, output, format, dtype, report, force)


@public
def import_checkpoint(
    source: str | Path,
    output: str | Path = DEFAULT_PATH,
    *,
    revision: str | None = None,
    gptq_format: str | None = None,
    force: bool = False,
) -> QuantizeResult:
    """Turns a compressed-tensors, GPTQ or AWQ model into a checkpoint with the same values."""
    return import_model(source, output, revision, gptq_format, force)


@public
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


@public
def evaluate(
    model: str | Path = DEFAULT_PATH,
    tasks: str | Sequence[str] = (),
    *,
    data: str | Path | Mapping[str, str | Path] | None = None,
    limit: int | None = None,
    batch_size: int | None = None,
    baseline: str | Path | None = None,
    source: str | Path | None = None,
    adapter: str | Path | None = None,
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
    return evaluate_model(model, settings, options, baseline=baseline, source=source, adapter=adapter)


@public
def run_recipe(
    path: str | Path,
    *,
    out: str | Path | None = None,
    update_lock: bool = False,
    allow_code: bool = False,
    ray: str | None = None,
) -> RunReport:
    """Runs a recipe, and writes its reports to the folder `out` if one is given. A failed gate is no exception:
    look at the result's `passed`. `ray` is a cluster's address."""
    from woqtool.gate.reports import folder
    from woqtool.gate.runner import Run

    if out is not None:
        folder.prepare(Path(out).expanduser())
    run = Run(Path(path).expanduser(), update_lock, allow_code)
    with run.on_cluster(ray):
        report = run.execute()
    if out is not None:
        folder.write(report, Path(out).expanduser())
    return report


def _several(values: str | Sequence[str]) -> tuple[str, ...]:
    return (values,) if isinstance(values, str) else tuple(dict.fromkeys(values))
