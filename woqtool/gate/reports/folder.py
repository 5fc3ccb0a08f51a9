"""Writes a run's report to a folder, in every format."""

import json
from contextlib import suppress
from pathlib import Path

from woqtool.base.files import free_name
from woqtool.base.owned import OwnedFiles
from woqtool.base.progress import notice
from woqtool.base.text import to_json
from woqtool.gate.report import RunReport
from woqtool.gate.reports import html, junit, markdown, step_summary

FORMATS = {
    "report.json": lambda report: to_json(report.to_dict()) + "\n",
    "report.xml": junit.render,
    "report.md": markdown.render,
    "report.html": html.render,
}
SAME_MOMENT_SECONDS = 2  # the resolution of modification times on the coarsest file systems


def prepare(folder: Path) -> None:
    """Clears an earlier run's report, which could be mistaken for this run's if this run stops early."""
    output = _reports(folder)
    unrecorded = [] if output.record.exists() else _written_together(folder)
    output.require_free(name for name in FORMATS if name not in unrecorded)
    if unrecorded:
        (aside := free_name(folder / "earlier-report")).mkdir()
        for name in unrecorded:
            (folder / name).rename(aside / name)
        notice(f"woq can't tell whether the earlier report in {folder} was edited, so it is now in {aside}.")
    output.clear()


def write(report: RunReport, folder: Path) -> None:
    step_summary.append(report)
    with _reports(folder).writing() as staged:
        for name, render in FORMATS.items():
            (staged / name).write_bytes(render(report).encode())


def _reports(folder: Path) -> OwnedFiles:
    return OwnedFiles(folder, "report", "choose another --out")


def _written_together(folder: Path) -> list[str]:
    """Returns the names of report.json and of the other formats that were written at the same time. This finds a report
    of `woq run` that has lost its ownership record, as when a CI artifact leaves out hidden files."""
    with suppress(OSError, ValueError, TypeError, RecursionError):
        if {"recipe", "build", "variants", "exit_code"} <= set(json.loads((folder / "report.json").read_bytes())):
            times = {name: (folder / name).lstat().st_mtime for name in FORMATS if (folder / name).is_file()}
            return [name for name, time in times.items() if abs(time - times["report.json"]) <= SAME_MOMENT_SECONDS]
    return []
