"""The public functions. Their keywords are the command line's options, with underscores."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from woqtool.base.calls import public
from woqtool.base.errors import InputError
from woqtool.base.option import as_tuple, select, take, with_keywords
from woqtool.evaluation.settings import EvalSettings, assign_data
from woqtool.gate.report import RunReport
from woqtool.pipeline.evaluate import Evaluation, evaluate_model
from woqtool.pipeline.export import ExportResult, export_checkpoint
from woqtool.pipeline.quantize import QuantizeResult, import_model, quantize_model
from woqtool.pipeline.settings import QuantizeSettings
from woqtool.runtime.options import RuntimeOptions
from woqtool.storage.checkpoint.reader import DEFAULT_PATH, Checkpoint


@public
@with_keywords(select(QuantizeSettings), select(RuntimeOptions, "isa", "threads"))
def quantize(
    model: str | Path,
    output: str | Path = DEFAULT_PATH,
    *,
    head_bits: int | str = "auto",
    revision: str | None = None,
    adapter: str | Path | None = None,
    force: bool = False,
    dry_run: bool = False,
    **options: Any,
) -> QuantizeResult:
    """Quantizes a Hub model or a folder, and writes one file, or with a list for `gguf_type` a folder of GGUFs.

    Options that are left at None take the command line's defaults, or those of `for_`.
    """
    if head_bits is None:
        raise InputError('head_bits=None is ambiguous. Pass head_bits="none" for a float head, or leave it out.')
    runtime = RuntimeOptions(**take(options, RuntimeOptions))
    if head_bits != "auto":
        options["head_bits"] = head_bits
    return quantize_model(
        model, output, options, runtime, revision=revision, adapter=adapter, force=force, dry_run=dry_run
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
@with_keywords(select(RuntimeOptions, "compute", "isa", "threads"))
def load(path: str | Path = DEFAULT_PATH, **options: Any) -> Any:
    """Returns a transformers model whose linear layers run on woq's kernels, for inference on the CPU.

    `threads` is for those kernels; torch keeps its own setting. The tokenizer is `model.tokenizer`, if the
    checkpoint has one.
    """
    runtime = RuntimeOptions(**options).resolve()
    checkpoint = Checkpoint(path)

    from woqtool.engines.torch.loading import load_checkpoint
    from woqtool.sources.assets import Assets

    assets = Assets(checkpoint.files(), str(path))
    model = load_checkpoint(checkpoint, assets, runtime)
    model.tokenizer = assets.tokenizer if assets.has_tokenizer else None
    return model


@public
@with_keywords(select(EvalSettings), select(RuntimeOptions))
def evaluate(
    model: str | Path = DEFAULT_PATH,
    tasks: str | Sequence[str] = (),
    *,
    data: str | Path | Mapping[str, str | Path] | None = None,
    baseline: str | Path | None = None,
    source: str | Path | None = None,
    adapter: str | Path | None = None,
    include_path: str | Path | None = None,
    log_samples: str | Path | None = None,
    served_name: str | None = None,
    allow_code: bool = False,
    **options: Any,
) -> Evaluation:
    """Scores a checkpoint, a GGUF, a model's folder or Hub id, or a server's URL.

    `data` is a file if there is one task, or else a mapping from task names to files.
    """
    names = as_tuple(tasks)
    if isinstance(data, Mapping):
        files = {task: Path(file).expanduser() for task, file in data.items()}
    else:
        files = assign_data([] if data is None else [str(data)], names)
    folder = None if include_path is None else Path(include_path)
    settings = EvalSettings(names, files, include_path=folder, allow_code=allow_code, **take(options, EvalSettings))
    log = None if log_samples is None else Path(log_samples).expanduser()
    runtime = RuntimeOptions(**options)
    return evaluate_model(
        model, settings, runtime, baseline=baseline, source=source, adapter=adapter, served_name=served_name, log=log
    )


@public
def run_recipe(
    path: str | Path,
    *,
    out: str | Path | None = None,
    update_lock: bool = False,
    allow_code: bool = False,
    ray: str | None = None,
) -> RunReport:
    """Runs a recipe, and writes its reports to the folder `out` if one is given.

    A failed gate raises no exception: check the result's `passed`. `ray` is the address of a Ray cluster.
    """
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
