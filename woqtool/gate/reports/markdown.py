"""The whole report as Markdown, for a pull request."""

from collections.abc import Callable

from woqtool.base.text import markdown_table, markdown_text
from woqtool.gate.report import RunReport, VariantReport
from woqtool.gate.reports import tables

ICONS = {"passed": "✅", "failed": "❌", "error": "❌", "undecided": "❓", "skipped": "⏭️", "reference": "📎"}

Details = Callable[[VariantReport], list[tables.Table | str]]


def render(report: RunReport) -> str:
    assert report.summary is not None
    summary = report.summary
    opening = [*summary.why, *([f"Next: {summary.next}"] if summary.next else []), report.verdict]
    return lay_out(report, opening, lambda variant: tables.details(variant, report.baseline["name"]))


def lay_out(report: RunReport, opening: list[str], details: Details, redact: Callable[[str], str] = str) -> str:
    """Returns the decision, the `opening` paragraphs, the overview and each variant's `details`, all redacted."""

    def block(part: tables.Table | str) -> str:
        if isinstance(part, str):
            return markdown_text(redact(part))
        return markdown_table(part.headings, [list(map(redact, row)) for row in part.rows], part.text_columns)

    assert report.summary is not None
    blocks = [f"## {ICONS[report.tone]} {report.summary.decision}: {markdown_text(report.recipe)}"]
    blocks += [*map(block, opening), block(tables.overview(report)), *map(block, tables.tested(report))]
    for variant in report.variants:
        blocks += [f"### {ICONS[variant.verdict]} {block(variant.name)}", *map(block, details(variant))]
    return "\n\n".join(blocks) + "\n"
