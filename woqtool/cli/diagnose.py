from dataclasses import asdict
from typing import Any

import typer

from woqtool.base.text import counted, describe_runtime
from woqtool.cli import options
from woqtool.cli.output import print_json, say
from woqtool.cli.run import show
from woqtool.runtime.options import RuntimeOptions
from woqtool.storage.checkpoint.reader import DEFAULT_PATH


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

    from woqtool.gate.reports import tables
    from woqtool.targets.opening import open_stored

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
        for notice in result["notices"]:
            say(notice, "yellow")
        say(_verdict(result, target.setting_noun), "bold red" if findings or gap else "green")
        if gap:
            say(f"That is not the whole audit: {gap}", "bold yellow")
    raise typer.Exit(1 if findings or gap else 0)


def _verdict(result: dict[str, Any], setting_noun: str) -> str:
    """Returns the closing sentence. It names the runtime, unless all the faults are in the file itself."""
    findings, runtime = result["findings"], f" ({describe_runtime(result['runtime'])})"
    if not findings and result["gap"]:
        return f"No fault so far{runtime}."
    if not findings:
        return f"No fault in {len(result['ranking'])} layers, or in its {setting_noun}s{runtime}."
    stages = {finding["stage"] for finding in findings}
    if stages == {"runtime"}:
        return f"The file is sound, and its runtime is at fault{runtime}."
    layers = {finding["layer"] for finding in findings if finding["stage"] in ("weights", "kernel", "runtime")}
    settings = {finding["layer"] for finding in findings} - layers
    places = [counted(len(names), noun) for noun, names in (("layer", layers), (setting_noun, settings)) if names]
    return f"Faults in {' and '.join(places)}{runtime if stages & {'kernel', 'runtime'} else ''}."
