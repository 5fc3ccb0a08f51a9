"""What a CI service shows of a run: the summary of a GitHub Actions step, and the job's log. Both may be public."""

import os
from pathlib import Path

from woqtool.base.progress import notice
from woqtool.base.text import without_locations
from woqtool.gate.report import RunReport, VariantReport
from woqtool.gate.reports import markdown, tables
from woqtool.gate.summary import caveats

SUMMARY = "GITHUB_STEP_SUMMARY"


def _may_publish_text() -> bool:
    return os.environ.get("WOQ_PUBLISH_TEXT", "").strip().lower() in ("1", "true", "yes")


def log_may_show_text() -> bool:
    """Whether passages and answers may be printed. On GitHub and GitLab, what is printed becomes the job's log."""
    return _may_publish_text() or not (os.environ.get(SUMMARY) or os.environ.get("GITLAB_CI"))


def append(report: RunReport) -> None:
    if summary := os.environ.get(SUMMARY):
        try:
            with Path(summary).open("a", encoding="utf-8") as file:
                file.write(markdown.render(report) if _may_publish_text() else scores_only(report))
        except OSError as error:
            notice(f"The report can't be added to {SUMMARY}: {error.strerror}.")


def scores_only(report: RunReport) -> str:
    """Returns a summary built only from parts that are known to be safe to publish, so that a new part of the report
    stays out of it. Error messages may quote the data, and a variant's name may contain a path or a URL."""
    text = markdown.lay_out(report, [report.verdict, *caveats(report)], _details, redact=without_locations)
    return f"{text}\nThis summary has scores only. report.md has the rest, which WOQ_PUBLISH_TEXT=1 shows here.\n"


def _details(variant: VariantReport) -> list[tables.Table | str]:
    if variant.status in ("error", "skipped"):
        state = ["It could not run. The job's log says why."]
    else:
        state = [variant.why_unaudited] if variant.why_unaudited else []
    rows = [(finding["layer"], finding["stage"]) for finding in variant.findings[: tables.MOST_FINDINGS]]
    faults = tables.Table(("Fault in", "Stage"), rows, 2)
    return tables.without_empty([*state, tables.checks(variant), *tables.score_notes(variant), faults])
