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
    """Name the layers whose stored weights or kernels are wrong, and rank the rest by their loss."""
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
        faulty = len({finding["layer"] for finding in findings})
        verdict = f"Faults in {counted(faulty, 'layer')}" if faulty else f"No fault in {len(checkpoint.layers)} layers"
        say(f"{verdict} ({describe_runtime(result['runtime'])}).", "bold red" if faulty else "green")
    raise typer.Exit(1 if findings else 0)
