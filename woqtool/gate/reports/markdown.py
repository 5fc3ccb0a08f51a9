"""For a pull request, or a CI job's summary."""

from woqtool.gate.report import RunReport
from woqtool.gate.reports import tables
from woqtool.text import markdown_table, markdown_text

ICONS = {"passed": "✅", "failed": "❌", "error": "❌", "skipped": "⏭️"}


def _table(table: tables.Table) -> str:
    return markdown_table(table.headings, table.rows, table.text_columns)


def render(report: RunReport) -> str:
    icon = ICONS["passed" if report.passed else "failed"]
    blocks = [
        f"## {icon} {markdown_text(report.recipe)}",
        markdown_text(report.verdict),
        _table(tables.overview(report)),
    ]
    for variant in report.variants:
        blocks.append(f"### {ICONS[variant.status]} {markdown_text(variant.name)}")
        blocks += [markdown_text(part) if isinstance(part, str) else _table(part) for part in tables.details(variant)]
    return "\n\n".join(blocks) + "\n"
