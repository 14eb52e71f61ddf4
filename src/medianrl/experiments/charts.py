"""A report's figures."""

import io
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex
from matplotlib.lines import Line2D
from matplotlib.markers import MarkerStyle
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter
from PIL import Image
from rich.cells import cell_len

from medianrl.experiments.comparison import Comparison
from medianrl.experiments.facets import WORST, Matrix, Series, attacker_percentage, footnotes
from medianrl.experiments.labels import for_figure
from medianrl.experiments.results import Sweep
from medianrl.experiments.statistics import Score, curve_band
from medianrl.training.figures import Figure

# Every label goes through `for_figure`. Publishers refuse Type 3 fonts.
STYLE: Any = {
    "text.parse_math": True,
    "text.usetex": False,
    "pdf.fonttype": 42,
    "font.size": 8.5,
    "savefig.bbox": None,
}
X_LABELS = {"episodes": "episodes per agent", "round": "round", "steps": "steps of all agents"}

# Colours that stay apart for colour-blind readers, and dashes and markers for print. Their counts are coprime.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#222222")
_DASHES = ((), (4, 1.5), (1, 1.2), (5, 1.2, 1, 1.2), (8, 2))
_MARKERS = ("o", "s", "^", "D", "v", "P", "X", "*")
_DPI, _TILE, _MOST_COLUMNS = 200, (3.2, 2.4), 4
_BLANK, _CRASHED = "#ECEEF1", "#F9D9D4"


class Tiled(NamedTuple):
    """A figure whose panels each fill a tile, so that a page can lay them out anew."""

    figure: Figure
    titles: list[str]
    corners: list[tuple[float, float]]
    """Each tile's corner, in inches from the left and from the top."""

    def tiles(self, png: bytes) -> list[tuple[str, bytes]]:
        """Each panel's title and PNG, cut from the whole figure's."""
        picture, tiles = Image.open(io.BytesIO(png)).convert("RGB"), []
        for title, (x, y) in zip(self.titles, self.corners, strict=True):
            box = tuple(round(_DPI * inches) for inches in (x, y, x + _TILE[0], y + _TILE[1]))
            picture.crop(box).save(stream := io.BytesIO(), "png")  # type: ignore[arg-type]
            tiles.append((title, stream.getvalue()))
        return tiles


def line_style(index: int) -> tuple[str, tuple[float, ...]]:
    return _COLOURS[index % len(_COLOURS)], _DASHES[index % len(_DASHES)]


def marker_outline(index: int) -> str:
    """The points of an SVG polygon of about 1 across."""
    style = MarkerStyle(_MARKERS[index % len(_MARKERS)])
    (points,) = style.get_path().transformed(style.get_transform()).to_polygons()
    return " ".join(f"{x:.2f},{-y:.2f}" for x, y in np.asarray(points))


def cell_colours(score: Score, span: tuple[float, float]) -> tuple[str, str]:
    """The background of a heat map's cell, and the colour of its text."""
    if score.iqm is None:
        return (_CRASHED, "#8C1D11") if score.crashed else (_BLANK, "#555B66")
    level = (score.iqm - span[0]) / (span[1] - span[0])
    return to_hex(colormaps["YlGnBu"](0.03 + 0.8 * level)), "#FFFFFF" if level > 0.7 else "#111111"


def draw_heat_map(matrix: Matrix, sweep: Sweep) -> Figure:
    rules, headings, span = list(matrix.rows), matrix.headings, matrix.span()
    figure = Figure(figsize=(0.62 * len(headings), 0.34 * len(rules)), dpi=_DPI)
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, len(headings)), ylim=(len(rules), 0), frame_on=False)
    colours = []
    for y, rule in enumerate(rules):
        for x, (score, marks) in enumerate(matrix.entries(rule)):
            background, ink = cell_colours(score, span)
            colours.append(background)
            weight = "bold" if x == 0 and len(headings) > 1 else "normal"
            axes.text(x + 0.5, y + 0.52, score.headline() + marks, color=ink, weight=weight, ha="center", va="center")
    axes.pcolor(np.zeros((len(rules), len(headings))), edgecolors="white", linewidth=1).set(array=None, fc=colours)
    if len(headings) > 1:
        axes.axvline(1, color="white", linewidth=5)
    axes.set_xticks(
        np.arange(len(headings)) + 0.5, map(for_figure, headings), rotation=40, ha="right", rotation_mode="anchor"
    )
    axes.set_yticks(np.arange(len(rules)) + 0.5, map(for_figure, rules))
    axes.tick_params(length=0)
    lines = [matrix.title, f"{sweep.measure} of the {sweep.policy} policy, interquartile mean"]
    lines += [textwrap.fill(note, 70) for note in footnotes(*matrix.scores())]
    axes.set_title(for_figure("\n".join(filter(None, lines))), loc="left", fontsize=9)
    return figure


def draw_curves(matrix: Matrix, x_axis: str) -> Tiled:
    rules = [rule + " (outdated)" * any(score.outdated for score in row) for rule, row in matrix.rows.items()]
    is_evaluated = all(run.is_evaluated for score in matrix.scores() for run in score.runs if run.curve)
    y = "return in evaluation" if is_evaluated else "return in training"
    tiled, panels = _tiled(matrix.title, matrix.attacks, rules, X_LABELS[x_axis], y)
    for index, row in enumerate(matrix.rows.values()):
        for axes, score in zip(panels, row, strict=True):
            if band := curve_band([run.learning_curve(x_axis) for run in score.runs if run.curve]):
                # Each rule has its markers at other places, so that coinciding lines show them all.
                marks = np.linspace(0, len(band.x), 4, endpoint=False) + len(band.x) / 4 * (index + 0.5) / len(rules)
                axes.plot(band.x, band.middle, markevery=marks.astype(int).tolist(), **_line(index))
                axes.fill_between(
                    band.x,
                    band.low,
                    band.high,
                    color=line_style(index)[0],
                    alpha=min(0.15, 0.6 / len(rules)),
                    linewidth=0,
                )
    for axes in panels:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return _share_y_axis(tiled, panels)


