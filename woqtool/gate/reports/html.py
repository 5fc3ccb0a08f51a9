"""The report as one self-contained HTML page, with no script and no external font or image."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from importlib import resources
from typing import Any

import jinja2

from woqtool.base.text import describe_runtime, figure, printable
from woqtool.gate.report import RunReport
from woqtool.gate.reports import tables

COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#8c564b", "#7f7f7f", "#6a3d9a")
LEFT, RIGHT, TOP, BOTTOM = 70, 20, 14, 44  # a plot's margins, in pixels
HEIGHT = 280


@dataclass(frozen=True)
class Axis:
    """Maps values to pixels. It is logarithmic where the values span more than a factor of 20."""

    low: float
    high: float
    start: float
    end: float
    logarithmic: bool

    @classmethod
    def over(cls, values: Collection[float], start: float, end: float, may_be_logarithmic: bool = True) -> "Axis":
        logarithmic = may_be_logarithmic and min(values) > 0 and max(values) > 20 * min(values)
        low, high = (math.log10(v) if logarithmic else v for v in (min(values), max(values)))
        room = 0.08 * (high - low) or 0.05 * abs(high) or 1
        return cls(low - room, high + room, start, end, logarithmic)

    def at(self, value: float) -> float:
        position = math.log10(value) if self.logarithmic else value
        return round(self.start + (position - self.low) / (self.high - self.low) * (self.end - self.start), 1)

    def ticks(self) -> list[tuple[float, str]]:
        rough = max((self.high - self.low) / 6, 1 if self.logarithmic else 0)
        step = next(s for f in (1, 2, 5, 10) if (s := f * 10 ** math.floor(math.log10(rough))) >= rough)
        marks = (i * step for i in range(math.ceil(self.low / step), math.floor(self.high / step) + 1))
        values = (10**mark if self.logarithmic else mark for mark in marks)
        return [(self.at(value), f"{value:.6g}") for value in values]


def _drawable(value: float | None) -> bool:
    return value is not None and abs(value) < 1e100


def _plot(title: str, width: int, series: list[dict[str, Any]], level: float | None = None) -> dict[str, Any] | None:
    """Lays out a plot. Each series is a style with `points` of (x, y, label). `level` draws a horizontal line."""
    points = [point for one in series for point in one["points"]]
    if not points:
        return None
    x = Axis.over([point[0] for point in points], LEFT, width - RIGHT, may_be_logarithmic=False)
    y = Axis.over([point[1] for point in points] + ([level] if level else []), HEIGHT - BOTTOM, TOP)
    placed = [
        one | {"points": [(x.at(a), y.at(b), f"{label}: {figure(b)}") for a, b, label in one["points"]]}
        for one in series
    ]
    rule = y.at(level) if level else None
    return {"title": title, "width": width, "height": HEIGHT, "x": x, "y": y, "series": placed, "rule": rule}


def _quality_plot(report: RunReport, styles: list[dict[str, Any]], metric: str) -> dict[str, Any] | None:
    series = []
    for variant, style in zip(report.variants, styles, strict=True):
        value = tables.metric_values(variant.results).get(metric)
        if _drawable(value) and variant.file_bytes:
            series.append(style | {"points": [(variant.file_bytes / 1e6, value, variant.name)]})
    baseline = tables.metric_values(report.baseline["results"]).get(metric)
    return _plot(metric, 480, series, baseline if _drawable(baseline) else None)


def _layer_plot(report: RunReport, styles: list[dict[str, Any]]) -> dict[str, Any] | None:
    layers = dict.fromkeys(name for variant in report.variants for name in variant.layer_errors)
    position = {name: index + 1 for index, name in enumerate(layers)}
    series = []
    for variant, style in zip(report.variants, styles, strict=True):
        errors = {name: error for name, error in variant.layer_errors.items() if _drawable(error)}
        series.append(style | {"points": sorted((position[name], 100 * error, name) for name, error in errors.items())})
    return _plot("Distance from the source, %", 980, series)


def render(report: RunReport) -> str:
    styles = [
        {"name": variant.name, "colour": COLOURS[index % len(COLOURS)], "failed": variant.status == "failed"}
        for index, variant in enumerate(report.variants)
    ]
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.finalize = lambda value: printable(value) if type(value) is str else value
    template = environment.from_string(resources.files(__package__).joinpath("report.html.jinja").read_text("utf-8"))
    return template.render(
        report=report,
        tables=tables,
        describe_runtime=describe_runtime,
        styles=styles,
        quality=[plot for name in tables.headline_metrics(report) if (plot := _quality_plot(report, styles, name))],
        by_layer=_layer_plot(report, styles),
    )
