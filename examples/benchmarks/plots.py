"""KL against file size, as SVG."""

from collections.abc import Iterator, Mapping, Sequence

from woqtool.gate.reports.html import Axis

WIDTH, HEIGHT = 400, 300  # of a panel
LEFT, RIGHT, TOP, BOTTOM = 56, 16, 30, 44
COLOURS = ("#e69f00", "#0072b2")

Panel = Mapping[str, Sequence[tuple[int, float]]]  # bytes and KL, by series


def size_plot(panels: Mapping[str, Panel], labels: Sequence[str]) -> str:
    """`labels` are for the first series' points."""
    drawn = (
        f'<g transform="translate({WIDTH * index})">\n' + "\n".join(_panel(title, panel, labels)) + "\n</g>\n"
        for index, (title, panel) in enumerate(panels.items())
    )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH * len(panels)}" height="{HEIGHT}" '
        f'font-family="sans-serif" font-size="12">\n<rect width="100%" height="100%" fill="white"/>\n'
        f"{''.join(drawn)}</svg>\n"
    )


def _text(x: float, y: float, words: str, anchor: str = "middle", colour: str = "#222") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{words}</text>'


def _panel(title: str, panel: Panel, labels: Sequence[str]) -> Iterator[str]:
    sizes, kls = zip(*(point for points in panel.values() for point in points), strict=True)
    x = Axis.over([size / 1e6 for size in sizes], LEFT, WIDTH - RIGHT, may_be_logarithmic=False)
    y = Axis.over([0, *kls], HEIGHT - BOTTOM, TOP, may_be_logarithmic=False)
    yield _text(WIDTH / 2, 18, f"{title}: KL from the float model")
    yield _text(WIDTH / 2, HEIGHT - 8, "File size, MB")
    for place, words in y.ticks():
        yield f'<path d="M{LEFT} {place}H{WIDTH - RIGHT}" stroke="#ddd"/>' + _text(LEFT - 6, place + 4, words, "end")
    yield from (_text(place, HEIGHT - BOTTOM + 16, words) for place, words in x.ticks())
    for index, ((name, points), colour) in enumerate(zip(panel.items(), COLOURS, strict=True)):
        placed = [(x.at(size / 1e6), y.at(kl)) for size, kl in points]
        line = " ".join(f"{a},{b}" for a, b in sorted(placed))
        yield f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>'
        yield from (f'<circle cx="{a}" cy="{b}" r="3.5" fill="{colour}"/>' for a, b in placed)
        yield _text(WIDTH - RIGHT, TOP + 24 + 16 * index, name, "end", colour)
        if index == 0:
            yield from (_text(a + 4, b - 8, label) for (a, b), label in zip(placed, labels, strict=True))