def draw_shares(series: Series, sweep: Sweep) -> Tiled:
    first, y = series.matrices[0], f"{sweep.measure}, {sweep.policy}"
    tiled, panels = _tiled(series.title, first.headings, list(first.rows), "agents that attack", y)
    shares = [attacker_percentage(score.cell) for matrix in series.matrices for score in matrix.scores()]
    margin = max(0.05 * (max(shares) - min(shares)), 1)
    for index, rule in enumerate(first.rows):
        rows = sorted(
            (matrix.entries(rule) for matrix in series.matrices), key=lambda row: attacker_percentage(row[0][0].cell)
        )
        for axes, entries in zip(panels, zip(*rows, strict=True), strict=True):
            x = [attacker_percentage(score.cell) for score, _ in entries]
            middle, low, high = np.array([(score.iqm, score.low, score.high) for score, _ in entries], float).T
            axes.plot(x, middle, **_line(index))
            axes.vlines(x, low, high, color=line_style(index)[0], linewidth=3, alpha=0.3)
            for at, height, (_, marks) in zip(x, middle, entries, strict=True):
                if marks:
                    axes.text(at, height, marks, color=line_style(index)[0])
    for axes in panels:
        axes.set_xlim(min(shares) - margin, max(shares) + margin)
        axes.xaxis.set_major_formatter(PercentFormatter(decimals=0))
    return _share_y_axis(tiled, panels)


def _line(index: int) -> dict[str, Any]:
    """The settings of a rule's line. Where lines coincide, the first rule's lies on top."""
    colour, dashes = line_style(index)
    line = {"color": colour, "linestyle": (0, dashes) if dashes else "-", "linewidth": 1.2, "zorder": 3 - index / 100}
    return line | {"marker": _MARKERS[index % len(_MARKERS)], "markersize": 4, "markeredgewidth": 0.3}


def draw_improvements(comparison: Comparison) -> Figure:
    pairs = ((rule, comparison.improvements.get((rule, comparison.against))) for rule in comparison.ranking)
    chances = {rule: chance for rule, chance in pairs if chance}
    figure = Figure(figsize=(3, 0.24 * len(chances) + 0.1), dpi=_DPI)
    axes = figure.add_axes((0, 0, 1, 1), xlim=(-0.02, 1.02), ylim=(len(chances) - 0.5, -0.5))
    middle, low, high = np.array(list(chances.values())).T
    axes.axvline(0.5, color="grey", linewidth=0.8, linestyle=":")
    axes.hlines(range(len(chances)), low, high, color=_COLOURS[0], linewidth=5, alpha=0.4)
    axes.plot(middle, range(len(chances)), "|", color="black", markersize=8)
    axes.set_yticks(range(len(chances)), map(for_figure, chances))
    axes.set_xlabel(for_figure(f"probability of improving on {comparison.against}"))
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def _tiled(title: str, titles: list[str], rules: Sequence[str], x: str, y: str) -> tuple[Tiled, list[Any]]:
    rows = -(-len(titles) // _MOST_COLUMNS)
    columns = -(-len(titles) // rows)
    width, names = columns * _TILE[0], [rule if "$" in rule else textwrap.fill(rule, 45) for rule in rules]
    heading = textwrap.wrap(title, int(12 * width))
    across = max(int(width / (0.8 + 0.065 * min(max(map(cell_len, rules)), 45))), 1)
    legend_lines = -(-len(rules) // across) * max(name.count("\n") + 1 for name in names)
    top = 0.2 * len(heading) + 0.05
    height = top + rows * _TILE[1] + 0.18 * legend_lines + 0.2

    figure = Figure(figsize=(width, height), dpi=_DPI)
    figure.text(0.5, 1 - 0.05 / height, for_figure("\n".join(heading)), ha="center", va="top", fontsize=10)
    handles = [Line2D([], [], **_line(index)) for index in range(len(rules))]
    # The space keeps Matplotlib from hiding a label that starts with an underscore.
    labels = [for_figure(f" {name}") for name in names]
    figure.legend(handles, labels, loc="lower center", ncols=across, frameon=False, handlelength=4)
    corners = [(index % columns * _TILE[0], top + index // columns * _TILE[1]) for index in range(len(titles))]
    panels = []
    for name, (left, down) in zip(titles, corners, strict=True):
        box = (left + 0.74) / width, 1 - (down + 1.95) / height, 2.33 / width, 1.65 / height
        panels.append(axes := figure.add_axes(box, xlabel=x, ylabel=y))
        shortened = name if len(name) <= 36 or "$" in name else f"{name[:20]}…{name[-15:]}"
        axes.set_title(for_figure(shortened), fontsize=9, y=1, weight="bold" if name == WORST else "normal")
        axes.spines[["top", "right"]].set_visible(False)
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.grid(alpha=0.25)
    return Tiled(figure, titles, corners), panels


def _share_y_axis(tiled: Tiled, panels: Sequence[Any]) -> Tiled:
    """Give the panels one scale of returns."""
    drawn = [axes for axes in panels if any(np.isfinite(line.get_ydata()).any() for line in axes.lines)]
    limits = [limit for axes in drawn for limit in axes.get_ylim()] or [0, 1]
    for axes in panels:
        axes.set_ylim(min(limits), max(limits))
        if axes not in drawn:
            axes.text(0.5, 0.5, "no results", transform=axes.transAxes, ha="center", color="grey")
    return tiled
