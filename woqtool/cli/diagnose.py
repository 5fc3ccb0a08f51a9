from dataclasses import asdict
from typing import Annotated, Any

import typer

from woqtool.base.errors import InputError, MachineError
from woqtool.base.text import counted, describe_runtime
from woqtool.cli import options
from woqtool.cli.output import print_json, say
from woqtool.cli.run import show
from woqtool.engines.remote.client import is_url
from woqtool.runtime.options import RuntimeOptions
from woqtool.storage.checkpoint.reader import DEFAULT_PATH


@options.with_flags(options.RUNTIME)
def diagnose(
    path: Annotated[
        str,
        typer.Argument(
            metavar="[CKPT]", help="A checkpoint, a GGUF, a quantized model's folder or id, or a server's URL."
        ),
    ] = DEFAULT_PATH,
    file: Annotated[
        str | None,
        typer.Option("--file", metavar="FILE", help="The GGUF or checkpoint that the server is said to run."),
    ] = None,
    served_name: options.ServedName = None,
    source: options.Source = None,
    adapter: options.Adapter = None,
    json: options.Json = False,
    debug: options.Debug = False,
    **given: Any,
) -> None:
    """Name the layers, kernels and embedded files that are wrong, or check that a server is faithful to its file."""
    chosen = RuntimeOptions(**given)
    chosen.resolve()

    from woqtool.pipeline.diagnose import diagnose_file, diagnose_server
    from woqtool.targets.opening import open_stored

    if is_url(path):
        result = asdict(diagnose_server(path, file, served_name, chosen, source, adapter))
        verdict = _server_verdict(result, str(file))
    elif file or served_name:
        raise InputError(f"--file and --served-name are for a server's URL, and {path} is none. Leave them out.")
    else:
        target = open_stored(path)
        result = asdict(diagnose_file(target, chosen, source, adapter))
        verdict = _verdict(result, target.setting_noun)
    findings, gap = result["findings"], result["gap"]
    if json:
        print_json({"passed": not findings and not gap} | result)
    else:
        _print(result, verdict)
    is_unfinished = (result["deployment"] or {}).get("unfinished") and not findings
    raise typer.Exit(MachineError.exit_code if is_unfinished else 1 if findings or gap else 0)


def _print(result: dict[str, Any], verdict: str) -> None:
    from woqtool.audit.deployment.description import describe_deployment
    from woqtool.gate.reports import tables

    for table in (tables.findings(result["findings"]), tables.ranking(result["ranking"], 10)):
        if table.rows:
            show(table)
            say()
    for notice in result["notices"]:
        say(notice, "yellow")
    for line in describe_deployment(result["deployment"]) if result["deployment"] else ():
        say(line)
    say(verdict, "bold red" if result["findings"] or result["gap"] else "green")
    if result["gap"]:
        say(f"That is not the whole audit: {result['gap']}", "bold yellow")


def _server_verdict(result: dict[str, Any], file: str) -> str:
    runtime = describe_runtime(result["runtime"])
    if result["findings"]:
        return f"The server is not faithful to {file} ({runtime})."
    if result["gap"]:
        return f"No fault so far ({runtime})."
    return f"The server is faithful to {file} ({runtime}). To check the file itself, give it to `woq diagnose`."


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
