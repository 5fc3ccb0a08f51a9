from dataclasses import asdict
from typing import Annotated

import typer

from woqtool.checkpoint.reader import DEFAULT_PATH, Checkpoint
from woqtool.cli import options
from woqtool.cli.output import print_json, say
from woqtool.cli.run import show
from woqtool.engine.runtime import RuntimeOptions
from woqtool.text import describe_runtime


def diagnose(
    path: Annotated[str, typer.Argument(metavar="[CKPT]", help="A checkpoint.")] = DEFAULT_PATH,
    source: options.Source = None,
    adapter: options.Adapter = None,
    compute: options.Compute = "auto",
    isa: options.Isa = None,
    threads: options.Threads = None,
    engine: options.Engine = "auto",
    device: options.Device = "cpu",
    context: options.Context = None,
    json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Name the layers whose stored weights or kernels are wrong, and rank the rest by their loss."""
    chosen = RuntimeOptions(compute, isa, threads, engine, device, context)
    chosen.resolve()
    checkpoint = Checkpoint(path)

    from woqtool.evaluation.diagnosis.diagnose import diagnose as run_diagnosis
    from woqtool.gate.reports import tables
    from woqtool.models.source import open_source_of

    result = asdict(run_diagnosis(checkpoint, open_source_of(checkpoint, source, adapter), chosen))
    findings = result["findings"]
    if json:
        print_json({"passed": not findings} | result)
    else:
        for table in (tables.findings(findings), tables.ranking(result["ranking"], 10)):
            if table.rows:
                show(table)
                say()
        faulty = len({finding["layer"] for finding in findings})
        verdict = (
            f"Faults in {faulty} layer{'s' * (faulty != 1)}"
            if faulty
            else f"No fault in {len(checkpoint.layers)} layers"
        )
        say(f"{verdict} ({describe_runtime(result['runtime'])}).", "bold red" if faulty else "green")
    raise typer.Exit(1 if findings else 0)
