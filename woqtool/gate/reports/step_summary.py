"""The summary of a GitHub Actions step."""

import os
from pathlib import Path

from woqtool.gate.report import RunReport
from woqtool.gate.reports import markdown
from woqtool.progress import notice


def append(report: RunReport) -> None:
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with Path(summary).open("a", encoding="utf-8") as file:
                file.write(markdown.render(report))
        except OSError as error:
            notice(f"The report can't be added to GITHUB_STEP_SUMMARY: {error.strerror}.")
