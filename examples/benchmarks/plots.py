"""Draws the README's charts as SVG."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from woqtool.gate.reports.plots import Axis

WIDTH, HEIGHT = 400, 300  # one panel's size, in pixels
LEFT, RIGHT, TOP, BOTTOM = 56, 16, 30, 44
COLOURS = ("#e69f00", "#0072b2")
BAR_COLOURS = ("#0072b2", "#e69f00", "#009e73")

Panel = Mapping[str, Sequence[tuple[int, float]]]  # each series' points, as (file size in bytes, KL)
Rates = Mapping[str, Mapping[str, float]]  # tokens a second, by type of file and then by program


def size_plot(panels: Mapping[str, Panel], labels: Sequence[str]) -> str:
    """Returns a chart of KL against file size. `labels` name the points of the first series."""
    return _side_by_side([_curves(title, panel, labels) for title, panel in panels.items()])


def speed_plot(phases: Mapping[str, Rates]) -> str:
    return _side_by_side([_bars(phase, rates) for phase, rates in phases.items()])


def _side_by_side(panels: Sequence[Iterable[str]]) -> str:
    drawn = (
        f'<g transform="translate({WIDTH * index})">\n' + "\n".join(panel) + "\n</g>\n"
        for index, panel in enumerate(panels)
    )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH * len(panels)}" height="{HEIGHT}" '
        f'font-family="sans-serif" font-size="12">\n<rect width="100%" height="100%" fill="white"/>\n'
        f"{''.join(drawn)}</svg>\n"
    )


def _text(x: float, y: float, words: str, anchor: str = "middle", colour: str = "#222") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{words}</text>'


def _rules(y: Axis) -> Iterator[str]:
    for place, words in y.ticks():
        yield f'<path d="M{LEFT} {place}H{WIDTH - RIGHT}" stroke="#ddd"/>' + _text(LEFT - 6, place + 4, words, "end")


def _bars(phase: str, rates: Rates) -> Iterator[str]:
    fastest = max(rate for programs in rates.values() for rate in programs.values())
    y = Axis(0, 1.05 * fastest, HEIGHT - BOTTOM, TOP, logarithmic=False)
    programs = list(next(iter(rates.values())))
    room = (WIDTH - LEFT - RIGHT) / len(rates)
    bar = room / (len(programs) + 1)
    yield _text(WIDTH / 2, 18, f"{phase.capitalize()}, in tokens a second")
    yield from _rules(y)
    yield from (_text(LEFT + (place + 0.5) * room, HEIGHT - BOTTOM + 16, name) for place, name in enumerate(rates))
    for index, (program, colour) in enumerate(zip(programs, BAR_COLOURS, strict=False)):
        yield _text(WIDTH / 2 + 90 * (index - 1), HEIGHT - 8, program, colour=colour)
        for place, own in enumerate(rates.values()):
            x, top = LEFT + place * room + (index + 1) * bar, y.at(own[program])
            yield f'<path d="M{x:.1f} {y.start}V{top}" stroke="{colour}" stroke-width="{bar:.1f}"/>'


def _curves(title: str, panel: Panel, labels: Sequence[str]) -> Iterator[str]:
    sizes, kls = zip(*(point for points in panel.values() for point in points), strict=True)
    x = Axis.over([size / 1e6 for size in sizes], LEFT, WIDTH - RIGHT, may_be_logarithmic=False)
    y = Axis.over([0, *kls], HEIGHT - BOTTOM, TOP, may_be_logarithmic=False)
    yield _text(WIDTH / 2, 18, f"{title}: KL from the float model")
    yield _text(WIDTH / 2, HEIGHT - 8, "File size, MB")
    yield from _rules(y)
    yield from (_text(place, HEIGHT - BOTTOM + 16, words) for place, words in x.ticks())
    for index, ((name, points), colour) in enumerate(zip(panel.items(), COLOURS, strict=True)):
        placed = [(x.at(size / 1e6), y.at(kl)) for size, kl in points]
        line = " ".join(f"{a},{b}" for a, b in sorted(placed))
        yield f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>'
        yield from (f'<circle cx="{a}" cy="{b}" r="3.5" fill="{colour}"/>' for a, b in placed)
        yield _text(WIDTH - RIGHT, TOP + 24 + 16 * index, name, "end", colour)
        if index == 0:
            yield from (_text(a + 4, b - 8, label) for (a, b), label in zip(placed, labels, strict=True))
