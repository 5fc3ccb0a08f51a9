from dataclasses import asdict
from pathlib import Path
from typing import Any

import typer

from woqtool.checkpoint.reader import DEFAULT_PATH
from woqtool.cli import options
from woqtool.cli.output import print_json, say
from woqtool.cli.run import show
from woqtool.runtime.options import RuntimeOptions
from woqtool.text import counted, describe_runtime


@options.with_flags(options.RUNTIME)
def diagnose(
    path: options.CheckpointPath = DEFAULT_PATH,
    source: options.Source = None,
    adapter: options.Adapter = None,
    json: options.Json = False,
    debug: options.Debug = False,
    **given: Any,
) -> None:
    """Name the layers, kernels and embedded files that are wrong, and rank the other layers by their loss."""
    chosen = RuntimeOptions(**given)
    chosen.resolve()

    from woqtool.evaluation.targets import CheckpointTarget

    target = CheckpointTarget(Path(path))
    checkpoint = target.checkpoint

    from woqtool.evaluation.diagnosis.diagnose import diagnose as run_diagnosis
    from woqtool.gate.reports import tables

    result = asdict(run_diagnosis(checkpoint, target.source(source, adapter).model, chosen))
    findings = result["findings"]
    if json:
        print_json({"passed": not findings} | result)
    else:
        for table in (tables.findings(findings), tables.ranking(result["ranking"], 10)):
            if table.rows:
                show(table)
                say()
        layers = {finding["layer"] for finding in findings if finding["stage"] in ("weights", "kernel")}
        files = {finding["layer"] for finding in findings} - layers
        faulty = " and ".join(
            counted(len(names), noun) for noun, names in (("layer", layers), ("file", files)) if names
        )
        verdict = f"Faults in {faulty}" if faulty else f"No fault in {len(checkpoint.layers)} layers, or in its files"
        say(f"{verdict} ({describe_runtime(result['runtime'])}).", "bold red" if faulty else "green")
    raise typer.Exit(1 if findings else 0)
