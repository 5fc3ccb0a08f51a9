"""For a pull request, or a CI job's summary."""

from woqtool.gate.report import RunReport
from woqtool.gate.reports import tables
from woqtool.text import markdown_table, markdown_text

ICONS = {"passed": "✅", "failed": "❌", "error": "❌", "undecided": "❓", "skipped": "⏭️"}


def _table(table: tables.Table) -> str:
    return markdown_table(table.headings, table.rows, table.text_columns)


def render(report: RunReport) -> str:
    assert report.summary is not None
    summary = report.summary
    blocks = [
        f"## {ICONS[report.outcome]} {summary.decision}: {markdown_text(report.recipe)}",
        *map(markdown_text, summary.why),
        *([f"Next: {markdown_text(summary.next)}"] if summary.next else []),
        markdown_text(report.verdict),
        _table(tables.overview(report)),
    ]
    for variant in report.variants:
        blocks.append(f"### {ICONS[variant.verdict]} {markdown_text(variant.name)}")
        parts = tables.details(variant, report.baseline["name"])
        blocks += [markdown_text(part) if isinstance(part, str) else _table(part) for part in parts]
    return "\n\n".join(blocks) + "\n"
