"""The report as one self-contained HTML page, with no script and no external font or image."""

from typing import Any

from woqtool.base.text import describe_runtime
from woqtool.gate.report import RunReport
from woqtool.gate.reports import tables
from woqtool.gate.reports.plots import COLOURS, drawable, plot, template


def _quality_plot(report: RunReport, styles: list[dict[str, Any]], metric: str) -> dict[str, Any] | None:
    series = []
    for variant, style in zip(report.variants, styles, strict=True):
        value = tables.metric_values(variant.results).get(metric)
        if drawable(value) and variant.file_bytes:
            series.append(style | {"points": [(variant.file_bytes / 1e6, value, variant.name)]})
    baseline = tables.metric_values(report.baseline["results"]).get(metric)
    return plot(metric, 480, series, baseline if drawable(baseline) else None)


def _layer_plot(report: RunReport, styles: list[dict[str, Any]]) -> dict[str, Any] | None:
    layers = dict.fromkeys(name for variant in report.variants for name in variant.layer_errors)
    position = {name: index + 1 for index, name in enumerate(layers)}
    series = []
    for variant, style in zip(report.variants, styles, strict=True):
        errors = {name: error for name, error in variant.layer_errors.items() if drawable(error)}
        series.append(style | {"points": sorted((position[name], 100 * error, name) for name, error in errors.items())})
    return plot("Distance from the source, %", 980, series)


def render(report: RunReport) -> str:
    styles = [
        {"name": variant.name, "colour": COLOURS[index % len(COLOURS)], "failed": variant.status == "failed"}
        for index, variant in enumerate(report.variants)
    ]
    return template("report.html.jinja").render(
        report=report,
        tables=tables,
        describe_runtime=describe_runtime,
        styles=styles,
        quality=[one for name in tables.headline_metrics(report) if (one := _quality_plot(report, styles, name))],
        by_layer=_layer_plot(report, styles),
    )
