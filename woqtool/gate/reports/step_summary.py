"""What a CI service shows of a run: the summary of a GitHub Actions step, and the job's log. Both may be public."""

import os
from dataclasses import replace
from pathlib import Path

from woqtool.base.progress import notice
from woqtool.base.text import markdown_text, without_locations
from woqtool.gate.report import RunReport, VariantReport
from woqtool.gate.reports import markdown, tables
from woqtool.gate.summary import caveats

SUMMARY = "GITHUB_STEP_SUMMARY"


def is_text_asked_for() -> bool:
    return os.environ.get("WOQ_PUBLISH_TEXT", "").strip().lower() in ("1", "true", "yes")


def log_may_show_text() -> bool:
    """Whether passages and answers may be printed. On GitHub and GitLab, what is printed becomes the job's log."""
    return is_text_asked_for() or not (os.environ.get(SUMMARY) or os.environ.get("GITLAB_CI"))


def append(report: RunReport) -> None:
    if summary := os.environ.get(SUMMARY):
        try:
            with Path(summary).open("a", encoding="utf-8") as file:
                file.write(markdown.render(report) if is_text_asked_for() else scores_only(report))
        except OSError as error:
            notice(f"The report can't be added to {SUMMARY}: {error.strerror}.")


def scores_only(report: RunReport) -> str:
    """Built from the parts that are known to be safe, so that a new part of the report stays out of it. An error's
    message is not among them, since it may quote the data."""
    assert report.summary is not None
    lines = [f"## {markdown.ICONS[report.tone]} {report.summary.decision}: {markdown_text(report.recipe)}"]
    lines += _blocks([report.verdict, *caveats(report), tables.overview(report), *tables.tested(report)])
    for variant in report.variants:
        lines.append(f"### {markdown.ICONS[variant.verdict]} {markdown_text(without_locations(variant.name))}")
        lines += _blocks(_details(variant))
    lines += _blocks(["This summary has scores only. report.md has the rest, which WOQ_PUBLISH_TEXT=1 shows here."])
    return "\n\n".join(lines) + "\n"


def _details(variant: VariantReport) -> list[tables.Table | str]:
    if variant.status in ("error", "skipped"):
        state = ["It could not run. The job's log says why."]
    else:
        state = [variant.why_unaudited] if variant.why_unaudited else []
    faults: list[tuple[str, ...]] = [(x["layer"], x["stage"]) for x in variant.findings[: tables.MOST_FINDINGS]]
    parts: list[tables.Table | str] = [*state, tables.checks(variant), *tables.score_notes(variant)]
    parts.append(tables.Table(("Fault in", "Stage"), faults, 2))
    return [part for part in parts if isinstance(part, str) or part.rows]


def _blocks(parts: list[tables.Table | str]) -> list[str]:
    """A variant without a name is named by its settings, which may hold a path or a URL."""
    return markdown.blocks(
        without_locations(part)
        if isinstance(part, str)
        else replace(part, rows=[tuple(map(without_locations, row)) for row in part.rows])
        for part in parts
    )
