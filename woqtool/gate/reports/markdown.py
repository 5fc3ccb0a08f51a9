"""The whole report as Markdown, for a pull request."""

from collections.abc import Iterable

from woqtool.base.text import markdown_table, markdown_text
from woqtool.gate.report import RunReport
from woqtool.gate.reports import tables

ICONS = {"passed": "✅", "failed": "❌", "error": "❌", "undecided": "❓", "skipped": "⏭️"}


def blocks(parts: Iterable[tables.Table | str]) -> list[str]:
    """Returns each text as a Markdown paragraph, and each Table as a Markdown table."""
    return [
        markdown_text(part) if isinstance(part, str) else markdown_table(part.headings, part.rows, part.text_columns)
        for part in parts
    ]


def render(report: RunReport) -> str:
    assert report.summary is not None
    summary = report.summary
    lines = [f"## {ICONS[report.tone]} {summary.decision}: {markdown_text(report.recipe)}"]
    lines += blocks([*summary.why, *([f"Next: {summary.next}"] if summary.next else []), report.verdict])
    lines += blocks([tables.overview(report), *tables.tested(report)])
    for variant in report.variants:
        lines.append(f"### {ICONS[variant.verdict]} {markdown_text(variant.name)}")
        lines += blocks(tables.details(variant, report.baseline["name"]))
    return "\n\n".join(lines) + "\n"
