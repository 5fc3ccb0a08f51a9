from dataclasses import asdict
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
    path: options.QuantizedPath = DEFAULT_PATH,
    source: options.Source = None,
    adapter: options.Adapter = None,
    json: options.Json = False,
    debug: options.Debug = False,
    **given: Any,
) -> None:
    """Name the layers, kernels and embedded files that are wrong, and rank the other layers by their loss."""
    chosen = RuntimeOptions(**given)
    chosen.resolve()

    from woqtool.evaluation.targets.opening import open_stored
    from woqtool.gate.reports import tables

    target = open_stored(path)
    target.require_engine(chosen)
    result = asdict(target.diagnose(target.source(source, adapter).model, target.engines.choose(chosen, path)))
    findings, gap = result["findings"], result["gap"]
    if json:
        print_json({"passed": not findings and not gap} | result)
    else:
        for table in (tables.findings(findings), tables.ranking(result["ranking"], 10)):
            if table.rows:
                show(table)
                say()
        say(f"{_verdict(result)} ({describe_runtime(result['runtime'])}).", "bold red" if findings or gap else "green")
        if gap:
            say(f"That is not the whole audit: {gap}", "bold yellow")
    raise typer.Exit(1 if findings or gap else 0)


def _verdict(result: dict[str, Any]) -> str:
    if not (findings := result["findings"]):
        return "No fault so far" if result["gap"] else f"No fault in {len(result['ranking'])} layers, or in its files"
    if all(finding["stage"] == "runtime" for finding in findings):
        return "The file is sound, and its runtime is at fault"
    layers = {finding["layer"] for finding in findings if finding["stage"] in ("weights", "kernel", "runtime")}
    files = {finding["layer"] for finding in findings} - layers
    return "Faults in " + " and ".join(
        counted(len(names), noun) for noun, names in (("layer", layers), ("file", files)) if names
    )
