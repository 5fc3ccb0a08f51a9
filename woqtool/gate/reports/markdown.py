"""For a pull request, or a CI job's summary."""

import re

from woqtool.gate.report import RunReport
from woqtool.gate.reports import tables
from woqtool.text import printable

# Markup, and what GitHub turns into a link, an emoji or a mention.
ACTIVE = re.compile(r"[\\`*\[\]<>|&~#$!@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.|^[-+=]|(?<=^\d)[.)](?= )")
ICONS = {"passed": "✅", "failed": "❌", "error": "❌", "skipped": "⏭️"}


def escape(text: str) -> str:
    return ACTIVE.sub(lambda match: f"&#{ord(match[0])};", printable(text).replace("\n", " "))


def _table(table: tables.Table) -> str:
    rule = ["---" if index < table.text_columns else "--:" for index in range(len(table.headings))]
    rows = [map(escape, table.headings), rule, *(map(escape, row) for row in table.rows)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def render(report: RunReport) -> str:
    icon = ICONS["passed" if report.passed else "failed"]
    blocks = [f"## {icon} {escape(report.recipe)}", escape(report.verdict), _table(tables.overview(report))]
    for variant in report.variants:
        blocks.append(f"### {ICONS[variant.status]} {escape(variant.name)}")
        blocks += [escape(part) if isinstance(part, str) else _table(part) for part in tables.details(variant)]
    return "\n\n".join(blocks) + "\n"
