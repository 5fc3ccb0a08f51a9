"""Writes every form of a report."""

import os
from pathlib import Path

from woqtool.errors import InputError
from woqtool.files import existing_ancestor, write_text
from woqtool.gate.report import RunReport
from woqtool.gate.reports import html, junit, markdown, step_summary
from woqtool.text import to_json

FORMS = {
    "report.json": lambda report: to_json(report.to_dict()) + "\n",
    "report.xml": junit.render,
    "report.md": markdown.render,
    "report.html": html.render,
}


def prepare(folder: Path) -> None:
    """An earlier run's report must not be taken for this one's, should this one stop early."""
    nearest = existing_ancestor(folder)
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"Can't write reports to {folder}: {nearest} is not a writable folder. Choose another --out.")
    for name in FORMS:
        (folder / name).unlink(missing_ok=True)


def write(report: RunReport, folder: Path) -> None:
    for name, render in FORMS.items():
        write_text(folder / name, render(report))
    step_summary.append(report)
