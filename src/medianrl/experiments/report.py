"""Turning a sweep into a page, figures and tables."""

import io
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from medianrl.core.errors import InputError
from medianrl.core.files import DRAFT, claiming, not_empty, write_whole
from medianrl.experiments.facets import Matrix, Series, arrange
from medianrl.experiments.folder import load_sweep
from medianrl.experiments.latex import latex_tables
from medianrl.experiments.options import Reporting
from medianrl.experiments.results import Sweep
from medianrl.experiments.scores import score_cells
from medianrl.experiments.tables import write_csv

PAGE, _SUMMARY, _LIST = "index.html", "summary.csv", ".medianrl-report.json"
MOST_DRAWN = 40
"""Facets, and rules or attacks in one. The tables have no limit."""


@dataclass(frozen=True)
class Report:
    page: Path
    files: list[Path] = field(repr=False)
    summary: list[dict[str, Any]] = field(repr=False)
    """The rows of summary.csv: one per cell."""
    matrices: list[Matrix] = field(repr=False)
    scored: str = field(repr=False)
    """What a final return is."""


def report(source: Sweep | str | os.PathLike[str], /, **options: Any) -> Report:
    """Write the report of a sweep or its folder. The options are `failed_below`, `x_axis` and `out`."""
    asked = Reporting.check(options)
    sweep = source if isinstance(source, Sweep) else load_sweep(source)
    if not (out := asked.out or (sweep.folder and sweep.folder / "report")):
        raise InputError("out: the sweep has no folder, so give one for the report")
    with claiming(out) as folder:
        earlier = _earlier_files(folder, out)

    scores = score_cells(sweep, asked.failed_below)
    matrices, series = arrange(sweep.axes, scores)
    summary = [score.row() for score in scores]
    files = _draw(sweep, matrices, series, asked.x_axis) | {"table.tex": _encoded(latex_tables(sweep, matrices))}

    names = sorted([*files, _SUMMARY])
    for name in earlier:
        (folder / name).unlink(missing_ok=True)
    write_whole(folder / _LIST, json.dumps(names).encode())
    for name, content in files.items():
        write_whole(folder / name, content)
    write_csv(folder / _SUMMARY, list(summary[0]), summary)
    return Report(out / PAGE, [out / name for name in names], summary, matrices, sweep.scored)


def _earlier_files(folder: Path, shown: Path) -> set[str]:
    """Those of an earlier report, which this one replaces."""
    names = {path.name for path in folder.iterdir()} - {_LIST + DRAFT}
    with suppress(OSError, ValueError, TypeError):
        return names & set(json.loads((folder / _LIST).read_bytes()))
    if names:
        raise not_empty(shown)
    return set()


def _draw(sweep: Sweep, matrices: Sequence[Matrix], series: Sequence[Series], x_axis: str) -> dict[str, bytes]:
    """The figures and the page."""
    from matplotlib import rc_context  # slow to import

    from medianrl.experiments import charts
    from medianrl.experiments.page import Tiles, render_page
    from medianrl.training.figures import warn_of_missing_glyphs

    files: dict[str, bytes] = {}
    missing_glyphs: set[str] = set()

    def save(figure: Any, stem: str, **settings: Any) -> bytes:
        for kind, metadata in (("pdf", {"CreationDate": None}), ("png", {})):
            missing_glyphs.update(
                figure.save_quietly(stream := io.BytesIO(), format=kind, dpi="figure", metadata=metadata, **settings)
            )
            files[f"{stem}.{kind}"] = stream.getvalue()
        return stream.getvalue()

    curves: list[Tiles] = [()] * len(matrices)
    shares: list[Tiles] = [()] * len(series)
    with rc_context(charts.STYLE):
        for index, suffix in _drawn(matrices, [matrix.title for matrix in matrices]):
            save(charts.draw_heat_map(matrices[index], sweep.policy), f"heatmap{suffix}", bbox_inches="tight")
            tiled = charts.draw_curves(matrices[index], x_axis)
            curves[index] = tiled.tiles(save(tiled.figure, f"curves{suffix}"))
        for index, suffix in _drawn([each.matrices[0] for each in series], [each.title for each in series]):
            tiled = charts.draw_shares(series[index], sweep.policy)
            shares[index] = tiled.tiles(save(tiled.figure, f"share{suffix}"))
    warn_of_missing_glyphs(missing_glyphs)
    page = render_page(sweep, list(zip(matrices, curves, strict=True)), list(zip(series, shares, strict=True)))
    return files | {PAGE: _encoded(page)}


def _drawn(matrices: Sequence[Matrix], titles: Sequence[str]) -> Iterator[tuple[int, str]]:
    """The index of each that is drawn, and the end of its files' names."""
    slugs = ["-".join(re.findall("[a-z0-9]+", title.lower()))[:80] for title in titles[:MOST_DRAWN]]
    for index, (matrix, slug) in enumerate(zip(matrices, slugs, strict=False)):
        if max(len(matrix.rows), len(matrix.attacks)) <= MOST_DRAWN:
            yield index, f"-{slug}" * bool(slug) + f"_{index + 1}" * (slugs.count(slug) > 1)


def _encoded(text: str) -> bytes:
    return text.encode(errors="replace")
