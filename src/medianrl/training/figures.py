"""The figures of a run, and the Figure class that all of medianrl's figures use."""

import io
import logging
import textwrap
import warnings
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
from matplotlib import colormaps, figure, font_manager
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text
from matplotlib.ticker import MaxNLocator, NullLocator

from medianrl.core.messages import EXCUSES
from medianrl.options.schema import Options
from medianrl.storage.agent_log import AgentLog
from medianrl.storage.history import Columns
from medianrl.training.summary import describe

_MOST_LABELS = 40


class Figure(figure.Figure):
    """A Matplotlib figure that finds fonts for any script, and shows in a notebook without pyplot."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()

    def savefig(self, *arguments: Any, **settings: Any) -> None:
        warn_of_missing_glyphs(self.save_quietly(*arguments, **settings))

    def save_quietly(self, *arguments: Any, **settings: Any) -> set[str]:
        """`savefig` that returns the characters which no font has, instead of warning of them."""
        missing = self.add_fallback_fonts()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            super().savefig(*arguments, **settings)
        return missing

    def add_fallback_fonts(self) -> set[str]:
        """Give each text further fonts for the characters that its own lacks. Returns those that none has."""
        lacking = {}
        for text in self.findobj(Text):
            if not text.get_text().isascii():
                font = font_manager.get_font(font_manager.findfont(text.get_fontproperties()))
                lacking[text] = {
                    each for each in text.get_text() if each != "\n" and not font.get_char_index(ord(each))
                }
        families, missing = _fonts_for(frozenset().union(*lacking.values()))
        for text in filter(lacking.get, lacking):
            text.set_fontfamily(list(dict.fromkeys([*text.get_fontfamily(), *families])))
        return set(missing)


@lru_cache
def _fonts_for(characters: frozenset[str]) -> tuple[list[str], frozenset[str]]:
    """A small set of font families that covers the characters, and the characters that no font has."""
    manager, families, has = font_manager.fontManager, [], {}
    # Matplotlib's own list is cached, and misses fonts that were installed since.
    for file in sorted({*font_manager.findSystemFonts(), *(f.fname for f in manager.ttflist)} if characters else ()):
        with suppress(OSError, RuntimeError):  # not a font that FreeType reads
            font = FT2Font(file)
            if font.scalable and not font.get_char_index(0xFFFF):  # a last-resort font has a box for everything
                has[file, font.family_name] = {each for each in characters if font.get_char_index(ord(each))}
    while has and has[best := max(has, key=lambda font: len(has[font] & characters))] & characters:
        manager.addfont(best[0])
        families.append(best[1])
        characters -= has[best]
    return families, characters


def warn_of_missing_glyphs(characters: set[str]) -> None:
    if characters:
        logging.getLogger("medianrl").warning(
            "no installed font has %r, so figures show boxes; install one that does (for Chinese, Noto Sans CJK)",
            "".join(sorted(characters))[:20],
        )


def _titled_figure(options: Options, size: tuple[float, float]) -> Figure:
    picture = Figure(figsize=size, dpi=120, layout="constrained")
    picture.suptitle(textwrap.shorten(describe(options), 100), fontsize=10, parse_math=False)
    picture.add_fallback_fonts()  # a notebook may draw it without savefig
    return picture


def learning_curve(options: Options, metrics: Columns) -> Figure:
    """The return by round. A certified run gets a second panel with its guarantee."""
    certified = "guaranteed_gain" in metrics and len(metrics["round"]) > 0
    picture = _titled_figure(options, (11, 4) if certified else (7, 4))
    panels = picture.subplots(1, 1 + certified, squeeze=False)[0]
    if metrics:
        panels[0].plot(metrics["round"], metrics["return"], marker="." if len(metrics["round"]) < 30 else "")
    panels[0].set_ylabel("undiscounted return (median over agents)")
    if certified:
        (_draw_guarantee if metrics["guaranteed_gain"].any() else _draw_gradient_norms)(panels[1], metrics)
    for axes in panels:
        axes.set_xlabel("round")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
    return picture


def _draw_guarantee(axes: Any, metrics: Columns) -> None:
    rounds, guaranteed = np.r_[0, metrics["round"]], np.r_[0, metrics["guaranteed_gain"].cumsum()]
    if "exact_return" in metrics:
        start = metrics["exact_return"][0] - metrics["exact_gain"][0]
        guaranteed += start
        axes.axhline(metrics["exact_return"][0] + metrics["optimality_gap"][0], color="grey", ls=":", label="optimal")
        axes.plot(rounds, np.r_[start, metrics["exact_return"]], label="exact")
    axes.plot(rounds, guaranteed, "--", color="#CC3311", label="guaranteed")
    axes.set_ylabel("discounted return" if "exact_return" in metrics else "gain in discounted return")
    axes.legend()


def _draw_gradient_norms(axes: Any, metrics: Columns) -> None:
    axes.plot(metrics["round"], metrics["gradient_norm"], "o-", label="gradient norm")
    axes.plot(metrics["round"], 2 * metrics["epsilon"], "s--", color="#CC3311", label="2ε, which a step needs")
    if (np.isfinite(metrics["epsilon"]) & (metrics["gradient_norm"] > 0)).any():
        axes.set_yscale("log")
    axes.set_ylabel("length")
    axes.set_title("no step could be certified", fontsize=10)
    axes.legend()


def agent_picture(options: Options, log: AgentLog) -> Figure:
    """A heat map of each agent's distance from the aggregate, by round."""
    picture = _titled_figure(options, (8, min(2.2 + 0.2 * options.agents, 8)))
    axes = picture.subplots()
    axes.set(xlabel="round; black: report dropped", ylabel="agent")
    if not len(log):
        return picture
    relative, suspects = log.relative_distance.T, log.suspects()
    agents = len(relative)
    if np.isnan(relative).all():
        axes.text(0.5, 0.5, "no distances were logged", ha="center", transform=axes.transAxes)
    placing: dict[str, Any] = {
        "aspect": "auto",
        "interpolation": "nearest",
        "extent": (log.skipped + 0.5, log.skipped + len(log) + 0.5, agents - 0.5, -0.5),
    }
    image = axes.imshow(relative.clip(0.1, 10), cmap=colormaps["RdBu_r"], norm=LogNorm(0.1, 10), **placing)
    axes.imshow(np.where(np.isin(log.dropped.T, ("", *EXCUSES)), np.nan, 1), cmap=ListedColormap(["black"]), **placing)
    bar = picture.colorbar(image, label="distance from the aggregate\n/ median distance")
    bar.set_ticks([0.1, 0.3, 1, 3, 10], labels=["0.1", "0.3", "1", "3", "10"])
    bar.ax.yaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if agents <= _MOST_LABELS:
        axes.set_yticks(range(agents), [f"{'suspect  ' * (agent in suspects)}{agent}" for agent in range(agents)])
    return picture
