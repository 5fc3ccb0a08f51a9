from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

import woqtool
from woqtool.cli import options
from woqtool.cli.output import print_json, print_table, say, say_command

if TYPE_CHECKING:
    from woqtool.gate.reports.tables import Table

STYLES = {"passed": "green", "failed": "bold red", "error": "bold red", "undecided": "bold yellow", "skipped": "yellow"}
STYLES["reference"] = "dim"


def run(
    recipe: Annotated[str, typer.Argument(metavar="RECIPE", help="A recipe's YAML file.")],
    out: Annotated[str, typer.Option(metavar="DIR", help="Where the reports go.")] = "woq-report",
    check: Annotated[bool, typer.Option("--check", help="Only validate the recipe, and list what is missing.")] = False,
    update_lock: Annotated[
        bool, typer.Option("--update-lock", help="Accept this run's scores, and lock them.")
    ] = False,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Spread the work over this Ray cluster: HOST:PORT, or auto.")
    ] = None,
    allow_code: options.AllowCode = False,
    json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Quantize and score a recipe's variants, and fail if accuracy regressed."""
    if check:
        _check(Path(recipe).expanduser(), update_lock, allow_code, ray, json)
        return
    report = woqtool.run_recipe(recipe, out=out, update_lock=update_lock, allow_code=allow_code, ray=ray)
    if json:
        print_json(report.to_dict())
    else:
        _print_report(report)
        say(f"Reports: {Path(out) / 'report.html'}, .md, .xml and .json")
        if report.lock_written:
            say(f"Wrote {Path(recipe).with_suffix('.lock')}. Commit it.")
    raise typer.Exit(report.exit_code)


def _check(path: Path, update_lock: bool, allow_code: bool, ray: str | None, json: bool) -> None:
    from woqtool.gate.runner import Run

    planned = Run(path, update_lock, allow_code)
    with planned.on_cluster(ray):
        missing = planned.missing()
    names = [variant.name for variant in planned.recipe.variants]
    if json:
        print_json({"valid": True, "variants": [{"name": name} for name in names], "missing": missing})
        return
    say(f"{path} is valid. Its variants: {'; '.join(names)}")
    for problem in missing:
        say(f"Missing: {problem}", "yellow")
    if not missing:
        say("Nothing is missing.", "green")


def show(table: "Table") -> None:
    def styled(heading: str, cell: str) -> Text | str:
        return Text(cell, STYLES.get(cell, "")) if heading == "Result" else cell

    print_table(table.headings, (list(map(styled, table.headings, row)) for row in table.rows), table.text_columns)


def _print_report(report: "woqtool.RunReport") -> None:
    from woqtool.gate.reports import step_summary, tables

    assert report.summary is not None
    say(f"{report.summary.decision}.", STYLES[report.tone])
    for reason in report.summary.why:
        say(reason)
    if report.summary.next:
        say_command(report.summary.next)
    say()
    shows_text = step_summary.log_may_show_text()
    for variant in report.variants:
        say(f"{variant.name}: {variant.verdict}", STYLES[variant.verdict])
        for part in tables.details(variant, report.baseline["name"], examples=shows_text and not variant.passed):
            if isinstance(part, str):
                say(part)
            else:
                show(part)
        say()
    show(tables.overview(report))
    say()
    for line in tables.tested(report):
        say(line)
    say(report.verdict, STYLES[report.tone])
