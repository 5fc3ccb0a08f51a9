"""Lays out the plots of a report and of a model card, which plot.svg.jinja draws."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import jinja2

from woqtool.base.text import figure, printable

COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#8c564b", "#7f7f7f", "#6a3d9a")
LEFT, RIGHT, TOP, BOTTOM = 70, 20, 14, 44  # a plot's margins, in pixels
HEIGHT = 280

Point = tuple[float, float | None, str]  # a size in MB, a score and a label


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


def drawable(value: float | None) -> bool:
    return value is not None and abs(value) < 1e100


def plot(title: str, width: int, series: list[dict[str, Any]], level: float | None = None) -> dict[str, Any] | None:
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


def template(name: str) -> jinja2.Template:
    loader = jinja2.PackageLoader(__package__, "")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.finalize = lambda value: printable(value) if type(value) is str else value
    return environment.get_template(name)


def size_against_kl(metric: str, ours: list[Point], theirs: list[Point]) -> str:
    """Returns an SVG file."""
    series = [
        {"name": name, "colour": colour, "failed": False, "points": sorted(x for x in points if drawable(x[1]))}
        for name, colour, points in zip(("These files", "References"), COLOURS, (ours, theirs), strict=False)
    ]
    return template("card.svg.jinja").render(p=plot(metric, 640, [one for one in series if one["points"]]))
